#pragma once

#include "kernels/moe/push/routing_bitmap.cuh"
#include "kernels/moe/push/token_piece.cuh"
#include "kernels/moe/received.cuh"

namespace commd::gpu {

/// A block's part of a dispatch that is pushed. Every rank gets every rank's choices. Rows then go
/// straight to their places in the receivers' outputs, or to their inboxes.
template <class Wire>
class PushDispatch {
 public:
  /// What a thread starts to load while the gate answers.
  struct Preloaded {
    Piece piece;            ///< The warp's first.
    std::int64_t token_id;  ///< The lane's choice of that token.
    std::int64_t id;        ///< The thread's first of the choices that are sent.
    float weight;
  };

  static __device__ __forceinline__ Preloaded prepare(const MoeArgs& args) {
    const MoeOp& op = args.op;
    const MoePlan& plan = args.plan;
    Preloaded first{};
    if (plan.push.ways(op.tokens) == 0) return first;
    if (const int index = static_cast<int>(threadIdx.x); index < op.tokens * op.top_k) {
      first.id = plan.ids.load(index);
      first.weight = weight_of(op, index);
    }
    if (const int item = first_item(plan); item < op.tokens * plan.push.pieces.value)
    {
      first.token_id = load_id(args, item);
      first.piece = load_item(args, item);
    }
    RoutingBitmap::clear(state().bitmap);
    if (threadIdx.x == 0) state().largest = 0;
    return first;
  }

  static __device__ unsigned ways(const MoeArgs& args) {
    return args.plan.push.ways(args.op.tokens);
  }
  static __device__ int choices(const MoeOp& op) { return op.tokens * op.top_k; }
  static __device__ bool needs_choices_to_send(const MoeOp& /*op*/) { return false; }

  __device__ PushDispatch(const MoeArgs& args, const Notices& notices, const Preloaded& first)
      : args_(args),
        op_(args.op),
        plan_(args.plan),
        notices_(notices),
        inbox_(args, notices),
        first_(first) {}

  __device__ __forceinline__ void send_choices() const {
    notices_.send_choices(choices(op_), [&](int index, std::uint64_t& payload) {
      const bool is_first = index < kMoeThreads;
      const std::int64_t id = is_first ? first_.id : plan_.ids.load(index);
      const int expert = plan_.ids.place(id);
      if (expert == ExpertIds::kBad) {
        notices_.collective().refuse(FaultKind::kBadExpert, only(op_.rank), index / op_.top_k, id);
        return false;
      }
      payload = static_cast<std::uint64_t>(expert + 1) << 32 |
                bits_of(is_first ? first_.weight : weight_of(op_, index));
      return true;
    });
  }

  /// Beside Notices::hear(). Ranks often have as many tokens as each other, so it polls for that
  /// many choices too, and saves a trip to memory.
  __device__ __forceinline__ void hear_meanwhile() {
    const ChoiceAt at = choice_at(own_choice());
    if (at.token >= op_.tokens || !notices_.collective().has(at.source)) return;
    const std::uint64_t& call = notices_.own_slot().notices[at.source].words[Notice::kCall];
    const std::uint64_t& word = choice_word(at);
    notices_.collective().wait([&] {
      const std::uint64_t seen = load_sys(call);
      first_choice_ = load_sys(word);
      return together(PushSlot::has_come(seen, MoeCollective::operation()));
    });
  }

  /// For the whole block, once it is known that the call is pushed. False if it has failed.
  __device__ __forceinline__ bool place_rows() {
    MoeCollective& collective = notices_.collective();
    most_tokens_ = most_of(op_.world_size, [](int peer) { return Notices::of(peer).tokens(); });
    add_choices();
    if (!collective.sync()) return false;
    const bool is_grouped =
        lane() < op_.world_size && Notices::of(lane()).row_layout().layout == Layout::kGrouped;
    const unsigned grouped = __ballot_sync(kAllLanes, is_grouped);
    if (grouped == 0) return true;
    if (includes(grouped, warp())) {
      const int first = plan_.ranges.first(warp());
      const int experts = plan_.ranges.count(warp());
      for_each_run(
          Notices::of(warp()).row_layout(), op_.world_size, experts,
          [&](int local) { return bitmap().expert_rows(first + local); },
          [&](int local, int /*rows*/, int /*padded*/, int offset) {
            if (local < experts) bitmap().start(first + local) = offset;
          });
    }
    return collective.sync();
  }

