// Which rows a block of a pulled dispatch fills. Every block of every rank tells each rank how many
// tokens it has for that rank and for each of its experts. Sums of those give a block its first
// rows, and so an order that does not depend on timing.
#pragma once

#include "kernels/moe/link.cuh"
#include "kernels/moe/received.cuh"

namespace commd::gpu {

class Placing {
 public:
  struct State {
    // Each is [rank][column].
    int sent[kMaxCounts];
    int totals[kMaxCounts];
    int cursors[kMaxCounts];
  };

  /// A barrier must follow.
  static __device__ void prepare(const MoeArgs& args) {
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < args.op.world_size * args.plan.columns;
         i += kMoeThreads)
      state().sent[i] = 0;
  }

  __device__ Placing(const MoeArgs& args, Link& link)
      : op_(args.op), plan_(args.plan), link_(link) {}

  /// Checks and counts the ids of the block's own tokens, and puts them in the slot.
  __device__ void count(const Chunk& chunk) {
    auto* table = link_.in_slot<Choice>(op_.rank, plan_.offer.table_offset);
#pragma unroll 1
    for (int token = chunk.first + warp(); token < chunk.first + chunk.count; token += kEnvoy + 1) {
      int expert = ExpertIds::kNone;
      if (lane() < op_.top_k) {
        const int index = token * op_.top_k + lane();
        const float weight = weight_of(op_, index);
        std::int64_t seen = 0;
        expert = plan_.ids.read(index, seen);
        if (expert == ExpertIds::kBad)
          link_.collective().refuse(FaultKind::kBadExpert, only(op_.rank), token, seen);
        expert = if_present(op_, plan_, link_.group(), MoeCollective::members(), expert);
        table[index] = {expert, weight};
        if (!op_.only_counts())
          op_.as<std::int32_t>(MoeOp::kHandle)[plan_.handle.own_ids + index] = expert;
      }
      const int owner = expert < 0 ? -1 : plan_.ranges.owner(expert);
      int* counts = state().sent + max(owner, 0) * plan_.columns;
      if (is_first_with(owner) && owner >= 0) atomicAdd(counts, 1);
      if (is_first_with(expert) && owner >= 0)
        atomicAdd(counts + 1 + expert - plan_.ranges.first(owner), 1);
    }
  }

  /// Gives a handle that came after count() the ids which it lacks.
  __device__ void keep_own_ids(const Chunk& chunk) const {
    const auto* table = link_.in_slot<Choice>(op_.rank, plan_.offer.table_offset);
#pragma unroll 1
    for (int index = chunk.first * op_.top_k + static_cast<int>(threadIdx.x);
         index < (chunk.first + chunk.count) * op_.top_k; index += kMoeThreads)
      op_.as<std::int32_t>(MoeOp::kHandle)[plan_.handle.own_ids + index] = table[index].expert;
  }

  /// For the envoy, a barrier after count().
  __device__ void send_counts() const {
    const int lanes = kWarpSize >> (32 - __clz(op_.world_size - 1));
    const int peer = lane() >> (__ffs(lanes) - 1);
    if (!link_.collective().has(peer)) return;
    std::int32_t* counts = counts_in(peer, op_.rank, block());
    const int* sent = state().sent + peer * plan_.columns;
#pragma unroll 4
    for (int column = lane() & (lanes - 1); column < plan_.columns; column += lanes)
      counts[column] = sent[column];
  }

  /// For all warps but the envoy. Waits for every block of every rank.
  __device__ void gather_counts() {
    const int peer = plan_.ranks.remainder(warp());
    const int stride = plan_.ranks.quotient(kEnvoy) * kWarpSize;
    const int first = plan_.ranks.quotient(warp()) * kWarpSize;
    if (first >= min(stride, plan_.columns)) return;
    const int blocks = link_.collective().has(peer) ? plan_.blocks.value : 0;
    // Read beside the counts, and looked at after them.
    const RankSet differing = link_.await_blocks(peer, blocks);
#pragma unroll 1
    for (int column = first + lane(); column < plan_.columns; column += stride) {
      const std::int32_t* counts = counts_in(op_.rank, peer, 0) + column;
      unsigned total = 0;
      unsigned before = 0;
#pragma unroll 16
      for (int other = 0; other < blocks; ++other) {
        const unsigned count = load_sys(counts[other * plan_.columns]);
        total += count;
        before += other < block() ? count : 0;
      }
      const auto most = static_cast<unsigned>(op_.max_tokens);
      state().totals[peer * plan_.columns + column] = static_cast<int>(min(total, most));
      state().cursors[peer * plan_.columns + column] = static_cast<int>(min(before, most));
    }
    if (differing != 0 && link_.collective().ok()) link_.collective().spoil();
  }

