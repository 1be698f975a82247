// Which rows a block of a dispatch fills. Every block of every rank tells each rank how many tokens
// it has for that rank and for each of its experts. Sums of those give a block its first rows, and
// so an order that does not depend on timing.
#pragma once

#include "kernels/moe/link.cuh"
#include "kernels/moe/outputs.h"

namespace commd::gpu {

class Placing {
 public:
  /// Comes before the Collective, whose barrier it needs.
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
        if (op_.kind == OpKind::kDispatch) handle()[plan_.handle.own_ids + index] = expert;
      }
      const int owner = expert < 0 ? -1 : plan_.ranges.owner(expert);
      int* counts = state().sent + max(owner, 0) * plan_.columns;
      if (is_first_with(owner) && owner >= 0) atomicAdd(counts, 1);
      if (is_first_with(expert) && owner >= 0)
        atomicAdd(counts + 1 + expert - plan_.ranges.first(owner), 1);
    }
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
    int earlier = 0;
    std::int64_t rows = sum_column(0, peer, earlier);
    if (lane() == 0)
      cursor(peer, 0) += op_.layout == Layout::kRankMajor ? peer * op_.max_tokens : earlier;
    if (op_.is_expanded()) {
      rows = for_each_expert(peer,
                             [&](int local, int /*rows*/, int /*padded*/, int offset, int before) {
                               if (local < plan_.local_experts)
                                 cursor(peer, 1 + local) += offset + before;
                             });
    }
    __syncwarp();
    return !op_.lacks_room_for(rows);
  }

  /// For the other warps, meanwhile. Marks the rows that are not in use, and reports the counts.
  __device__ void describe_rows() const {
    const int helper = warp() - op_.world_size;
    const int helpers = kEnvoy - op_.world_size;
    if (helper < 0 || helper >= helpers) return;
    const bool reports = block() == 0 && helper == helpers - 1;
    const bool marks = op_.kind == OpKind::kDispatch;
    const int thread = (block() * helpers + helper) * kWarpSize + lane();
    const int threads = plan_.blocks.value * helpers * kWarpSize;
    const auto mark = [&](std::int64_t begin, std::int64_t end, int index, int count) {
      if (marks) mark_unused(op_, begin, lesser<std::int64_t>(end, op_.rows), index, count);
    };

    int earlier = 0;
    std::int64_t rows = sum_column(0, 0, earlier);
    if (op_.is_expanded() || reports) {
      const std::int64_t expert_rows =
          for_each_expert(0, [&](int local, int used, int padded, int offset, int /*before*/) {
            if (reports) handle()[plan_.handle.expert_offsets + local] = offset;
            if (local == plan_.local_experts) return;
            if (reports) handle()[plan_.handle.expert_rows + local] = used;
            if (reports) note_tokens(op_, plan_, link_.group(), local, used);
            const int run_rows = op_.has_fixed_runs() ? plan_.run_rows : padded;
            if (op_.is_expanded())
              mark(std::int64_t{offset} + used, std::int64_t{offset} + run_rows, thread / kWarpSize,
                   threads / kWarpSize);
          });
      if (op_.is_expanded()) rows = expert_rows;
    }
    if (op_.lacks_room_for(rows))
      link_.collective().refuse(FaultKind::kTooManyRows, only(op_.rank), rows, op_.rows);
    if (reports) report(static_cast<int>(rows));
    if (!op_.has_fixed_runs()) mark(rows, op_.rows, thread, threads);
#pragma unroll 1
    for (int peer = helper; op_.layout == Layout::kRankMajor && peer < op_.world_size;
         peer += helpers) {
      const int start = peer * op_.max_tokens;
      mark(start + state().totals[peer * plan_.columns], start + op_.max_tokens,
           block() * kWarpSize + lane(), plan_.blocks.value * kWarpSize);
    }
  }

  /// For warp `peer`, with that rank's tokens in order, as many at once as it has lanes for. Lane i
  /// has choice i of them, if it `has_choice`, and `token` is the lane's own. Gives each token its
  /// rows, and writes those to its top_k of `targets`. Returns how many the lane's token has.
  __device__ int place_tokens(int peer, int token, bool has_choice, Choice choice,
                              WeightedRow* targets) {
    const int k = plan_.top_k.remainder(lane());
    const int first_lane = lane() - k;
    const unsigned token_lanes = kAllLanes >> (kWarpSize - op_.top_k) << first_lane;
    const int local = has_choice ? plan_.local_of(choice.expert) : -1;
    const int column = local < 0 ? -1 : op_.is_expanded() ? 1 + local : 0;
    const unsigned same_column = __match_any_sync(kAllLanes, column);
    const unsigned sharers = same_column & token_lanes;
    const bool leads = local >= 0 && place_among(sharers) == 0;
    const unsigned all_leaders = __ballot_sync(kAllLanes, leads);
    const unsigned leaders = all_leaders & token_lanes;
    const unsigned column_leaders = all_leaders & same_column;
    const int row =
        local < 0 ? -1 : cursor(peer, column) + __popc(column_leaders & ((1U << first_lane) - 1));
    if (__any_sync(kAllLanes, local >= 0 && (row < 0 || row >= op_.rows))) {
      link_.collective().refuse(FaultKind::kBadOffer, only(peer));
      return 0;
    }

    const int entry = peer * op_.max_tokens + token;
    const int first_row =
        __shfl_sync(kAllLanes, row, leaders == 0 ? lane() : __ffs(static_cast<int>(leaders)) - 1);
    if (has_choice) {
      if (k == 0) handle()[plan_.handle.token_rows + entry] = first_row;
      const int index = entry * op_.top_k + k;
      handle()[plan_.handle.choice_rows + index] = row | (leads ? 0 : HandleLayout::kRepeat);
      handle()[plan_.handle.choice_weights + index] = __float_as_int(choice.weight);
      if (!op_.is_expanded() && first_row >= 0) store_choice(op_, first_row, k, choice, local);
    }
    const float weight = op_.is_expanded() ? with_repeats(choice.weight, leads ? sharers : 0) : 0;
    __syncwarp();
    if (leads) {
      store_if_wanted(op_, MoeOp::kSources, row, entry);
      if (op_.is_expanded()) store_if_wanted(op_, MoeOp::kOutWeights, row, weight);
      if (column_leaders >> lane() == 1) cursor(peer, column) = row + 1;
      targets[first_lane + place_among(leaders)] = {row, multiplier_of(op_, choice.expert)};
    }
    __syncwarp();
    return __popc(leaders);
  }

 private:
  struct State {
    // Each is [rank][column].
    int sent[kMaxCounts];
    int totals[kMaxCounts];
    int cursors[kMaxCounts];
  };

  static __device__ State& state() {
    __shared__ State block_state;
    return block_state;
  }

  [[nodiscard]] __device__ std::int32_t* handle() const {
    return op_.as<std::int32_t>(MoeOp::kHandle);
  }
  [[nodiscard]] __device__ int& cursor(int peer, int column) const {
    return state().cursors[peer * plan_.columns + column];
  }
  [[nodiscard]] __device__ std::int32_t* counts_in(int owner, int source, int of_block) const {
    return link_.in_slot<MoeSlot>(owner, 0)->counts + source * plan_.counts_stride +
           of_block * plan_.columns;
  }

  /// Adds the weights of the lanes after the first of `sharers`, in order. All lanes ask together.
  static __device__ float with_repeats(float weight, unsigned sharers) {
    float total = weight;
#pragma unroll 1
    for (unsigned rest = sharers & (sharers - 1); __any_sync(kAllLanes, rest != 0);
         rest &= rest - 1) {
      const float other = __shfl_sync(kAllLanes, weight, __ffs(static_cast<int>(rest)) - 1);
      if (rest != 0) total += other;
    }
    return total;
  }

  /// Over all ranks. `earlier` gets the sum over those before `peer`.
  __device__ int sum_column(int column, int peer, int& earlier) const {
    int total = 0;
#pragma unroll 1
    for (int source = 0; source < op_.world_size; ++source) {
      if (source == peer) earlier = total;
      total += state().totals[source * plan_.columns + column];
    }
    return total;
  }

  /// Calls `visit(local, rows, padded, offset, rows from ranks before peer)` in one lane for each
  /// local expert, and for one more. Returns the rows of all, with their padding.
  template <class Visit>
  __device__ __forceinline__ std::int64_t for_each_expert(int peer, Visit visit) const {
    std::int64_t start = 0;
#pragma unroll 1
    for (int first = 0; first <= plan_.local_experts; first += kWarpSize) {
      const int local = first + lane();
      const bool exists = local < plan_.local_experts;
      int earlier = 0;
      const int rows = exists ? sum_column(1 + local, peer, earlier) : 0;
      const int padded = op_.alignment == 1 ? rows : round_up(rows, op_.alignment);
      const int end = sum_up_to_lane(padded);
      const std::int64_t offset = op_.layout == Layout::kBatched
                                      ? std::int64_t{local} * plan_.run_rows
                                      : start + end - padded;
      if (local <= plan_.local_experts)
        visit(local, rows, padded, static_cast<int>(offset), earlier);
      start += __shfl_sync(kAllLanes, end, kWarpSize - 1);
    }
    return start;
  }

  __device__ void report(int rows) const {
    HandleHead& head = *op_.as<HandleHead>(MoeOp::kHandle);
    if (lane() < op_.world_size) {
      head.rank_rows[lane()] = state().totals[lane() * plan_.columns];
      head.rank_tokens[lane()] = Link::source(lane()).tokens;
    }
    if (lane() != 0) return;
    head.stamp = Link::new_stamp();
    head.members = MoeCollective::members();
    head.seal = plan_.seal;
    head.rows = rows;
  }

  const MoeOp& op_;
  const MoePlan& plan_;
  Link& link_;
};

}  // namespace commd::gpu
