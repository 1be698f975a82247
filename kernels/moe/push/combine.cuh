#pragma once

#include "kernels/moe/push/inbox.cuh"
#include "kernels/moe/sums.cuh"

namespace commd::gpu {

/// A block's part of a small combine. Either each rank pushes its part of a token to the inbox of
/// the token's rank, or that rank reads the rows where the experts left them. The bits are the
/// same.
template <class Format, class Rows>
class PushCombine {
 public:
  static constexpr bool kCombines = true;

  /// A lane's choice of one token, as the handle and the caller have it.
  struct Chosen {
    int expert;
    int row;
    std::int32_t weight_bits;
  };

  /// What a thread starts to load while the gate answers.
  struct Preloaded {
    Chosen received;  ///< Of the token of the warp's first piece to send. It has no expert.
  };

  static __device__ __forceinline__ void prepare(const MoeArgs& args, Preloaded& first) {
    if (first_item(args.plan) == kNoItem || args.plan.push.own_ways == 0) return;
    first.received = load_received(args, first_item(args.plan));
  }

  /// The handle tells every rank how many tokens the others have.
  static __device__ unsigned ways(const MoeArgs& args) {
    const unsigned ways = args.plan.push.ways(max(OldHandle::most_tokens(), args.op.tokens));
    return (OldHandle::stamp() & HandleHead::kHasOwnRows) != 0 ? ways : ways & ~Ways::kDirect;
  }
  static __device__ bool waits_to_send(const MoeOp& op) {
    return op.weighting == Weighting::kGiven;
  }

  __device__ PushCombine(const MoeArgs& args, const Notices& notices, Preloaded& first)
      : args_(args),
        op_(args.op),
        plan_(args.plan),
        notices_(notices),
        inbox_(args, notices),
        first_(first) {}

  __device__ __forceinline__ bool make_choice(int index, std::uint64_t& payload) const {
    const GivenChoice given = read_given(op_, plan_, index);
    payload = static_cast<std::uint32_t>(given.weight_bits);
    if (given.other_id == ExpertIds::kNone) return true;
    notices_.collective().refuse(FaultKind::kOtherChoice, only(op_.rank),
                                 plan_.top_k.quotient(index), given.other_id);
    return false;
  }

  __device__ void encode() const {}

  __device__ __forceinline__ void send_to_inboxes() const {
    const int items = OldHandle::most_tokens() * op_.world_size * plan_.push.pieces.value;
    Chosen chosen = first_.received;
#pragma unroll 1
    for (int item = first_item(plan_); item < items;) {
      const ItemAt at = item_at(plan_, item);
      const Chosen now = chosen;
      item += item_step(plan_);
      if (item < items) chosen = load_received(args_, item);
      if (at.token < OldHandle::tokens(at.source) && notices_.has(at.source)) send_part(at, now);
    }
  }

  /// All ranks know all counts, so none guesses wrongly.
  __device__ void retract() const {}

  /// Before an attempt other than the first.
  __device__ __forceinline__ void rewind() const { prepare(args_, first_); }

  /// While the control warp hears the peers. Parts in the inbox show their own arrival.
  template <Transport kTransport>
  __device__ __forceinline__ void begin() {
    if (const int item = first_sweep(plan_); item < plan_.push.items) {
      order_ = order_terms<kTransport>(plan_.push.sweeps.quotient(item));
      if (kTransport == Transport::kInbox) sum_sweeps<kTransport>();
    }
    if (kTransport == Transport::kInbox && warp() == kDataWarps / 2) compare_parts();
  }

  /// A rank's notice says that its experts have written its input.
  template <Transport kTransport>
  __device__ __forceinline__ void finish() {
    if (kTransport == Transport::kDirect && first_sweep(plan_) < plan_.push.items)
      sum_sweeps<kTransport>();
  }

 private:
  /// How many terms a lane has in flight.
  static constexpr int kBatch = 8;

  struct alignas(16) Term {
    std::byte* row;
    float weight;
    int ends_part;  // It is the last of its rank's.
  };

