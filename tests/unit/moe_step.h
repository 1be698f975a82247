// A dispatch and a combine on every rank of a Rig, with random operands.
#pragma once

#include <random>

#include "tests/unit/rig.h"

namespace commd::testing {

struct StepSpec {
  std::vector<int> tokens;  ///< Of each rank.
  int hidden = 96;
  int experts = 7;
  int top_k = 3;
  Layout layout = Layout::kFlat;
  Quantisation quantisation = Quantisation::kNone;
  bool column_major_scales = false;
  int extra_bytes = 0;
  int alignment = 1;
  int rows_of_first = 0;  ///< Of rank 0, if not enough for any routing.
  Weighting weighting = Weighting::kNone;
  DType combined = DType::kBFloat16;
  bool has_bias = false;
  /// All of a rank's experts then give one row, so a sum does not depend on whose tokens came.
  bool shrinks = false;
  RankSet in_arena = 0;  ///< The ranks whose rows are there.
  RankSet hooked = 0;    ///< Those that split their calls.
  RankSet counted = 0;   ///< Those that give their dispatches outputs only after the counts.
  std::uint32_t seed = 1;
};

class MoeStep {
 public:
  /// The rig's arenas are this step's until it has run.
  MoeStep(Rig& rig, const StepSpec& spec);

  [[nodiscard]] const MoeOp& dispatch(int rank) const { return ranks_.at(rank).dispatch; }

  // As soon as its call has ended, a rank keeps the outputs and overwrites what peers could reach.
  void enqueue_dispatch(int rank);
  void enqueue_combine(int rank);
  void enqueue_on(RankSet ranks);

  /// Whether both calls gave `rank` the same as in `other`.
  [[nodiscard]] ::testing::AssertionResult matches(const MoeStep& other, int rank) const;
  [[nodiscard]] bool is_dispatch_poisoned(int rank) const;
  [[nodiscard]] const Numbers& sums(int rank) const { return ranks_.at(rank).sums; }
  /// Whether nothing has been stored in the dispatch's rows since it ended.
  [[nodiscard]] bool are_rows_untouched(int rank) const;

 private:
  struct Rank {
    MoeOp dispatch;
    MoeOp combine;
    Bytes results;
    std::vector<Bytes> received;
    Bytes early_counts;
    Numbers sums;
    std::int64_t arena_bytes = 0;
  };

  void make_dispatch(Rank& rank, int number);
  void make_combine(Rank& rank);
  /// Gives the operand memory, with `bytes` in it if there are any.
  void place(Rank& rank, MoeOp& op, int operand, const Bytes& bytes = {});
  Bytes random_values(DType dtype, std::int64_t bytes);
  [[nodiscard]] Bytes read(const MoeOp& op, int operand) const;
  void enqueue(const MoeOp& op);
  void enqueue_counted(Rank& rank);

  Rig& rig_;
  StepSpec spec_;
  std::mt19937 random_;
  std::vector<std::shared_ptr<std::byte>> memory_;
  std::vector<Rank> ranks_;
};

}  // namespace commd::testing
