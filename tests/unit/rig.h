// Ranks as threads (host) or streams (CUDA) of the test process, with no daemon.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "commd/error.h"
#include "kernels/all_reduce/op.h"
#include "kernels/core/group.h"
#include "kernels/moe/plan.h"
#include "tests/support/memory.h"

namespace commd::testing {

class Rig {
 public:
  Rig(Place place, int world_size, std::int64_t slot_bytes = 2 * kMiB);

  [[nodiscard]] Place place() const { return place_; }
  [[nodiscard]] int world_size() const { return static_cast<int>(groups_.size()); }
  [[nodiscard]] const Group& group(int rank) const { return groups_.at(rank); }
  [[nodiscard]] StatusPage& status() const { return *groups_.front().status; }
  [[nodiscard]] void* stream(int rank) const { return streams_.at(rank).get(); }
  [[nodiscard]] const GpuShare& share() const { return share_; }
  [[nodiscard]] bool has_clusters() const { return has_clusters_; }

  [[nodiscard]] const PeerArenas& arenas() const { return arenas_; }

  /// Plans as inline ranks do.
  void expect_late_ranks() { share_.waits_for_late_ranks = true; }
  void add_arenas(std::int64_t bytes);
  /// For an MoE buffer whose ranks can be masked.
  void make_elastic();
  void set_timeout_ms(std::uint64_t timeout_ms) const;
  void set_gate_states(std::uint64_t bits) const;
  /// Beside whatever the rank is running.
  std::uint64_t order_gate(int rank, GateOrder order);
  [[nodiscard]] Gate read_gate(int rank) const;

  // Each adds a step to a rank's queue, which run() works through.
  void enqueue(int rank, const AllReduceOp& op, const PeerArenas& arenas = {});
  /// On the host, the receive does all of a call that is split.
  void enqueue(int rank, const MoeOp& op, Half half = Half::kWhole);
  void reject(int rank);
  void pause(int rank, int milliseconds);
  /// Once the rank's earlier steps have ended.
  void then(int rank, std::function<void()> action);
  /// With COMMD_TESTS_LOCKSTEP, no rank does a then() while another's kernel waits for it, which
  /// compute-sanitizer would not let it finish.
  void run();
  static bool is_in_lockstep();

  /// The fault's message, or "" if there is none.
  [[nodiscard]] std::string fault() const;

 private:
  struct Step {
    std::function<void()> action;
    std::optional<bool> is_launch = true;  // A pause goes with either kind.
  };

  /// Each rank's steps, up to the first that is not `wanted`.
  void run_while(const std::function<bool(const Step&)>& wanted);

  Place place_;
  GpuShare share_;
  bool has_clusters_ = false;
  std::vector<std::shared_ptr<std::byte>> memory_;
  std::vector<std::shared_ptr<void>> streams_;
  std::shared_ptr<void> side_stream_;
  std::vector<Group> groups_;
  PeerArenas arenas_;
  std::vector<std::deque<Step>> queues_;
};

/// Does `action` while the ranks are waiting.
template <class Action>
void run_and_meanwhile(Rig& rig, Action action) {
  const std::jthread other([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    action();
  });
  rig.run();
}

struct CallSpec {
  std::int64_t tokens = 3;
  std::int64_t hidden = 64;
  DType dtype = DType::kBFloat16;
  Algorithm algorithm = Algorithm::kAuto;
  bool norm = true;
  bool residual = true;
  bool wide_weight = false;
  bool in_place = false;
  bool misalign_odd_ranks = false;
  bool programmatic_launch = false;
  bool may_cluster = true;
  int sm_budget = 0;
  RankSet in_arena = 0;  ///< The ranks whose inputs their peers can read.
  std::uint32_t seed = 1;
};

/// One call's operands on every rank, and what it should yield.
class Call {
 public:
  /// With random inputs, unless each rank's are given.
  Call(const Rig& rig, const CallSpec& spec, std::vector<Numbers> inputs = {});

  [[nodiscard]] const AllReduceOp& op(int rank) const { return ranks_.at(rank).op; }
  [[nodiscard]] Numbers output(int rank) const { return ranks_.at(rank).output.read(); }
  void enqueue_on(Rig& rig, RankSet ranks) const;
  void enqueue_on_all(Rig& rig) const { enqueue_on(rig, first_ranks(rig.world_size())); }

  [[nodiscard]] ::testing::AssertionResult is_right() const;
  [[nodiscard]] ::testing::AssertionResult is_poisoned(int rank) const;

 private:
  struct Operands {
    Array input, residual, weight, output, residual_out;
    AllReduceOp op;
  };

  CallSpec spec_;
  Numbers sum_;  // With the residual, if there is one.
  Numbers weight_;
  PeerArenas arenas_;
  std::vector<Operands> ranks_;
};

/// Runs each test on the host, and on the GPU if there is one.
class OnEachBackend : public ::testing::TestWithParam<Place> {
 protected:
  void SetUp() override {
    if (!is_available(GetParam())) GTEST_SKIP() << "no GPU";
  }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type name
#define COMMD_ON_EACH_BACKEND(Suite)                                               \
  using Suite = OnEachBackend;                                                     \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values(Place::kHost, Place::kCuda), \
                           ::testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace commd::testing
