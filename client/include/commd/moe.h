// Expert-parallel dispatch and combine. Include commd/commd.h.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "commd/buffer.h"

namespace commd {

/// What all ranks of a buffer agree on. Each rank has consecutive experts, and the first ranks one
/// more if they do not divide evenly.
struct MoeSpec {
  int world_size = 1;
  std::int64_t max_tokens = 0;  ///< The most that one rank dispatches in a call.
  /// With `dtype` and `top_k`, this sizes the memory. A call may have others, if it fits.
  std::int64_t hidden = 0;
  DType dtype = DType::kBFloat16;
  int num_experts = 0;
  int top_k = 0;
  Role role = Role::kMixed;
  /// Room for allocate(). The default holds a flat dispatch's outputs and its combine's input.
  std::optional<std::int64_t> arena_bytes{};
  /// Users other than its creator who may see, join and change the buffer.
  std::vector<std::uint32_t> allowed_uids{};
  /// `world_size` is only the most ranks that it can have, and they may come and go.
  bool elastic = false;
  /// Elastic, and a rank that dies, closes or misses the deadline is masked. The rest go on.
  bool mask_lost = false;
  /// Lets view_peer() work under daemon launch. Workers must then see each other's GPUs.
  bool shared_arenas = false;
  // As in AllReduceSpec.
  int nodes = 1;
  bool peer_access = true;
};

/// Ranks may see a change at different moments, though their operations all take it up at one.
struct Members {
  std::uint32_t version = 0;  ///< Rises with each change. 0 unless the buffer is elastic.
  std::vector<int> ranks;
  std::vector<int> waiting;  ///< Those for which a worker waits to be let in.
};

/// For each expert of the model, the buffer's experts that have its weights; or only -1.
using ReplicaLists = std::vector<std::vector<int>>;

/// int32 tables that calls and routers read on the device, and so can change under a graph.
struct ExpertTables {
  std::optional<Tensor> placement{};  ///< For Routes. Ranks get different replicas.
  std::optional<Tensor> replicas{};   ///< These two are for Replicas.
  std::optional<Tensor> replica_counts{};
};

struct MoeOptions {
  void* stream = nullptr;  ///< A cudaStream_t.
  /// The most SMs to use, the same on all ranks. 0 uses at most 32, and at most half the GPU.
  int sm_budget = 0;
  /// Programmatic dependent launch. It takes effect on sm_90 and later.
  std::optional<bool> pdl{};
  /// Only send. The outputs are valid after receive(), and until then the inputs must not change.
  bool hook = false;
  /// Unless `pdl` is false: this kernel may start early, but the next one waits until it has ended.
  bool holds_next_kernel = false;
};

/// Where tokens go.
struct Routes {
  Tensor topk_idx;  ///< [tokens, top_k], int32 or int64. -1 chooses nothing.
  /// An int32 vector. If it is there, an id other than -1 stands for expert placement[id].
  std::optional<Tensor> placement{};
  std::optional<int> num_experts{};  ///< With JoinOptions::any_shape. By default, the buffer's.
};

/// Where a dispatch puts rows. Ranks agree on `layout`, and may differ in the rest.
struct Arrangement {
  Layout layout = Layout::kFlat;
  /// The most tokens that any rank has in this call. By default, the buffer's.
  std::optional<std::int64_t> max_tokens{};
  int alignment = 1;  ///< Of each expert's offset.
  /// For kFlat and kGrouped: how many the outputs have. By default, enough for any routing.
  std::optional<std::int64_t> rows{};

  bool operator==(const Arrangement&) const = default;
};

/// What a dispatch leaves for its combine. Any number may be in use at once.
struct COMMD_API MoeHandle {
  Tensor words;  ///< The caller's memory, which must stay as it is while the handle is used.
  Arrangement arrangement;
  int rank = 0;
  int world_size = 1;
  int num_experts = 0;
  int top_k = 0;
  int tokens = 0;
  bool has_weights = false;
  /// Set for a balanced dispatch and its plan, whose expert_rows() and expert_offsets() are of
  /// groups that only commd knows; see BalanceOutputs.
  std::optional<int> slots{};

  /// `num_experts`, or for a balanced dispatch the groups of all ranks.
  [[nodiscard]] int groups() const;