  /// `kAtOnce` if no wait has come since prepare(). Registers are too few to hold a piece over one.
  template <bool kAtOnce>
  __device__ __forceinline__ void send_to_inboxes() const {
    for_each_own_piece<kAtOnce>([&](int token, const TokenPiece<Wire>& at, auto piece, int expert) {
      const RankSet owners =
          __reduce_or_sync(kAllLanes, expert < 0 ? 0 : only(plan_.owner_of(expert)));
      inbox_.send(owners, inbox_.place(op_.rank, token, at.number()), piece(), at.used());
    });
  }

  __device__ void retract() const {
#pragma unroll 1
    for (int item = first_item(plan_); item < op_.tokens * plan_.push.pieces.value;
         item += item_step(plan_))
      inbox_.retract(inbox_.place(op_.rank, 0, item));
  }

  __device__ __forceinline__ void send_directly() const {
    for_each_own_piece<false>([&](int token, const TokenPiece<Wire>& at, auto piece, int expert) {
      const int owner = expert < 0 ? op_.rank : plan_.owner_of(expert);
      const RowLayout layout = Notices::of(owner).row_layout();
      const int column = layout.is_expanded() ? op_.world_size + expert : owner;
      const bool leads = is_first_with(expert < 0 ? -1 : column) && expert >= 0;
      const int row = leads ? bitmap().row_of(layout, owner, expert, op_.rank, token) : -1;
      const Target target = at.target(layout, max(row, 0), max(expert, 0),
                                      [&](int plane) { return notices_.in_arena(owner, plane); });
      at.store(piece(), target, __ballot_sync(kAllLanes, row >= 0));
    });
    if (!notices_.collective().sync() || warp() != kEnvoy) return;
    fence_release();
    notices_.finish();
  }

  __device__ __forceinline__ void receive(Transport transport) const {
    if (transport == Transport::kInbox) copy_from_inbox();
    // These warps are the last to be given pieces.
    constexpr int kHelpers = 4;
    if (warp() < kHelpers) {
      describe_rows(args_, notices_.collective(), *this, warp(), kHelpers);
    } else if (warp() < 2 * kHelpers) {
      record_own_choices(((warp() - kHelpers) * plan_.blocks.value + block()) * kWarpSize + lane(),
                         kHelpers * plan_.blocks.value * kWarpSize);
    } else if (warp() < kEnvoy) {
      record_tokens((warp() - 2 * kHelpers) * plan_.blocks.value + block(),
                    (kEnvoy - 2 * kHelpers) * plan_.blocks.value);
    }
  }

  // For describe_rows().
  [[nodiscard]] __device__ int rank_rows(int peer) const {
    return bitmap().rank_rows(op_.rank, peer);
  }
  [[nodiscard]] __device__ int expert_rows(int local) const {
    return bitmap().expert_rows(plan_.first_expert + local);
  }
  static __device__ int rank_tokens(int peer) { return Notices::of(peer).tokens(); }
  static __device__ std::uint32_t stamp() { return Notices::new_stamp() | HandleHead::kHasOwnRows; }

 private:
  struct State {
    std::uint32_t bitmap[kBitmapWords];
    TokenPiece<Wire>::Scales scales[kMoeWarps];
    std::uint32_t largest;
  };

  struct ChoiceAt {
    int source;
    int token;
    int k;
  };

  static __device__ State& state() { return scratch<State>(); }
  [[nodiscard]] __device__ RoutingBitmap bitmap() const {
    return {args_, state().bitmap, most_tokens_};
  }

  // This rank's pieces are numbered by token.

