#pragma once

#include "kernels/moe/link.cuh"

namespace commd::gpu {

/// A block's part of a combine. It sums the rows that this rank has for a token and stages that
/// part, unless peers can read the input where it is. A token's own rank sums the parts.
template <class Format, class Rows>
class Combine {
 public:
  static __device__ void prepare(const MoeArgs& args) {
    const int peer = static_cast<int>(threadIdx.x) - kWarpSize;
    if (peer >= 0 && peer < args.op.world_size)
      state().tokens[peer] =
          load_shared(args.op.as<HandleHead>(MoeOp::kOldHandle)->rank_tokens[peer]);
  }

  __device__ Combine(const MoeArgs& args, Link& link)
      : op_(args.op),
        plan_(args.plan),
        link_(link),
        own_waves_(plan_.is_in_place()
                       ? 0
                       : link.count_waves(state().tokens[lane() % kMaxRanks], plan_.wave_tokens)) {}

  __device__ __forceinline__ bool send() {
    Round& round = link_.round();
    write_tables();
    const bool given = op_.weighting == Weighting::kGiven;
    if (given) {
      if (!round.sync()) return false;
      if (Link::is_envoy()) announce(0);
      if (!hear_peers() || !round.sync()) return false;
    }
    const int waves = min(own_waves_, plan_.first_waves);
    for (int wave = -1; wave < waves; ++wave) {
      if (wave + 1 < waves) plan_stage(wave + 1);
      if (wave >= 0) link_.share_pieces(stage_pieces(wave), [&](int piece) { stage(wave, piece); });
      if (!round.sync()) return false;
    }
    if (Link::is_envoy()) given ? link_.publish(waves, own_waves_) : announce(waves);
    return true;
  }

  __device__ __forceinline__ void receive() {
    Round& round = link_.round();
    if (!hear_peers() || !round.sync()) return;
    const unsigned in_place =
        __ballot_sync(kAllLanes, lane() < op_.world_size && Link::source(lane()).is_in_place());
    wave_tokens_ =
        __popc(in_place) == op_.world_size ? plan_.in_place_wave_tokens : plan_.wave_tokens;
    link_.stream(*this, link_.count_offered_waves(wave_tokens_), own_waves_);
    if (round.ok() && in_place != 0) link_.part();
  }

  // The steps of Link::stream().

  /// A warp for each token of each rank, with a lane for each choice.
  __device__ __forceinline__ void plan_stage(int wave) {
    Staged& planned = state().staged[wave % 2];
    for (int entry = warp(); !Link::is_envoy() && entry < op_.world_size * plan_.wave_tokens;
         entry += kEnvoy) {
      const int peer = entry % op_.world_size;
      const int index = wave * plan_.wave_tokens + entry / op_.world_size;
      const Chunk chunk = chunk_of(peer);
      Share share{-1};
      if (index < chunk.count && lane() < op_.top_k)
        share = read_share(op_, plan_, link_.round().slot(peer), peer, chunk.first + index, lane());
      if (share.row >= op_.rows) refuse(op_.rank);
      const unsigned present = __ballot_sync(kAllLanes, share.row >= 0);
      if (share.row >= 0) planned.shares[entry * op_.top_k + place_among(present)] = share;
      if (lane() != 0) continue;
      planned.counts[entry] = __popc(present);
      planned.records[entry] =
          static_cast<int>(plan_.offer.rows_offset + peer * plan_.rows_stride +
                           std::int64_t{chunk.place(index)} * plan_.record_bytes);
    }
  }

  [[nodiscard]] __device__ int stage_pieces(int /*wave*/) const {
    return op_.world_size * plan_.wave_tokens * pieces(kStageSweeps);
  }

  __device__ __forceinline__ void stage(int wave, int piece) const {
    const Staged& planned = state().staged[wave % 2];
    const int entry = piece / pieces(kStageSweeps);
    const int count = planned.counts[entry];
    if (count == 0) return;
    const int start =
        piece % pieces(kStageSweeps) * kStageSweeps * kSweepBytes + lane() * kPacketBytes;
    Values<Format> sums[kStageSweeps];
#pragma unroll
    for (Values<Format>& sum : sums) sum = Values<Format>::negative_zero();
#pragma unroll 1
    for (int first = 0; first < count; first += kStageRows) {
      const Share* shares = planned.shares + entry * op_.top_k + first;
      Packet packets[kStageRows][kStageSweeps] = {};
#pragma unroll
      for (int j = 0; j < kStageRows; ++j) {
        if (first + j >= count) break;
        const std::byte* row =
            op_.at[MoeOp::kInput] + std::int64_t{shares[j].row} * plan_.input_bytes;
#pragma unroll
        for (int i = 0; i < kStageSweeps; ++i)
          packets[j][i] = Rows::load(row + start + i * kSweepBytes,
                                     plan_.input_bytes - start - i * kSweepBytes);
      }
#pragma unroll
      for (int j = 0; j < kStageRows; ++j) {
        if (first + j >= count) break;
#pragma unroll
        for (int i = 0; i < kStageSweeps; ++i) sums[i].add(packets[j][i], shares[j].weight);
      }
    }
    auto* record = link_.in_slot<Packet>(op_.rank, planned.records[entry] + start);
#pragma unroll
    for (int i = 0; i < kStageSweeps; ++i) {
      if (start + i * kSweepBytes < plan_.record_bytes) record[i * kWarpSize] = sums[i].rounded();
    }
  }

