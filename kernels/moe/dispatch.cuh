#pragma once

#include "kernels/moe/placing.cuh"
#include "kernels/moe/records.cuh"

namespace commd::gpu {

/// A block's part of a dispatch, or of a count of rows.
template <class Rows>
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
    Round& round = link_.round();
    placing_.count(own_);
    const bool scans = op_.needs_tensor_largest();
    if (scans) {
      for (std::int64_t token = own_.first + warp(); token < own_.first + own_.count;
           token += kEnvoy + 1)
        atomicMax(&state().largest,
                  largest_of_row(op_.dtype, op_.at[MoeOp::kInput] + token * plan_.input_bytes,
                                 plan_.input_bytes));
      if (!round.sync()) return false;
      if (Link::is_envoy()) announce(0);
      if (!share_largest()) return false;
    }
    const int tokens =
        op_.kind == OpKind::kCountRows ? 0 : min(own_.count, plan_.first_waves * plan_.wave_tokens);
    link_.share_pieces(tokens * input_pieces(), [&](int piece) { stage(0, piece); });
    if (!round.sync()) return false;
    if (Link::is_envoy())
      scans ? link_.publish(plan_.first_waves, own_waves()) : announce(plan_.first_waves);
    return true;
  }

  __device__ __forceinline__ void receive() {
    Round& round = link_.round();
    if (args_.half == Half::kReceive && op_.needs_tensor_largest() && !share_largest()) return;
    link_.hear_offers();
    placing_.gather_counts();
    if (!round.sync()) return;
    if (warp() < op_.world_size && link_.follow(warp())) placing_.place_runs(warp());
    link_.stream(*this,
                 op_.kind == OpKind::kCountRows ? 0 : link_.count_offered_waves(plan_.wave_tokens),
                 own_waves());
    if (round.ok() && op_.kind == OpKind::kDispatch) placing_.mark_unused_rows();
  }

  // The steps of Link::stream().

  __device__ void plan_stage(int /*wave*/) {}

  [[nodiscard]] __device__ int stage_pieces(int wave) const {
    return min(own_.count - wave * plan_.wave_tokens, plan_.wave_tokens) * input_pieces();
  }

  __device__ __forceinline__ void stage(int wave, int piece) const {
    const int index = wave * plan_.wave_tokens + piece / input_pieces();
    write_record<Rows>(args_, own_.first + index, piece % input_pieces(), state().largest,
                       link_.in_slot<std::byte>(op_.rank, plan_.offer.rows_offset) +
                           own_.place(index) * plan_.record_bytes);
  }

  /// Warp r plans rank r's tokens.
  __device__ __forceinline__ void plan_pull(int wave) {
    const int peer = warp();
    if (peer >= op_.world_size) return;
    const Source& source = Link::source(peer);
    const int first = wave * plan_.wave_tokens;
    const int count = min(source.chunk.count - first, plan_.wave_tokens);
    Wave& planned = state().waves[wave % 2];
    Share* choices = planned.targets + peer * plan_.wave_tokens * op_.top_k;
    for (int i = lane(); i < count * op_.top_k; i += kWarpSize) {
      const Choice choice = source.choice((source.chunk.first + first) * op_.top_k + i);
      choices[i] = {choice.expert, choice.weight};
    }
    __syncwarp();
    // Ranks start on different peers, and a step's pieces go round them.
    const int turn = (peer + op_.world_size - op_.rank) % op_.world_size;
    for (int i = 0; i < plan_.wave_tokens; ++i) {
      Share* targets = choices + i * op_.top_k;
      const int rows =
          i < count ? placing_.place_token(peer, source.chunk.first + first + i, targets) : 0;
      if (lane() != 0) continue;
      planned.tokens[i * op_.world_size + turn] = {
          static_cast<int>(source.rows - args_.round.group.slots +
                           std::int64_t{source.chunk.place(first + i)} * plan_.record_bytes),
          static_cast<std::int16_t>(targets - planned.targets), static_cast<std::int16_t>(rows)};
    }
  }

  [[nodiscard]] __device__ int pull_pieces(int /*wave*/) const {
    return op_.world_size * plan_.wave_tokens * wire_pieces();
  }

  __device__ __forceinline__ void pull(int wave, int piece) const {
    const Wave& planned = state().waves[wave % 2];
    const Token token = planned.tokens[piece / wire_pieces()];
    if (token.rows == 0) return;
    read_record<Rows>(args_, args_.round.group.slots + token.record, piece % wire_pieces(),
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
    Share targets[kMaxWaveChoices];
  };

  struct State {
    Wave waves[2];
    std::uint32_t largest;
  };

  static __device__ State& state() {
    __shared__ State block_state;
    return block_state;
  }

  [[nodiscard]] __device__ int input_pieces() const {
    return ceil_div(plan_.input_bytes, kPieceBytes);
  }
  [[nodiscard]] __device__ int wire_pieces() const {
    return ceil_div(plan_.wire_bytes[0], kPieceBytes);
  }
  [[nodiscard]] __device__ int own_waves() const { return ceil_div(own_.count, plan_.wave_tokens); }

  __device__ void announce(int staged) const {
    placing_.send_counts();
    link_.make_offers(state().largest);
    link_.publish(staged, own_waves());
  }

  /// Gives the block the largest magnitude of all the rank's blocks.
  __device__ bool share_largest() {
    if (Link::is_envoy()) {
      __syncwarp();
      for (int other = lane(); other < plan_.blocks; other += kWarpSize) {
        const Signal& signal = link_.from(op_.rank, other);
        link_.await(signal.staged, 0);
        atomicMax(&state().largest, load_shared(signal.offer.largest));
      }
    }
    return link_.round().sync();
  }

  const MoeArgs& args_;
  const MoeOp& op_;
  const MoePlan& plan_;
  Link& link_;
  Placing placing_;
  Chunk own_;
};

}  // namespace commd::gpu
