#pragma once

#include "kernels/moe/push/token_piece.cuh"
#include "kernels/moe/received.cuh"

namespace commd::gpu {

/// A block's part of a dispatch that is pushed. Every rank gets every rank's choices. Rows then go
/// straight to their places in the receivers' outputs, or to their inboxes.
template <class Rows, class Wire>
class PushDispatch {
 public:
  static constexpr bool kCombines = false;

  /// A piece of one of this rank's tokens. They are numbered by token.
  struct Item {
    int number;
    std::int64_t id;  ///< The lane's choice of the token.
    Parcel parcel;
  };

  /// What a thread starts to load while the gate answers.
  struct Preloaded {
    Item item;        ///< The warp's first.
    std::int64_t id;  ///< The thread's choice in the rank's message.
    float weight;
  };

  static __device__ __forceinline__ void prepare(const MoeArgs& args, Preloaded& first) {
    const MoeOp& op = args.op;
    const MoePlan& plan = args.plan;
    if (const unsigned index = Notices::own_choice(plan); index < plan.push.choices) {
      first.id = plan.ids.load(static_cast<int>(index));
      first.weight = weight_of(op, static_cast<int>(index));
    }
    first.item.number = first_to_send(args);
    if (first.item.number < items(args)) load(args, first.item);
    RoutingBitmap::clear(state().bitmap, plan.push.bitmap_words);
    if (needs_largest<Wire>(op) && threadIdx.x == 0) state().largest = 0;
  }

  static __device__ unsigned ways(const MoeArgs& args) { return args.plan.push.own_ways; }
  static __device__ bool waits_to_send(const MoeOp& /*op*/) { return false; }

  __device__ PushDispatch(const MoeArgs& args, const Notices& notices, Preloaded& first)
      : args_(args),
        op_(args.op),
        plan_(args.plan),
        notices_(notices),
        inbox_(args, notices),
        first_(first) {}

  __device__ __forceinline__ bool make_choice(int index, std::uint64_t& payload) const {
    const SentChoice choice = route(first_.id, first_.weight);
    payload = choice.payload();
    if (choice.owner >= 0) return true;
    notices_.collective().refuse(FaultKind::kBadExpert, only(op_.rank), plan_.top_k.quotient(index),
                                 first_.id);
    return false;
  }

  // The rest are for all data warps.

  /// Before they send anything.
  __device__ __forceinline__ void encode() const {
    if (needs_largest<Wire>(op_)) {
      raise_largest(op_, plan_, 0, op_.tokens, state().largest, warp() - 1, kDataWarps);
      DataWarps::sync();
    }
    if (first_.item.number < items(args_)) encode(first_.item);
  }

  __device__ __forceinline__ void send_to_inboxes() const {
    for_each_own_piece([&](const Item& item, const Part& part, const SentChoice& choice) {
      const RankSet owners =
          __reduce_or_sync(kAllLanes, choice.expert < 0 ? 0 : only(choice.owner));
      inbox_.send(owners, inbox_.place(op_.rank, 0, item.number), item.parcel, part.filling());
    });
  }

  /// A later combine polls those places before it has heard from this rank. But either of the other
  /// transports ends only after a release from every block of every rank, which covers these
  /// stores.
  __device__ void retract() const {
#pragma unroll 1
    for (int item = first_item(plan_); item < items(args_); item += item_step(plan_))
      inbox_.retract(inbox_.place(op_.rank, 0, item));
  }

  /// Before an attempt other than the first.
  __device__ __forceinline__ void rewind() const { advance(first_.item, first_to_send(args_)); }

  /// While the control warp hears the peers.
  template <Transport kTransport>
  __device__ __forceinline__ void begin() const {
    add_choices();
  }

  /// Once it is known that the ranks have chosen `kTransport`.
  template <Transport kTransport>
  __device__ __forceinline__ void finish() const {
    if (Notices::is_any_grouped()) place_groups(args_);
    if (kTransport == Transport::kDirect) send_directly();
    if (warp() <= kTaskWarps) keep_books(warp() - 1);
    if (kTransport == Transport::kInbox) copy_from_inbox();
  }

