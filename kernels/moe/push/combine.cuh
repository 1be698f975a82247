#pragma once

#include "kernels/moe/push/inbox.cuh"
#include "kernels/moe/sums.cuh"

namespace commd::gpu {

/// A block's part of a small combine. Either each rank pushes its part of a token to the inbox of
/// the token's rank, or that rank reads the rows where the experts left them. The bits are the same.
template <class Format, class Rows>
class PushCombine {
 public:
  /// A lane's choice of one token, as the handle and the caller have it.
  struct Chosen {
    int expert;
    int row;
    std::int32_t weight_bits;
  };

  /// What a thread starts to load while the gate answers.
  struct Preloaded {
    Chosen received;  ///< Of the token of the warp's first piece to send. It has no expert.
    Chosen own;       ///< Of the first token that the warp sums.
  };

  static __device__ __forceinline__ Preloaded prepare(const MoeArgs& args) {
    const MoeOp& op = args.op;
    Preloaded first{};
    if (warp() == kEnvoy || args.plan.push.ways(op.tokens) == 0) return first;
    first.received = load_received(args, first_item(args.plan));
    if (const int token = args.plan.push.sweeps.quotient(first_sweep(args.plan)); token < op.tokens)
      first.own = load_own(args, token);
    return first;
  }

  /// The handle tells every rank how many tokens the others have.
  static __device__ unsigned ways(const MoeArgs& args) {
    const unsigned ways = args.plan.push.ways(most_tokens(args.op));
    return (OldHandle::stamp() & HandleHead::kHasOwnRows) != 0 ? ways : ways & ~Ways::kDirect;
  }
  static __device__ int choices(const MoeOp& op) {
    return needs_choices_to_send(op) ? op.tokens * op.top_k : 0;
  }
  static __device__ bool needs_choices_to_send(const MoeOp& op) {
    return op.weighting == Weighting::kGiven;
  }

  __device__ PushCombine(const MoeArgs& args, const Notices& notices, const Preloaded& first)
      : args_(args),
        op_(args.op),
        plan_(args.plan),
        notices_(notices),
        inbox_(args, notices),
        first_(first) {}

  __device__ __forceinline__ void send_choices() const {
    notices_.send_choices(choices(op_), [&](int index, std::uint64_t& payload) {
      const GivenChoice given = read_given(op_, plan_, index);
      payload = static_cast<std::uint32_t>(given.weight_bits);
      if (given.other_id == ExpertIds::kNone) return true;
      notices_.collective().refuse(FaultKind::kOtherChoice, only(op_.rank), index / op_.top_k,
                                   given.other_id);
      return false;
    });
  }

  __device__ void hear_meanwhile() const {}
  static __device__ bool place_rows() { return true; }

  template <bool kAtOnce>
  __device__ __forceinline__ void send_to_inboxes() const {
    const int items = received_items();
    Chosen next = first_.received;
#pragma unroll 1
    for (int item = first_item(plan_); item < items; item += item_step(plan_)) {
      const Chosen chosen = next;
      if (item + item_step(plan_) < items) next = load_received(args_, item + item_step(plan_));
      const ItemAt at = item_at(plan_, item);
      if (at.token < OldHandle::tokens(at.source) && notices_.collective().has(at.source))
        send_part(at, chosen);
    }
  }

  /// All ranks know all counts, so none guesses wrongly.
  __device__ void retract() const {}

  /// A rank's notice says that its experts have written its input.
  __device__ void send_directly() const {}

  __device__ __forceinline__ void receive(Transport transport) const {
    const bool in_place = transport == Transport::kDirect;
    if (warp() == kEnvoy) return in_place ? void() : compare_parts();
    const Divisor sweeps = plan_.push.sweeps;
    const int first = first_sweep(plan_);
    const int end = min(first + plan_.push.warp_sweeps, op_.tokens * sweeps.value);
    TermList terms{};
#pragma unroll 1
    for (int item = first; item < end; ++item) {
      const int token = sweeps.quotient(item);
      const int sweep = sweeps.remainder(item);
      if (item == first || sweep == 0) {
        const Chosen chosen = item == first ? first_.own : load_own(args_, token);
        __syncwarp();
        terms = in_place ? list_rows(chosen) : list_parts(token, chosen);
        __syncwarp();
      }
      if (__any_sync(kAllLanes, !notices_.collective().ok())) return;
      sum(token, sweep * kSweepBytes + lane() * kPacketBytes, terms, in_place);
    }
  }

 private:
  /// How many terms a lane has in flight.
  static constexpr int kBatch = 8;

  struct alignas(16) Term {
    const std::byte* row;
    float weight;
    bool ends_part;  // It is the last of its rank's.
  };

  /// Of a token's Terms, which are in the order in which they are added.
  struct TermList {
    int count;
    bool are_parts;      // Each is all that its rank has, with no weight.
    bool has_zero_part;  // Some rank has only choices that are left out.
  };

  struct State {
    Term terms[kMoeWarps][kWarpSize];
  };