  /// A warp for each of this rank's tokens, with a lane for each peer.
  __device__ __forceinline__ void plan_pull(int wave) {
    Pulled& planned = state().pulled[wave % 2];
    for (int entry = kEnvoy - 1 - warp(); entry >= 0 && entry < tokens_in(wave); entry += kEnvoy) {
      const std::byte* part = nullptr;
      if (lane() < op_.world_size &&
          !Link::source(lane()).find_part(wave * wave_tokens_ + entry, plan_.record_bytes, part))
        refuse(lane());
      const unsigned present = __ballot_sync(kAllLanes, part != nullptr);
      if (part != nullptr) planned.parts[entry * op_.world_size + place_among(present)] = part;
      if (lane() == 0) planned.counts[entry] = __popc(present);
    }
  }

  [[nodiscard]] __device__ int pull_pieces(int wave) const { return tokens_in(wave) * pieces(1); }

  __device__ __forceinline__ void pull(int wave, int piece) const {
    const Pulled& planned = state().pulled[wave % 2];
    const int entry = piece / pieces(1);
    const int at = piece % pieces(1) * kSweepBytes + lane() * kPacketBytes;
    const int left = plan_.input_bytes - at;
    if (left <= 0) return;
    const int count = planned.counts[entry];
    const std::int64_t offset =
        std::int64_t{Link::source(0).chunk.first + wave * wave_tokens_ + entry} *
            plan_.input_bytes +
        at;
    const bool has_bias =
        op_.at[MoeOp::kInput + 1] != nullptr || op_.at[MoeOp::kInput + 2] != nullptr;
    auto sum = count > 0 || has_bias ? Values<Format>::negative_zero() : Values<Format>{};
#pragma unroll 1
    for (int bias = MoeOp::kInput + 1; has_bias && bias <= MoeOp::kInput + 2; ++bias) {
      if (op_.at[bias] != nullptr) sum.add(Rows::load(op_.at[bias] + offset, left));
    }
#pragma unroll 1
    for (int first = 0; first < count; first += kPullRows) {
      const std::byte* const* parts = planned.parts + entry * op_.world_size + first;
      Packet packets[kPullRows] = {};
#pragma unroll
      for (int j = 0; j < kPullRows; ++j) {
        if (first + j < count) packets[j] = peek(reinterpret_cast<const Packet*>(parts[j] + at));
      }
#pragma unroll
      for (int j = 0; j < kPullRows; ++j) {
        if (first + j >= count) break;
        sum.add(packets[j]);
      }
    }
    Rows::store(op_.at[MoeOp::kOutput] + offset, left, sum.rounded());
  }

 private:
  // How many loads a lane has in flight: a token has few rows on one rank, and many parts.
  static constexpr int kStageSweeps = 2;
  static constexpr int kStageRows = 2;
  static constexpr int kPullRows = 6;

  struct Staged {
    Share shares[kMaxWaveChoices];
    int counts[kMaxWaveTokens];
    int records[kMaxWaveTokens];  // Offsets in the slot.
  };

  struct Pulled {
    const std::byte* parts[kMaxWaveTokens];
    int counts[kMaxWaveTokens];
  };

  struct State {
    Staged staged[2];
    Pulled pulled[2];
    int tokens[kMaxRanks];  // As the handle has them.
  };

  static __device__ State& state() {
    __shared__ State block_state;
    return block_state;
  }

  [[nodiscard]] __device__ int pieces(int sweeps) const {
    return ceil_div(plan_.record_bytes, sweeps * kSweepBytes);
  }

  [[nodiscard]] __device__ Chunk chunk_of(int peer) const {
    return {min(max(state().tokens[peer], 0), op_.max_tokens), block(), plan_.blocks,
            plan_.offer.ring_tokens};
  }

  /// Of this rank's own.
  [[nodiscard]] __device__ int tokens_in(int wave) const {
    return min(max(Link::source(0).chunk.count - wave * wave_tokens_, 0), wave_tokens_);
  }

  __device__ void refuse(int peer) const {
    link_.round().refuse(FaultKind::kStaleHandle, only(op_.rank) | only(peer));
  }

  /// The last warps do this, since the first have a wave to plan.
  __device__ void write_tables() const {
    const int peer = kEnvoy - 1 - warp();
    if (peer >= 0 && peer < op_.world_size) {
      const Chunk chunk = chunk_of(peer);
      auto* table = link_.in_slot<std::int32_t>(op_.rank, plan_.offer_to(peer).table_offset);
      const std::int32_t* rows =
          op_.as<std::int32_t>(MoeOp::kOldHandle) + plan_.handle.token_rows + peer * op_.max_tokens;
#pragma unroll 4
      for (int token = chunk.first + lane(); token < chunk.first + chunk.count; token += kWarpSize)
        table[token] = __ldcg(rows + token);
    }
    if (op_.weighting != Weighting::kGiven) return;
    const Chunk own(op_.tokens, block(), plan_.blocks, 0);
    for (int i = own.first * op_.top_k + static_cast<int>(threadIdx.x);
         i < (own.first + own.count) * op_.top_k; i += kMoeThreads)
      link_.in_slot<float>(op_.rank, kMoeTablesOffset)[i] = op_.as<float>(MoeOp::kWeights)[i];
  }

  __device__ void announce(int staged) const {
    link_.make_offers();
    link_.publish(staged, own_waves_);
  }

  /// False if the block has failed. Otherwise the next barrier gives it every Link::source().
  __device__ __forceinline__ bool hear_peers() {
    link_.hear_offers();
    if (!link_.round().sync()) return false;
    const int peer = warp();
    if (peer < op_.world_size && link_.follow(peer) &&
        Link::offer(peer).tokens != state().tokens[peer])
      refuse(peer);
    return true;
  }

  const MoeOp& op_;
  const MoePlan& plan_;
  Link& link_;
  int own_waves_;
  int wave_tokens_ = 0;  // Of the waves that are pulled.
};

}  // namespace commd::gpu
