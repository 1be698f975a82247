#pragma once

#include "kernels/moe/placing.cuh"
#include "kernels/moe/records.cuh"

namespace commd::gpu {

/// A block's part of a dispatch that is pulled, or of a count of rows. `kLong` only tunes it for
/// many tokens.
template <class Rows, class Wire, bool kLong = false>
class Dispatch {
 public:
  static __device__ void prepare(const MoeArgs& args) {
    Placing::prepare(args);
    if (threadIdx.x == 0) state().largest = 0;
  }

  __device__ Dispatch(const MoeArgs& args, Link& link)
      : args_(args),
        op_(args.op),
        plan_(args.plan),
        link_(link),
        placing_(args, link),
        own_(op_.tokens, block(), plan_.blocks, plan_.offer.ring_tokens) {}

  __device__ __forceinline__ bool send() {
    MoeCollective& collective = link_.collective();
    placing_.count(own_);
    const bool scans = needs_largest<Wire>(op_);
    if (scans)
      raise_largest(op_, plan_, own_.first, own_.count, state().largest, warp(), kMoeWarps);
    if (!collective.sync()) return false;
    // The counts travel, and the peers plan, while the rows are staged.
    if (Link::is_envoy()) {
      placing_.send_counts();
      link_.announce(own_waves(), state().largest);
    }
    if (scans && !share_largest()) return false;
    const int tokens = min(own_.count, plan_.first_waves * plan_.wave_tokens.value);
    link_.share_pieces(tokens * plan_.stage_pieces.value, [&](int piece) { stage(0, piece); });
    return link_.finish_send(own_waves());
  }

  __device__ __forceinline__ void receive() {
    if (link_.half() == Half::kReceive && needs_largest<Wire>(op_) && !share_largest()) return;
    if (!link_.hear_offers([&] { placing_.gather_counts(); })) return;
    // The first warps plan, one for each rank.
    const int helper = warp() - op_.world_size;
    const int helpers = kEnvoy - 1 - op_.world_size;
    if (helper == helpers && block() == 0) {
      report_ranks(args_, link_.collective(), placing_);
      __syncwarp();
      report_experts(args_, link_.collective(), placing_);
    }
    if (op_.only_counts()) return;
    if (op_.sizing == Sizing::kCounted) placing_.keep_own_ids(own_);
    if (helper >= 0 && helper < helpers)
      mark_unused_rows(args_, placing_, helper * plan_.blocks.value + block(),
                       helpers * plan_.blocks.value);
    most_tokens_ = most_of(op_.world_size, [](int peer) { return Link::source(peer).chunk.count; });
    const bool paced = !plan_.is_short(
        most_of(op_.world_size, [](int peer) { return Link::source(peer).tokens; }));
    link_.stream(*this, plan_.wave_tokens.ceiling(most_tokens_), own_waves(), paced);
  }

  // The steps of Link::stream().

  __device__ void plan_stage(int /*wave*/) {}

  [[nodiscard]] __device__ int stage_pieces(int wave) const {
    return min(own_.count - wave * plan_.wave_tokens.value, plan_.wave_tokens.value) *
           plan_.stage_pieces.value;
  }

  __device__ __forceinline__ void stage(int wave, int piece) const {
    const int index = wave * plan_.wave_tokens.value + plan_.stage_pieces.quotient(piece);
    write_record<Rows, Wire>(op_, plan_, own_.first + index, plan_.stage_pieces.remainder(piece),
                             state().largest,
                             link_.in_slot<std::byte>(op_.rank, plan_.offer.rows_offset) +
                                 own_.place(index) * plan_.record_bytes);
  }