  struct ItemAt {
    int source;
    int token;
    int piece;
  };

  static __device__ Term* terms() { return scratch<State>().terms[warp()]; }
  static __device__ int most_tokens(const MoeOp& op) {
    return most_of(op.world_size, [](int peer) { return OldHandle::tokens(peer); });
  }
  static __device__ int first_sweep(const MoePlan& plan) {
    return first_item(plan) * plan.push.warp_sweeps;
  }

  /// The pieces that may be sent are numbered by token, then by the token's rank.
  static __device__ ItemAt item_at(const MoePlan& plan, int item) {
    const int entry = plan.push.pieces.quotient(item);
    return {plan.ranks.remainder(entry), plan.ranks.quotient(entry), plan.push.pieces.remainder(item)};
  }
  [[nodiscard]] __device__ int received_items() const {
    return most_tokens(op_) * op_.world_size * plan_.push.pieces.value;
  }

  static __device__ __forceinline__ Chosen load_received(const MoeArgs& args, int item) {
    const MoeOp& op = args.op;
    const ItemAt at = item_at(args.plan, item);
    if (lane() >= op.top_k || at.token >= op.max_tokens) return {.row = -1};
    const std::int32_t* handle = op.as<std::int32_t>(MoeOp::kOldHandle) +
                                 (at.source * op.max_tokens + at.token) * op.top_k + lane();
    return {.row = load_sys(handle[args.plan.handle.choice_rows]),
            .weight_bits = op.weighting == Weighting::kDispatched
                               ? load_sys(handle[args.plan.handle.choice_weights])
                               : 0};
  }

  static __device__ __forceinline__ Chosen load_own(const MoeArgs& args, int token) {
    const MoeOp& op = args.op;
    const HandleLayout& layout = args.plan.handle;
    if (lane() >= op.top_k) return {.expert = ExpertIds::kNone};
    const int index = token * op.top_k + lane();
    const std::int32_t* handle = op.as<std::int32_t>(MoeOp::kOldHandle) + index;
    Chosen chosen{.expert = load_sys(handle[layout.own_ids])};
    if (op.tokens > args.plan.push.direct_tokens) return chosen;
    chosen.row = load_sys(handle[layout.own_rows]);
    chosen.weight_bits = op.weighting == Weighting::kGiven
                             ? read_given(op, args.plan, index).weight_bits
                             : load_sys(handle[layout.own_weights]);
    return chosen;
  }

  __device__ void refuse(int peer) const {
    notices_.collective().refuse(FaultKind::kStaleHandle, only(op_.rank) | only(peer));
  }

  /// The rank of an expert from the handle, or -1.
  [[nodiscard]] __device__ int owner_of(int expert) const {
    const int owner = expert >= 0 && expert < op_.experts ? plan_.owner_of(expert) : -1;
    return owner >= 0 && notices_.collective().has(owner) ? owner : -1;
  }

  __device__ __forceinline__ void send_part(const ItemAt& at, Chosen chosen) const {
    const int place = inbox_.place(op_.rank, at.token, at.piece);
    const unsigned here = __ballot_sync(kAllLanes, chosen.row >= 0);
    if (at.piece == 0 && lane() == 0)
      store_sys(notices_.slot(at.source).has_part[place],
                PushSlot::outcome(MoeCollective::operation(), here != 0));
    if (here == 0) return;
    const int row = chosen.row & ~HandleLayout::kRepeat;
    if (__any_sync(kAllLanes, row >= op_.rows)) return refuse(op_.rank);

    // The first row is on its way while the weights come.
    const int start = at.piece * kPieceBytes + lane() * kPacketBytes;
    const auto load = [&](int k) {
      return load_input_piece<Rows>(op_, plan_, __shfl_sync(kAllLanes, row, k), start);
    };
    const int first = __ffs(static_cast<int>(here)) - 1;
    Piece piece = load(first);
    if (op_.weighting == Weighting::kGiven && chosen.row >= 0)
      chosen.weight_bits = static_cast<std::int32_t>(
          notices_.await(notices_.own_slot().choices[at.source][at.token * op_.top_k + lane()]));
    const WeightedRow share = weigh_row(op_.weighting, chosen.row, chosen.weight_bits);
    const unsigned counted = __ballot_sync(kAllLanes, share.row >= 0);
    // A part that was made without its weights must not pass for the real one.
    if (__any_sync(kAllLanes, !notices_.collective().ok())) return;
    if (op_.weighting != Weighting::kNone || counted != only(first)) {
      PartSum<Format> part(counted != 0);
#pragma unroll 1
      for (unsigned rest = counted; rest != 0; rest &= rest - 1) {
        const int k = __ffs(static_cast<int>(rest)) - 1;
        if (k != first) piece = load(k);
        part.add(piece, __shfl_sync(kAllLanes, share.weight, k));
      }
      piece = part.rounded();
    }
    inbox_.send(only(at.source), place, piece, packets_in_row(start, plan_.input_bytes));
  }