  /// The lane's choice of the piece's token.
  static __device__ __forceinline__ std::int64_t load_id(const MoeArgs& args, int item) {
    const int index = args.plan.push.pieces.quotient(item) * args.op.top_k + lane();
    return lane() < args.op.top_k ? args.plan.ids.load(index) : ExpertIds::kNone;
  }
  static __device__ __forceinline__ Piece load_item(const MoeArgs& args, int item) {
    const Divisor pieces = args.plan.push.pieces;
    return TokenPiece<Wire>(args, pieces.remainder(item)).load(pieces.quotient(item));
  }

  /// `expert`, or kNone if it is none of a member's.
  [[nodiscard]] __device__ int if_member(int expert) const {
    const bool exists = expert >= 0 && expert < op_.experts;
    return exists && notices_.collective().has(plan_.owner_of(expert)) ? expert : ExpertIds::kNone;
  }

  /// Calls `visit(token, at, piece, expert)` in a warp for each piece of this rank's tokens. A lane
  /// has one of the token's choices, or kNone. `piece()` gives what is to be sent.
  template <bool kIsPreloaded, class Visit>
  __device__ __forceinline__ void for_each_own_piece(Visit visit) const {
    if (needs_largest<Wire>(op_)) {
      raise_largest(op_, plan_, 0, op_.tokens, state().largest);
      notices_.collective().sync();
    }
    const Divisor pieces = plan_.push.pieces;
    const int items = op_.tokens * pieces.value;
    int item = first_item(plan_);
    if (item >= items) return;
    std::int64_t id = first_.token_id;
    Piece loaded = kIsPreloaded ? first_.piece : load_item(args_, item);
#pragma unroll 1
    while (true) {
      const int token = pieces.quotient(item);
      const TokenPiece<Wire> at(args_, pieces.remainder(item));
      const int expert = if_member(plan_.ids.place(id));
      item += item_step(plan_);
      if (item < items) id = load_id(args_, item);
      const auto piece = [&] {
        return at.to_wire(loaded, token, state().largest, state().scales[warp()]);
      };
      visit(token, at, piece, expert);
      if (item >= items) return;
      loaded = load_item(args_, item);
    }
  }

  /// All ranks' choices are numbered by token, then by source.
  [[nodiscard]] __device__ ChoiceAt choice_at(int number) const {
    const int entry = plan_.top_k.quotient(number);
    return {plan_.ranks.remainder(entry), plan_.ranks.quotient(entry), number - entry * op_.top_k};
  }
  /// The number of this thread's first. The lowest go to those that can hear_meanwhile().
  static __device__ int own_choice() {
    const int number = static_cast<int>(threadIdx.x) - Notices::kFirstFreeWarp * kWarpSize;
    return number < 0 ? number + kMoeThreads : number;
  }
  static __device__ bool exists(const ChoiceAt& at) {
    return at.token < Notices::of(at.source).tokens();
  }
  [[nodiscard]] __device__ const std::uint64_t& choice_word(const ChoiceAt& at) const {
    return notices_.own_slot().choices[at.source][at.token * op_.top_k + at.k];
  }
  static __device__ Choice choice_in(std::uint64_t word) {
    return {static_cast<int>(Tagged::payload(word) >> 32) - 1,
            float_of(static_cast<std::uint32_t>(word))};
  }

  __device__ __forceinline__ void add_choices() const {
    constexpr int kBatch = 4;
    const auto add = [&](const ChoiceAt& at, std::uint64_t seen) {
      const int expert = if_member(choice_in(notices_.await(choice_word(at), seen)).expert);
      if (expert >= 0) bitmap().add(at.source, at.token, expert);
    };
    if (const ChoiceAt at = choice_at(own_choice()); exists(at)) add(at, first_choice_);
    const int count = most_tokens_ * op_.world_size * op_.top_k;
#pragma unroll 1
    for (int first = own_choice() + kMoeThreads; first < count; first += kBatch * kMoeThreads) {
      std::uint64_t seen[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (const ChoiceAt at = choice_at(first + i * kMoeThreads); exists(at))
          seen[i] = load_sys(choice_word(at));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (const ChoiceAt at = choice_at(first + i * kMoeThreads); exists(at)) add(at, seen[i]);
      }
    }
  }