  /// Warp r plans rank r's tokens.
  __device__ __forceinline__ void plan_pull(int wave) {
    const int peer = warp();
    if (peer >= op_.world_size) return;
    const Source& source = Link::source(peer);
    const int first = wave * plan_.wave_tokens.value;
    const int count = min(source.chunk.count - first, plan_.wave_tokens.value);
    Wave& planned = state().waves[wave % 2];
    const int pass_tokens = plan_.top_k.quotient(kWarpSize);
    const int nth = plan_.top_k.quotient(lane());
    const auto load = [&](int token) {
      return nth < pass_tokens && token + nth < source.chunk.count
                 ? source.choice((source.chunk.first + token) * op_.top_k + lane())
                 : Choice{};
    };
    if (wave == 0) {
      next_choice_ = load(0);
      if (!placing_.place_runs(peer)) return;
    }
    // Ranks start on different peers, and a step's pieces go round them.
    const int turn = peer - op_.rank + (peer < op_.rank ? op_.world_size : 0);
#pragma unroll 1
    for (int pass = 0; pass < places_in(wave); pass += pass_tokens) {
      const Choice choice = next_choice_;
      // The next pass's choices cross while this one is placed, and the last wave pulled.
      next_choice_ = load(first + min(pass + pass_tokens, plan_.wave_tokens.value));
      const int i = pass + nth;
      const bool has_place = nth < pass_tokens && i < places_in(wave);
      const int first_target = (peer * plan_.wave_tokens.value + pass) * op_.top_k;
      const int rows =
          placing_.place_tokens(peer, source.chunk.first + first + i, has_place && i < count,
                                choice, planned.targets + first_target);
      if (!has_place || lane() != nth * op_.top_k) continue;
      planned.tokens[i * op_.world_size + turn] = {
          rows == 0
              ? 0
              : static_cast<int>(source.rows - args_.collective.group.slots +
                                 std::int64_t{source.chunk.place(first + i)} * plan_.record_bytes),
          static_cast<std::int16_t>(first_target + lane()), static_cast<std::int16_t>(rows)};
    }
  }

  [[nodiscard]] __device__ int pull_pieces(int wave) const {
    return op_.world_size * places_in(wave) * plan_.pull_pieces.value;
  }

  __device__ __forceinline__ void pull(int wave, int piece) const {
    const Wave& planned = state().waves[wave % 2];
    const Token token = planned.tokens[plan_.pull_pieces.quotient(piece)];
    if (token.rows == 0) return;
    read_record<Rows, Wire, kLong>(op_, plan_, args_.collective.group.slots + token.record,
                                   plan_.pull_pieces.remainder(piece),
                                   planned.targets + token.first_target, token.rows);
  }

 private:
  struct alignas(8) Token {
    int record;  // From Group::slots.
    std::int16_t first_target;
    std::int16_t rows;
  };

  struct Wave {
    Token tokens[kMaxWaveTokens];
    WeightedRow targets[kMaxWaveChoices];
  };

  struct State {
    Placing::State placing;  // First, where Placing looks for it.
    Wave waves[2];
    std::uint32_t largest;
  };

  static __device__ State& state() { return scratch<State>(); }

  [[nodiscard]] __device__ int places_in(int wave) const {
    return min(most_tokens_ - wave * plan_.wave_tokens.value, plan_.wave_tokens.value);
  }
  [[nodiscard]] __device__ int own_waves() const { return plan_.wave_tokens.ceiling(own_.count); }

  /// Gives the block the largest magnitude of all the rank's blocks.
  __device__ bool share_largest() {
    if (Link::is_envoy()) {
      __syncwarp();
      for (int other = lane(); other < plan_.blocks.value; other += kWarpSize) {
        const Signal& signal = link_.from(op_.rank, other);
        link_.await(signal.staged, 0);
        atomicMax(&state().largest, load_sys(signal.offer.largest));
      }
    }
    return link_.collective().sync();
  }

  const MoeArgs& args_;
  const MoeOp& op_;
  const MoePlan& plan_;
  Link& link_;
  Placing placing_;
  Chunk own_;
  Choice next_choice_{};
  int most_tokens_ = 0;  // That any rank has in its chunk.
};

}  // namespace commd::gpu