  /// What a warp has made of a token's choices.
  struct Order {
    int count;
    bool are_parts;      // Each term is all that its rank has, with no weight.
    bool has_zero_part;  // Some rank has only choices that are left out.
    // Of the lane's choice.
    int place;  // Among the terms, or -1.
    int owner;
    int row;
    float weight;
    bool ends_part;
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
  /// Sums are dealt from the second warp up, so that in a small call no warp both sends and sums.
  static __device__ int first_sweep(const MoePlan& plan) {
    const unsigned turn = warp() - 1;
    return turn < kDataWarps
               ? (static_cast<int>(turn) * plan.blocks.value + block()) * plan.push.warp_sweeps
               : kNoItem;
  }

  /// The pieces that may be sent are numbered by token, then by the token's rank.
  static __device__ ItemAt item_at(const MoePlan& plan, int item) {
    const int entry = plan.push.pieces.quotient(item);
    return {plan.ranks.remainder(entry), plan.ranks.quotient(entry),
            plan.push.pieces.remainder(item)};
  }

  static __device__ __forceinline__ Chosen load_received(const MoeArgs& args, int item) {
    const MoeOp& op = args.op;
    const HandleLayout& layout = args.plan.handle;
    const ItemAt at = item_at(args.plan, item);
    if (lane() >= op.top_k || at.token >= op.max_tokens) return {.row = -1};
    const unsigned index = (at.source * op.max_tokens + at.token) * op.top_k + lane();
    const std::int32_t* handle = op.as<std::int32_t>(MoeOp::kOldHandle);
    return {.row = __ldcg(handle + (layout.choice_rows + index)),
            .weight_bits = __ldcg(handle + (layout.choice_weights + index))};
  }

  static __device__ __forceinline__ Chosen load_own(const MoeArgs& args, int token) {
    const MoeOp& op = args.op;
    const HandleLayout& layout = args.plan.handle;
    if (lane() >= op.top_k) return {.expert = ExpertIds::kNone};
    const unsigned index = token * op.top_k + lane();
    const std::int32_t* handle = op.as<std::int32_t>(MoeOp::kOldHandle);
    return {__ldcg(handle + (layout.own_ids + index)), __ldcg(handle + (layout.own_rows + index)),
            __ldcg(handle + (layout.own_weights + index))};
  }

  __device__ void refuse(int peer) const {
    notices_.collective().refuse(FaultKind::kStaleHandle, only(op_.rank) | only(peer));
  }

  /// The rank of an expert from the handle, or -1.
  [[nodiscard]] __device__ int owner_of(int expert) const {
    const int owner = plan_.owner_of(expert);
    return static_cast<unsigned>(expert) < op_.experts && notices_.has(owner) ? owner : -1;
  }

  /// For a warp. The weight that `source` has given for the lane's choice of a token.
  [[nodiscard]] __device__ __forceinline__ std::int32_t await_weight(int source, int token) const {
    return static_cast<std::int32_t>(
        notices_.await(notices_.choice(source, token * op_.top_k + lane()), lane() < op_.top_k));
  }

  __device__ __forceinline__ void send_part(const ItemAt& at, Chosen chosen) const {
    const unsigned place = inbox_.place(op_.rank, at.token, at.piece);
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
    const int first = last_of(here & -here);
    Parcel parcel{load(first)};
    if (op_.weighting != Weighting::kNone ||
        __ballot_sync(kAllLanes, chosen.row == row && row >= 0) != only(first)) {
      if (op_.weighting == Weighting::kGiven)
        chosen.weight_bits = await_weight(at.source, at.token);
      // A part that was made without its weights must not pass for the real one.
      if (__any_sync(kAllLanes, DataWarps::is_stopped())) return;
      const WeightedRow share = weigh_row(op_.weighting, chosen.row, chosen.weight_bits);
      const unsigned counted = __ballot_sync(kAllLanes, share.row >= 0);
      PartSum<Format> part(counted != 0);
#pragma unroll 1
      for (unsigned rest = counted; rest != 0; rest &= rest - 1) {
        const int k = last_of(rest & -rest);
        if (k != first) parcel.piece = load(k);
        part.add(parcel.piece, __shfl_sync(kAllLanes, share.weight, k));
      }
      parcel.piece = part.rounded();
    }
    inbox_.send(only(at.source), place, parcel, {plan_.input_bytes - start, false});
  }