  // For those of received.cuh.
  [[nodiscard]] __device__ int rank_rows(int peer) const {
    return bitmap().rank_rows(op_.rank, peer);
  }
  [[nodiscard]] __device__ int expert_rows(int local) const {
    return bitmap().expert_rows(plan_.first_expert + local);
  }
  static __device__ int rank_tokens(int peer) { return Notices::of(peer).tokens(); }
  static __device__ std::uint32_t stamp() { return Notices::new_stamp() | HandleHead::kHasOwnRows; }

 private:
  using Part = TokenPiece<Rows, Wire>;

  struct State {
    std::uint32_t bitmap[kBitmapWords];
    Part::Scales scales[kMoeWarps];
    std::uint32_t largest;
  };

  static __device__ State& state() { return scratch<State>(); }
  [[nodiscard]] __device__ RoutingBitmap bitmap() const {
    return {args_, state().bitmap, Notices::most_tokens()};
  }

  /// A receive half finds its pieces sent, or else pulls.
  static __device__ int first_to_send(const MoeArgs& args) {
    return args.half == Half::kReceive ? kNoItem : first_item(args.plan);
  }
  static __device__ int items(const MoeArgs& args) { return args.plan.push.items; }

  static __device__ __forceinline__ void load(const MoeArgs& args, Item& item) {
    const Divisor pieces = args.plan.push.pieces;
    const int token = pieces.quotient(item.number);
    item.id = lane() < args.op.top_k ? args.plan.ids.load(token * args.op.top_k + lane())
                                     : ExpertIds::kNone;
    item.parcel = Part(args, pieces.remainder(item.number)).load(token);
  }

  __device__ __forceinline__ void encode(Item& item) const {
    const Divisor pieces = plan_.push.pieces;
    item.parcel = Part(args_, pieces.remainder(item.number))
                      .to_wire(item.parcel, pieces.quotient(item.number), state().largest,
                               state().scales[warp()]);
  }

  /// Its owner is negative if `id` is no expert's.
  [[nodiscard]] __device__ __forceinline__ SentChoice route(std::int64_t id, float weight) const {
    const int expert = plan_.ids.place(id);
    const int owner = plan_.owner_of(max(expert, 0));
    const int present = notices_.has(owner) ? expert : SentChoice::kDropped;
    return {expert < 0 ? ExpertIds::kNone : present, expert == ExpertIds::kBad ? -1 : owner,
            weight};
  }

  /// Calls `visit(item, part, choice)` in a warp for each of its pieces of this rank's tokens. A
  /// lane has one of the token's choices, or none.
  template <class Visit>
  __device__ __forceinline__ void for_each_own_piece(Visit visit) const {
    Item& item = first_.item;
#pragma unroll 1
    while (item.number < items(args_)) {
      visit(item, Part(args_, plan_.push.pieces.remainder(item.number)), route(item.id, 0));
      advance(item, item.number + item_step(plan_));
    }
  }

  __device__ __forceinline__ void advance(Item& item, int number) const {
    item.number = number;
    if (number >= items(args_)) return;
    load(args_, item);
    encode(item);
  }

  /// For a warp. Calls `visit(lane, its place)` for each lane that `has_row`.
  template <class Visit>
  static __device__ __forceinline__ void for_each_row(bool has_row, RowPlace place, Visit visit) {
#pragma unroll 1
    for (unsigned rest = __ballot_sync(kAllLanes, has_row); rest != 0;
         rest ^= only(last_of(rest))) {
      const int from = last_of(rest);
      visit(from, RowPlace{__shfl_sync(kAllLanes, place.row, from),
                           __shfl_sync(kAllLanes, place.in_run, from)});
    }
  }

  /// Whether a choice that a peer has sent has an expert.
  [[nodiscard]] __device__ bool is_routed(const SentChoice& choice) const {
    return static_cast<unsigned>(choice.expert) < op_.experts;
  }