  /// For the envoy. A part that is sent but not taken would pass for one of a later call, so a
  /// handle whose tables were overwritten must fail this one.
  __device__ void compare_parts() const {
    const std::int32_t* ids = op_.as<std::int32_t>(MoeOp::kOldHandle) + plan_.handle.own_ids;
    const std::uint64_t operation = MoeCollective::operation();
#pragma unroll 1
    for (int token = block(); token < op_.tokens; token += plan_.blocks.value) {
      const int expert = lane() < op_.top_k ? load_sys(ids[token * op_.top_k + lane()]) : -1;
      std::uint64_t seen = 0;
      if (notices_.collective().has(lane())) {
        const std::uint64_t& word = notices_.own_slot().has_part[inbox_.place(lane(), token, 0)];
        notices_.collective().wait(
            [&] { return together(PushSlot::is_outcome_of(seen = load_sys(word), operation)); });
      }
      if (seen == PushSlot::outcome(operation, !includes(owners_of(expert), lane()))) refuse(lane());
    }
  }

  /// Of all lanes' experts.
  [[nodiscard]] __device__ RankSet owners_of(int expert) const {
    const int owner = owner_of(expert);
    return __reduce_or_sync(kAllLanes, owner < 0 ? 0 : only(owner));
  }

  [[nodiscard]] __device__ __forceinline__ TermList list_parts(int token,
                                                               const Chosen& chosen) const {
    const RankSet owners = owners_of(chosen.expert);
    if (includes(owners, lane()))
      terms()[place_among(owners)].row = notices_.own_slot().inbox[inbox_.place(lane(), token, 0)];
    return {__popc(owners), true, false};
  }

  [[nodiscard]] __device__ __forceinline__ TermList list_rows(const Chosen& chosen) const {
    const int owner = owner_of(chosen.expert);
    const bool is_weighted = op_.weighting != Weighting::kNone;
    const bool is_left_out = op_.weighting == Weighting::kGiven && chosen.weight_bits == kLeftOut;
    bool is_repeat = false;
    unsigned same_rank = 0;
    unsigned earlier = 0;
#pragma unroll 4
    for (int k = 0; k < op_.top_k; ++k) {
      const int other = __shfl_sync(kAllLanes, owner, k);
      const int other_row = __shfl_sync(kAllLanes, chosen.row, k);
      same_rank |= other == owner ? only(k) : 0;
      earlier |= other < owner || (other == owner && k < lane()) ? only(k) : 0;
      is_repeat |= other == owner && k < lane() && other_row == chosen.row;
    }
    const bool counts = owner >= 0 && !is_left_out && (is_weighted || !is_repeat);
    const unsigned counted = __ballot_sync(kAllLanes, counts);
    const bool ends_part = (same_rank & counted) >> lane() == 1;
    if (counts) {
      if (chosen.row < 0 || chosen.row >= Notices::of(owner).row_layout().rows) refuse(owner);
      terms()[__popc(earlier & counted)] = {
          notices_.in_arena(owner, 0) + std::int64_t{chosen.row} * plan_.input_bytes,
          is_weighted ? float_of(chosen.weight_bits) : 1, ends_part};
    }
    return {__popc(counted), !is_weighted && __all_sync(kAllLanes, !counts || ends_part) != 0,
            __any_sync(kAllLanes, owner >= 0 && (same_rank & counted) == 0) != 0};
  }

  /// For a warp. This lane sums the packet `at` bytes into a token's row.
  __device__ __forceinline__ void sum(int token, int at, const TermList& list,
                                      bool in_place) const {
    const int left = plan_.input_bytes - at;
    const std::int64_t offset = std::int64_t{token} * plan_.input_bytes + at;
    Values<Format> total = begin_total<Format, Rows>(op_, offset, left, list.count > 0);
    if (list.has_zero_part) total.add(Packet{});
    Values<Format> part = begin_sum<Format>(true);
#pragma unroll 1
    for (int first = 0; first < list.count; first += kBatch) {
      const Term* batch = terms() + first;
      const unsigned used = left > 0 ? only(min(list.count - first, kBatch)) - 1 : 0;
      Packet packets[kBatch] = {};
      if (in_place) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (includes(used, i)) packets[i] = load_staged(batch[i].row + at);
        }
      } else {
        const std::byte* inbox = notices_.own_slot().inbox[0];
        inbox_.take(packets, used, [&](int i) { return static_cast<int>(batch[i].row - inbox) + at; });
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= list.count) break;
        if (list.are_parts) {
          total.add(packets[i]);
          continue;
        }
        part.add(packets[i], batch[i].weight);
        if (!batch[i].ends_part) continue;
        total.add(part.rounded());
        part = begin_sum<Format>(true);
      }
    }
    Rows::store(op_.at[MoeOp::kOutput] + offset, left, total.rounded());
  }

  const MoeArgs& args_;
  const MoeOp& op_;
  const MoePlan& plan_;
  const Notices& notices_;
  Inbox inbox_;
  const Preloaded& first_;
};

}  // namespace commd::gpu