  // Parts of `words`, in int32.
  [[nodiscard]] Tensor rows_in_use() const;  ///< One number, which counts padding.
  [[nodiscard]] Tensor members() const;      ///< One number: the ranks that took part, a bit each.
  [[nodiscard]] Tensor rank_rows() const;    ///< Tokens received from each rank.
  [[nodiscard]] Tensor rank_tokens() const;  ///< Tokens that each rank had, for anyone.
  [[nodiscard]] Tensor expert_rows() const;  ///< Tokens for each of this rank's experts.
  [[nodiscard]] Tensor expert_offsets() const;  ///< Each one's first row, then the end of the last.
};

struct DispatchInputs {
  Tensor x;
  /// Either of these. With a handle, the routing and the arrangement are that dispatch's.
  std::optional<Routes> routes{};
  std::optional<MoeHandle> handle{};
  std::optional<Tensor> topk_weights{};  ///< [tokens, top_k], float32.
  Arrangement arrangement{};
  Quantisation quantise = Quantisation::kNone;
  std::optional<Tensor> factors{};  ///< A float32 vector, as Quantisation says.
  std::optional<Tensor> scales{};   ///< A row for each token, if `x` is quantised already.
  /// Makes the scales of each run [words, run_rows], in 32-bit words.
  bool column_major_scales = false;
  std::vector<Tensor> extras{};  ///< At most kMaxExtras, each with a row for each token.
};

/// The sizes of a dispatch's outputs.
struct DispatchShape {
  Arrangement arrangement;  ///< With nothing unset.
  std::int64_t run_rows;    ///< kBatched and kRankMajor have runs that start this far apart.
  std::int64_t row_bytes;
  std::int64_t scale_bytes;
  std::int64_t handle_words;
  int top_k;

  bool operator==(const DispatchShape&) const = default;
};

/// Rows that are not in use have ids of -1, weights of 0 and sources of -1. The rest of them is
/// left as it was.
struct DispatchOutputs {
  // Only the bytes of these count, and not their shape or dtype.
  Tensor x;
  std::optional<Tensor> scales{};
  std::vector<Tensor> extras{};
  Tensor handle;
  /// [rows, top_k]. For kFlat, this rank's experts from 0, and -1 for others. For kRankMajor, all.
  std::optional<Tensor> topk_idx{};
  /// [rows, top_k] likewise. For kBatched and kGrouped, a vector of each row's weight.
  std::optional<Tensor> topk_weights{};
  /// An int32 vector: each row's source rank * max_tokens + its token there.
  std::optional<Tensor> sources{};
};

struct CombineOperands {
  Tensor x;  ///< A row for each row of the dispatch. Peers may read it in place in the arena.
  MoeHandle handle;
  Tensor out;
  /// Either of these makes the sum a weighted one.
  std::optional<Tensor> topk_weights{};
  bool use_dispatched_weights = false;
  std::vector<Tensor> biases{};  ///< At most two, like `out`.
  /// With `topk_weights`: the dispatch's ids after any placement, or -1 to leave a choice out.
  std::optional<Tensor> topk_idx{};
};

/// A balanced dispatch has a group of rows for each of the buffer's experts, in order, and then for
/// each slot. Most are empty. A borrowed expert that has a slot has its rows there.
struct BalanceInputs {
  Routes routes;
  int slots = 0;  ///< The same on all ranks.
  /// Its layout is kGrouped. By default its rows are an even share of the most that ranks can send.
  Arrangement arrangement{Layout::kGrouped};
};

/// All are int32.
struct BalanceOutputs {
  Tensor handle;  ///< DispatchShape::handle_words long.
  Tensor groups;  ///< [2, experts + slots]: each group's end, with padding, and then its rows.
  Tensor slot_experts;  ///< The expert in each slot, or -1.
};

/// One tensor of every expert. Each expert's bytes are a multiple of 16.
struct PrefetchOperands {
  Tensor slot_experts;
  /// A row for each expert of the rank that has most. It has the same place in every rank's arena.
  Tensor weights;
  Tensor slots;  ///< A row for each slot. That of an unused one is undefined.
};

/// In int32 vectors. A token counts once for a rank or an expert, however often it names it.
struct TokenCounts {
  Tensor per_rank;
  Tensor per_expert;
  std::optional<Tensor> in_rank{};  ///< [tokens, world_size], in bytes of 0 or 1.
};

class COMMD_API MoeBuffer : public Buffer {
 public:
  /// The size of the int32 `words` in which count_rows() and begin_dispatch() leave their counts.
  static constexpr std::int64_t kCountWords = 2 * kMaxExperts + 64;

  using Buffer::Buffer;