  /// A thread takes two choices at a time, and a warp's are of one
  /// source. It reads the counts itself, so that it need not wait for Notices::hear().
  __device__ __forceinline__ void add_choices() const {
    int turn = warp() - 1;
    int most_tokens = 0;
#pragma unroll 1
    do {
      const int source = plan_.ranks.remainder(turn);
      const int first = (plan_.ranks.quotient(turn) * kWarpSize + lane()) * 2;
      std::uint64_t seen[2];
      int tokens = 0;
      int left = 0;
      DataWarps::wait([&] {
        const std::uint64_t word = load_sys(notices_.heard_word(Notice::kTokens));
        peek_pair(&notices_.choice(source, first), seen);
        tokens = notices_.has(lane()) ? min(fields_of(word).high + 0, plan_.push.most_tokens) : 0;
        left = __shfl_sync(kAllLanes, tokens, source) * op_.top_k - first;
        const std::uint32_t first_age = left > 0 ? notices_.age(seen[0]) : 0;
        const std::uint32_t second_age = left > 1 ? notices_.age(seen[1]) : 0;
        return max(notices_.age(word), max(first_age, second_age)) < Notices::kStale;
      });
      most_tokens = __reduce_max_sync(kAllLanes, tokens);
      const RoutingBitmap bitmap(args_, state().bitmap, most_tokens);
#pragma unroll 1
      for (int i = 0; i < min(left, 2); ++i) {
        if (const SentChoice choice = SentChoice::of(i == 0 ? seen[0] : seen[1]); is_routed(choice))
          bitmap.add(source, plan_.top_k.quotient(first + i), choice);
      }
      turn += kDataWarps;
    } while (plan_.ranks.quotient(turn) * 2 * kWarpSize < most_tokens * op_.top_k);
  }

  /// Finds where each expert's rows start, on the ranks that group them.
  static __device__ __noinline__ void place_groups(const MoeArgs& args) {
    const RoutingBitmap bitmap(args, state().bitmap, Notices::most_tokens());
    const int peer = warp() - 1;
    const RowLayout layout = Notices::of(peer % kMaxRanks).row_layout();
    if (peer < args.op.world_size && layout.layout == Layout::kGrouped) {
      const int first = args.plan.ranges.first(peer);
      const int experts = args.plan.ranges.count(peer);
      for_each_run(
          layout, experts, [&](int local) { return bitmap.expert_rows(first + local); },
          [&](int local, int /*rows*/, int /*padded*/, int offset) {
            if (local < experts) bitmap.start(first + local) = offset;
          });
    }
    DataWarps::sync();
  }

  __device__ __forceinline__ void send_directly() const {
    for_each_own_piece([&](const Item& item, const Part& part, const SentChoice& choice) {
      RowPlace place{-1, 0};
      if (choice.expert >= 0)
        place = bitmap().place(Notices::of(choice.owner).row_layout(), choice.owner, choice.expert,
                               op_.rank, plan_.push.pieces.quotient(item.number));
      const bool leads = is_first_with(place.row << 4 | choice.owner);
      for_each_row(leads && place.row >= 0, place, [&](int from, RowPlace row) {
        const int owner = __shfl_sync(kAllLanes, choice.owner, from);
        part.store(item.parcel, Notices::of(owner).row_layout(), row, 1,
                   [&](int plane) { return notices_.in_arena(owner, plane); });
      });
    });
    DataWarps::report(DataWarps::kRowsSent);
  }