  /// For a warp. A part that is sent but not taken would pass for one of a later call, so a
  /// handle whose tables were overwritten must fail this one.
  __device__ void compare_parts() const {
    const std::uint64_t operation = MoeCollective::operation();
#pragma unroll 1
    for (int token = plan_.blocks.value - 1 - block(); token < op_.tokens;
         token += plan_.blocks.value) {
      const int expert = load_own(args_, token).expert;
      const int peer = notices_.own_peer();
      const std::uint64_t& word = notices_.own_slot().has_part[inbox_.place(peer, token, 0)];
      std::uint64_t seen = 0;
      DataWarps::wait([&] { return PushSlot::is_outcome_of(seen = load_sys(word), operation); });
      const int owner = owner_of(expert);
      const RankSet owners = __reduce_or_sync(kAllLanes, owner < 0 ? 0 : only(owner));
      if (seen == PushSlot::outcome(operation, !includes(owners, peer))) refuse(peer);
    }
  }

  /// For a warp. A token's terms are the parts in the inbox, or else the experts' rows.
  template <Transport kTransport>
  [[nodiscard]] __device__ __forceinline__ Order order_terms(int token) const {
    Chosen chosen = load_own(args_, token);
    const int owner = owner_of(chosen.expert);
    if (kTransport == Transport::kInbox) {
      const RankSet owners = __reduce_or_sync(kAllLanes, owner < 0 ? 0 : only(owner));
      return {__popc(owners), true, false, includes(owners, lane()) ? place_among(owners) : -1,
              lane()};
    }
    const bool is_weighted = op_.weighting != Weighting::kNone;
    bool counts = owner >= 0;
    if (op_.weighting == Weighting::kGiven) {
      chosen.weight_bits = await_weight(op_.rank, token);
      counts &= chosen.weight_bits != kLeftOut;
    }
    if (!is_weighted) counts &= is_first_with(chosen.row << 5 | (owner & 31));

    // Terms are in the order of their ranks, and then of their choices.
    const unsigned counted = __ballot_sync(kAllLanes, counts);
    unsigned same_rank = counted;
    unsigned lower_rank = 0;
#pragma unroll
    for (int bit = kMaxRanks / 2; bit > 0; bit /= 2) {
      const unsigned ones = __ballot_sync(kAllLanes, (owner & bit) != 0);
      if ((owner & bit) != 0) lower_rank |= same_rank & ~ones;
      same_rank &= (owner & bit) != 0 ? ones : ~ones;
    }
    const bool ends_part = same_rank >> lane() == 1;
    return {__popc(counted),
            !is_weighted && __all_sync(kAllLanes, !counts || ends_part) != 0,
            __any_sync(kAllLanes, owner >= 0 && same_rank == 0) != 0,
            counts ? __popc(lower_rank) + place_among(same_rank) : -1,
            owner,
            chosen.row,
            is_weighted ? float_of(chosen.weight_bits) : 1,
            ends_part};
  }

  /// For a warp. Fills in terms(). False if the handle names a row that is not there.
  template <Transport kTransport>
  [[nodiscard]] __device__ __forceinline__ bool list_terms(int token) const {
    const Order& order = order_;
    __syncwarp();
    bool is_sound = true;
    if (order.place >= 0 && kTransport == Transport::kInbox) {
      terms()[order.place].row = notices_.own_slot().inbox[inbox_.place(order.owner, token, 0)];
    } else if (order.place >= 0) {
      is_sound = static_cast<unsigned>(order.row) < Notices::of(order.owner).row_layout().rows;
      terms()[order.place] = {
          in_row(notices_.in_arena(order.owner, 0), order.row, plan_.input_bytes), order.weight,
          order.ends_part};
    }
    __syncwarp();
    if (__all_sync(kAllLanes, is_sound) != 0) return true;
    refuse(is_sound ? op_.rank : order.owner);
    return false;
  }