  /// Pass its arrangement to the dispatch, in case the buffer grows meanwhile.
  [[nodiscard]] DispatchShape shape_of(const DispatchInputs& inputs) const;

  /// Sends each token, once, to every rank that has one of its experts. shape_of() gives the sizes
  /// of `outputs`. Returns the handle that combine() takes.
  MoeHandle dispatch(const DispatchInputs& inputs, const DispatchOutputs& outputs,
                     const MoeOptions& options = {});

  /// Sums each token's rows on the rank that it came from: biases first, then a part from each rank
  /// in order, in float32. A part is rounded to the dtype of `x`.
  void combine(const CombineOperands& operands, const MoeOptions& options = {});

  /// Ends a call that was made with MoeOptions::hook. So does the next call, if this is left out.
  void receive(void* stream = nullptr);
  /// Makes `stream` wait for the calls so far. It stands in for a receive() that a later call has
  /// done on another stream.
  void follow(void* stream);

  /// All ranks count what a dispatch would bring them. The result serves only for its counts.
  MoeHandle count_rows(const Routes& routes, const Arrangement& arrangement, const Tensor& words,
                       const MoeOptions& options = {});

  /// Begins a dispatch, and gives its counts so that its outputs can have just the rows in use.
  /// The rank's next call must be that dispatch(), which may differ only in its arrangement's
  /// sizes; any other fails the buffer.
  MoeHandle begin_dispatch(const DispatchInputs& inputs, const Tensor& words,
                           const MoeOptions& options = {});
  /// Whether those two are one operation, so that peers need not begin theirs likewise. That is so
  /// under inline launch on a GPU, unless the buffer is elastic. Else the first is a count_rows().
  [[nodiscard]] bool counts_within_dispatch() const;

  /// Counts what this rank would send. Other ranks need not call it.
  void count_tokens(const Routes& routes, const TokenCounts& counts, void* stream = nullptr);

  /// The sizes of a plan's handle, and of the rows that its dispatch has.
  [[nodiscard]] DispatchShape shape_of(const BalanceInputs& inputs) const;

  /// Plans for every rank to get the same number of rows, give or take one. A dispatch that is
  /// given the result as its handle carries the plan out. All ranks call it, with no hook.
  MoeHandle balance(const BalanceInputs& inputs, const BalanceOutputs& outputs,
                    const MoeOptions& options = {});

  /// Copies the experts that a plan has put in slots from their owners. All ranks call it, with no
  /// hook. An owner may change its weights again after its next combine.
  void prefetch(const PrefetchOperands& operands, const MoeOptions& options = {});

  /// The memory of `rank` that lies in its arena as the `bytes` at `own` do in this rank's. Its
  /// address lasts. It reads as NaN while that rank is no member, and nothing may read it while the
  /// buffer is suspended. Throws kInvalidArgument if `own` is outside the arena, if NCCL relays the
  /// buffer, or under daemon launch without `shared_arenas`.
  std::shared_ptr<std::byte> view_peer(int rank, const void* own, std::int64_t bytes);

  /// Never blocks.
  [[nodiscard]] Members members() const;

  /// Every member calls it, between the same two steps. It waits for a worker to join as each of
  /// `add`, by default for the join timeout, and clears any fault. If it throws, nothing has
  /// changed. Graphs stay valid; handles do not. A rank that is removed can only close the buffer.
  void change_members(const std::vector<int>& add, const std::vector<int>& remove = {},
                      std::optional<double> timeout_s = {});

  /// Every rank that is alive calls it, masked or not, between the same two steps. Masked ranks
  /// that call within `wait_s` are members again, and their graphs stay valid; their arena tensors
  /// lose their values. It waits for no rank that has died. One that comes too late throws
  /// kTimeout.
  void readmit(double wait_s = 30);

  /// Any one rank drops `ranks` at once, itself too if it likes. That may spoil a running step.
  /// Throws kInvalidArgument if no member would be left.
  void mask(const std::vector<int>& ranks);

  /// Writes 1 in an int32 vector for each rank that is no member when `stream` gets there, else 0.
  /// Not for a buffer that NCCL relays.
  void read_mask(const Tensor& masked, void* stream = nullptr);

  /// Fills the tables in `stream`'s order. If a replica is on no member, it throws and fills none.
  void replace_tables(const ExpertTables& tables, const ReplicaLists& replicas,
                      void* stream = nullptr);

  /// As of the latest resize.
  [[nodiscard]] MoeSpec spec() const;
};

}  // namespace commd