  /// For warp `peer`, a barrier after gather_counts(). Readies its cursors. False if the outputs
  /// are too small.
  __device__ bool place_runs(int peer) {
    std::int64_t rows = sum_column(0, op_.world_size);
    if (lane() == 0)
      cursor(peer, 0) +=
          op_.layout == Layout::kRankMajor ? peer * op_.max_tokens : sum_column(0, peer);
    if (op_.is_expanded()) {
      rows = for_each_run(
          op_.row_layout(), plan_.local_experts, [&](int local) { return expert_rows(local); },
          [&](int local, int /*rows*/, int /*padded*/, int offset) {
            if (local < plan_.local_experts)
              cursor(peer, 1 + local) += offset + sum_column(1 + local, peer);
          });
    }
    __syncwarp();
    if (!op_.lacks_room_for(rows)) return true;
    link_.collective().refuse(FaultKind::kTooManyRows, only(op_.rank), rows, op_.rows);
    return false;
  }

  /// For warp `peer`, with that rank's tokens in order, as many at once as it has lanes for. Lane i
  /// has choice i of them, if it `has_choice`, and `token` is the lane's own. Gives each token its
  /// rows, and writes those to its top_k of `targets`. Returns how many the lane's token has.
  __device__ int place_tokens(int peer, int token, bool has_choice, Choice choice,
                              WeightedRow* targets) {
    const ReceivedChoice got(op_, plan_, has_choice, choice);
    const int first_lane = lane() - got.k;
    const unsigned leaders = got.all_leaders & got.token_lanes;
    const unsigned column_leaders = got.all_leaders & got.same_column;
    const int row = got.local < 0 ? -1
                                  : cursor(peer, got.column) +
                                        __popc(column_leaders & ((1U << first_lane) - 1));
    if (__any_sync(kAllLanes, got.local >= 0 && (row < 0 || row >= op_.rows))) {
      link_.collective().refuse(FaultKind::kBadOffer, only(peer));
      return 0;
    }
    got.record(peer * op_.max_tokens + token, row);
    __syncwarp();
    if (got.leads) {
      if (column_leaders >> lane() == 1) cursor(peer, got.column) = row + 1;
      targets[first_lane + place_among(leaders)] = {row, multiplier_of(op_, choice.expert)};
    }
    __syncwarp();
    return __popc(leaders);
  }

  // For those of received.cuh, a barrier after gather_counts().
  [[nodiscard]] __device__ int rank_rows(int peer) const {
    return state().totals[peer * plan_.columns];
  }
  [[nodiscard]] __device__ int expert_rows(int local) const {
    return sum_column(1 + local, op_.world_size);
  }
  static __device__ int rank_tokens(int peer) { return Link::source(peer).tokens; }
  static __device__ std::uint32_t stamp() { return Link::new_stamp(); }

 private:
  static __device__ State& state() { return scratch<State>(); }

  [[nodiscard]] __device__ int& cursor(int peer, int column) const {
    return state().cursors[peer * plan_.columns + column];
  }
  [[nodiscard]] __device__ std::int32_t* counts_in(int owner, int source, int of_block) const {
    return slot_of(link_.collective(), owner).counts + source * plan_.counts_stride +
           of_block * plan_.columns;
  }

  /// Over the first `ranks`.
  [[nodiscard]] __device__ int sum_column(int column, int ranks) const {
    int total = 0;
#pragma unroll 1
    for (int source = 0; source < ranks; ++source)
      total += state().totals[source * plan_.columns + column];
    return total;
  }

  const MoeOp& op_;
  const MoePlan& plan_;
  Link& link_;
};

}  // namespace commd::gpu