  /// For a warp that has sweeps, once it has ordered the terms of the first.
  template <Transport kTransport>
  __device__ __forceinline__ void sum_sweeps() {
    const Divisor sweeps = plan_.push.sweeps;
    int item = first_sweep(plan_);
    const int end = min(item + plan_.push.warp_sweeps, plan_.push.items);
#pragma unroll 1
    for (int token = sweeps.quotient(item); list_terms<kTransport>(token);) {
      const int first = token * sweeps.value;
#pragma unroll 1
      do {
        sum<kTransport>(token, (item - first) * kSweepBytes + lane() * kPacketBytes);
      } while (++item < min(end, first + sweeps.value));
      if (item == end) return;
      ++token;
      order_ = order_terms<kTransport>(token);
    }
  }

  /// Whether the next look at the first `count` of `batch` will find them, however they look.
  static __device__ __noinline__ bool are_settled(const PushSlot& slot, const Term* batch,
                                                  int count, unsigned at) {
    bool all = true;
#pragma unroll 1
    for (int i = 0; i < min(count, kBatch); ++i) {
      const std::byte* address = batch[i].row + at;
      all &= has_arrived(peek(reinterpret_cast<const Packet*>(address))) ||
             Inbox::is_released(slot, address);
    }
    return all;
  }

  /// For a warp. Gets the packets `at` bytes into the rows of the first `count` of `batch`.
  template <Transport kTransport>
  __device__ __forceinline__ void fetch(Packet (&packets)[kBatch], const Term* batch, int count,
                                        unsigned at) const {
    if (kTransport == Transport::kInbox) at += at / kPieceBytes * (kInboxPieceBytes - kPieceBytes);
    const auto look = [&] {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const std::byte* address = batch[i].row + at;
        packets[i] = i >= count ? Packet{}
                     : kTransport == Transport::kDirect
                         ? load_staged(address)
                         : peek(reinterpret_cast<const Packet*>(address));
      }
      return greatest_word(packets);
    };
    if (kTransport == Transport::kDirect) return void(look());
    Inbox::await(look, [&] { return are_settled(notices_.own_slot(), batch, count, at); });
#pragma unroll 1
    for (int i = 0; i < min(count, kBatch); ++i)
      erase(reinterpret_cast<Packet*>(batch[i].row + at));
  }

  /// For a warp. This lane sums the packet `at` bytes into a token's row.
  template <Transport kTransport>
  __device__ __forceinline__ void sum(int token, int at) const {
    constexpr int kUnrolled = 4;
    const int left = plan_.input_bytes - at;
    const std::int64_t offset = std::int64_t{token} * plan_.input_bytes + at;
    Values<Format> total = begin_total<Format, Rows>(op_, offset, left, order_.count > 0);
    if (kTransport == Transport::kDirect && order_.has_zero_part) total.add(Packet{});
    Values<Format> part = begin_sum<Format>(true);
#pragma unroll 1
    for (int first = 0; first < order_.count; first += kBatch) {
      Packet packets[kBatch];
      const int count = min(order_.count - first, kBatch);
      fetch<kTransport>(packets, terms() + first, left > 0 ? count : 0, at);
#pragma unroll 1
      for (int done = 0; done < count; done += kUnrolled) {
        const Term* batch = terms() + first + done;
        if (kTransport == Transport::kInbox || order_.are_parts) {
#pragma unroll
          for (int i = 0; i < kUnrolled && done + i < count; ++i) total.add(packets[i]);
        } else {
#pragma unroll
          for (int i = 0; i < kUnrolled && done + i < count; ++i) {
            part.add(packets[i], batch[i].weight);
            if (batch[i].ends_part == 0) continue;
            total.add(part.rounded());
            part = begin_sum<Format>(true);
          }
        }
#pragma unroll
        for (int i = 0; i < kUnrolled; ++i) packets[i] = packets[i + kUnrolled];
      }
    }
    Rows::store(op_.at[MoeOp::kOutput] + offset, left, total.rounded());
  }

  const MoeArgs& args_;
  const MoeOp& op_;
  const MoePlan& plan_;
  const Notices& notices_;
  Inbox inbox_;
  Preloaded& first_;
  Order order_{};
};

}  // namespace commd::gpu