  /// This rank's row for `expert`, or -1.
  [[nodiscard]] __device__ int own_row(int expert, const ChoiceAt& at) const {
    return bitmap().row_of(op_.row_layout(), op_.rank, expert, at.source, at.token);
  }

  __device__ __forceinline__ void copy_from_inbox() const {
    const Divisor pieces = plan_.push.pieces;
#pragma unroll 1
    for (int item = first_item(plan_); item < most_tokens_ * op_.world_size * pieces.value;
         item += item_step(plan_)) {
      const int entry = pieces.quotient(item);
      const ChoiceAt choice{plan_.ranks.remainder(entry), plan_.ranks.quotient(entry), lane()};
      if (!bitmap().goes_to(op_.rank, choice.source, choice.token)) continue;
      const bool chooses = op_.is_expanded() && lane() < op_.top_k;
      const std::uint64_t word = chooses ? load_sys(choice_word(choice)) : 0;

      const TokenPiece<Wire> at(args_, pieces.remainder(item));
      const int start = inbox_.place(choice.source, choice.token, pieces.remainder(item)) * kPieceBytes +
                        lane() * kPacketBytes;
      Piece piece{};
      inbox_.take(piece.packets, at.used(), [&](int i) { return start + i * kSweepBytes; });
      if (__any_sync(kAllLanes, !notices_.collective().ok())) return;

      // An expert that is chosen twice gets the same bytes twice.
      const int expert = choice_in(word).expert;
      const bool has_row = op_.is_expanded() ? plan_.local_of(expert) >= 0 : lane() == 0;
      const int row = has_row ? own_row(expert, choice) : -1;
      const Target target = at.target(op_.row_layout(), max(row, 0), has_row ? max(expert, 0) : 0,
                                      [&](int plane) { return op_.at[MoeOp::kOutput + plane]; });
      at.store(piece, target, __ballot_sync(kAllLanes, row >= 0));
    }
  }

  /// For `warps` warps together, of which this is number `first`.
  __device__ __forceinline__ void record_tokens(int first, int warps) const {
    const int warp_choices = plan_.top_k.quotient(kWarpSize) * op_.top_k;
#pragma unroll 1
    for (int number = first * warp_choices; number < most_tokens_ * op_.world_size * op_.top_k;
         number += warps * warp_choices) {
      const ChoiceAt at = choice_at(number + lane());
      const bool has_choice = lane() < warp_choices && exists(at);
      Choice choice = choice_in(has_choice ? load_sys(choice_word(at)) : 0);
      choice.expert = if_member(choice.expert);
      const ReceivedChoice got(op_, plan_, has_choice, choice);
      const int row = got.local < 0 ? -1 : own_row(choice.expert, at);
      // describe_rows() says that the outputs are too small.
      if (__any_sync(kAllLanes, got.local >= 0 && row < 0)) return;
      got.record(at.source * op_.max_tokens + at.token, row);
    }
  }

  /// For `threads` threads together, of which this is number `first`.
  __device__ __forceinline__ void record_own_choices(int first, int threads) const {
    auto* handle = op_.as<std::int32_t>(MoeOp::kHandle);
#pragma unroll 1
    for (int index = first; index < choices(op_); index += threads) {
      const Choice choice = choice_in(load_sys(notices_.own_slot().choices[op_.rank][index]));
      const int expert = if_member(choice.expert);
      if (expert != choice.expert) note_dropped_choice(op_, plan_, args_.collective.group);
      handle[plan_.handle.own_ids + index] = expert;
      handle[plan_.handle.own_weights + index] = __float_as_int(choice.weight);
      const int owner = plan_.owner_of(max(expert, 0));
      handle[plan_.handle.own_rows + index] =
          expert < 0 ? -1
                     : bitmap().row_of(Notices::of(owner).row_layout(), owner, expert, op_.rank,
                                       plan_.top_k.quotient(index));
    }
  }

  const MoeArgs& args_;
  const MoeOp& op_;
  const MoePlan& plan_;
  const Notices& notices_;
  Inbox inbox_;
  const Preloaded& first_;
  std::uint64_t first_choice_ = PushSlot::kNothing;
  int most_tokens_ = 0;
};

}  // namespace commd::gpu