  __device__ __forceinline__ void copy_from_inbox() const {
    const Divisor pieces = plan_.push.pieces;
#pragma unroll 1
    for (int item = first_item(plan_);
         item < Notices::most_tokens() * op_.world_size * pieces.value; item += item_step(plan_)) {
      const int source = plan_.ranks.remainder(pieces.quotient(item));
      const int token = plan_.ranks.quotient(pieces.quotient(item));
      if (!bitmap().goes_to(op_.rank, source, token)) continue;
      const bool chooses = op_.is_expanded() && lane() < op_.top_k;
      const SentChoice choice = SentChoice::of(
          chooses ? load_sys(notices_.choice(source, token * op_.top_k + lane())) : 0);

      const Part part(args_, pieces.remainder(item));
      const Parcel parcel =
          inbox_.take(inbox_.place(source, token, pieces.remainder(item)), part.filling());

      // An expert that is chosen twice gets the same bytes twice.
      RowPlace place{-1, 0};
      if (op_.is_expanded() ? plan_.local_of(choice.expert) >= 0 : lane() == 0)
        place = bitmap().place(op_.row_layout(), op_.rank, choice.expert, source, token);
      for_each_row(place.row >= 0, place, [&](int from, RowPlace row) {
        const float multiplier =
            quant::is_by_expert(Wire::format(op_))
                ? multiplier_of(op_, __shfl_sync(kAllLanes, choice.expert, from))
                : 1;
        part.store(parcel, op_.row_layout(), row, multiplier,
                   [&](int plane) { return op_.at[MoeOp::kOutput + plane]; });
      });
    }
  }

  /// Each task goes to one block, from the last, so that the others need not fetch its
  /// instructions.
  __device__ __forceinline__ void keep_books(int helper) const {
    const int marking = plan_.push.marking_tasks;
    const int warp_tokens = plan_.top_k.quotient(kWarpSize);
#pragma unroll 1
    for (int task = plan_.blocks.value - 1 - block();; task += plan_.blocks.value) {
      if (task > marking) {
        const int first = ((task - marking - 1) * kTaskWarps + helper) * warp_tokens;
        if (first >= Notices::most_tokens() * op_.world_size) return;
        record_tokens(first, warp_tokens);
      } else if (task > 0) {
        mark_unused_rows(args_, *this, (task - 1) * kTaskWarps + helper, marking * kTaskWarps);
      } else if (helper == 0) {
        report_ranks(args_, notices_.collective(), *this);
      } else if (helper == 1) {
        report_experts(args_, notices_.collective(), *this);
      }
    }
  }

  /// For a warp, which has a lane for each choice. All ranks' tokens are numbered in turn.
  __device__ __forceinline__ void record_tokens(int first, int count) const {
    const int nth = plan_.top_k.quotient(lane());
    const int source = plan_.ranks.remainder(first + nth);
    const int token = plan_.ranks.quotient(first + nth);
    const int index = token * op_.top_k + plan_.top_k.remainder(lane());
    const bool exists = nth < count && token < Notices::of(source).tokens();
    const SentChoice choice = SentChoice::of(exists ? load_sys(notices_.choice(source, index)) : 0);
    const int expert = is_routed(choice) ? choice.expert : ExpertIds::kNone;
    const bool is_own = exists && source == op_.rank;
    int row = -1;
    if (expert >= 0 && (is_own || choice.owner == op_.rank))
      row = bitmap()
                .place(Notices::of(choice.owner).row_layout(), choice.owner, expert, source, token)
                .row;
    if (is_own) {
      auto* handle = op_.as<std::int32_t>(MoeOp::kHandle);
      handle[plan_.handle.own_ids + index] = expert;
      handle[plan_.handle.own_rows + index] = row;
      handle[plan_.handle.own_weights + index] = __float_as_int(choice.weight);
      if (choice.expert == SentChoice::kDropped)
        note_dropped_choice(op_, plan_, args_.collective.group);
    }
    const ReceivedChoice got(op_, plan_, exists, {expert, choice.weight});
    // report_total() says that the outputs are too small.
    if (__any_sync(kAllLanes, got.local >= 0 && row < 0)) return;
    got.record(source * op_.max_tokens + token, got.local < 0 ? -1 : row);
  }

  const MoeArgs& args_;
  const MoeOp& op_;
  const MoePlan& plan_;
  const Notices& notices_;
  Inbox inbox_;
  Preloaded& first_;
};

}  // namespace commd::gpu
