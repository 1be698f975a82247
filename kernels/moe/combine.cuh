#pragma once

#include "kernels/moe/link.cuh"
#include "kernels/moe/sums.cuh"

namespace commd::gpu {

/// A block's part of a combine that is pulled. It sums the rows that this rank has for a token and
/// stages that part, unless peers can read the input where it is. A token's own rank sums the
/// parts.
template <class Format, class Rows>
class Combine {
 public:
  static __device__ void prepare(const MoeArgs& /*args*/) {}

  __device__ Combine(const MoeArgs& args, Link& link)
      : op_(args.op),
        plan_(args.plan),
        link_(link),
        most_tokens_(plan_.is_in_place() ? 0 : most_tokens()),
        own_waves_(plan_.wave_tokens.ceiling(most_tokens_)) {}

  __device__ __forceinline__ bool send() {
    MoeCollective& collective = link_.collective();
    write_tables();
    const bool given = op_.weighting == Weighting::kGiven;
    const int waves = min(own_waves_, plan_.first_waves);
#pragma unroll 1
    for (int wave = given ? -2 : -1; wave < waves; ++wave) {
      // The owners' weights must be there before anything is planned.
      if (given && wave == -1 && !hear_peers()) return false;
      if (wave >= -1 && wave + 1 < min(own_waves_, max(waves, kLeadWaves))) plan_stage(wave + 1);
      if (wave >= 0) link_.share_pieces(stage_pieces(wave), [&](int piece) { stage(wave, piece); });
      if (wave >= 0 && wave + 1 == waves) break;
      if (!collective.sync()) return false;
      if (Link::is_envoy() && wave == (given ? -2 : -1)) link_.announce(own_waves_);
    }
    return link_.finish_send(own_waves_);
  }

  __device__ __forceinline__ void receive() {
    MoeCollective& collective = link_.collective();
    if (!hear_peers()) return;
    const unsigned in_place =
        __ballot_sync(kAllLanes, collective.has(lane()) && Link::source(lane()).is_in_place());
    const bool paced = in_place != MoeCollective::members();
    const Divisor wave_tokens = paced ? plan_.wave_tokens : plan_.in_place_wave_tokens;
    wave_tokens_ = wave_tokens.value;
    link_.stream(*this, wave_tokens.ceiling(most_tokens()), own_waves_, paced);
    if (collective.ok() && in_place != 0) link_.part();
  }

  // The steps of Link::stream().

  /// A warp for each token of each rank, with a lane for each choice.
  __device__ __forceinline__ void plan_stage(int wave) {
    Staged& planned = state().staged[wave % 2];
#pragma unroll 1
    for (int entry = warp(); !Link::is_envoy() && entry < op_.world_size * places_in(wave);
         entry += kEnvoy) {
      const int peer = plan_.ranks.remainder(entry);
      const int index = wave * plan_.wave_tokens.value + plan_.ranks.quotient(entry);
      const Chunk chunk = chunk_of(peer);
      WeightedRow share{-1};
      if (index < chunk.count && lane() < op_.top_k && link_.collective().has(peer))
        share = read_weighted_row(op_, plan_, link_.collective().slot(peer), peer,
                                  chunk.first + index, lane());
      if (share.row >= op_.rows) refuse(op_.rank);
      const unsigned present = __ballot_sync(kAllLanes, share.row >= 0);
      if (share.row >= 0) planned.shares[entry * op_.top_k + place_among(present)] = share;
      const bool only_left_out = __any_sync(kAllLanes, share.row == kLeftOut) && present == 0;
      if (lane() != 0) continue;
      planned.counts[entry] = only_left_out ? -1 : __popc(present);
      planned.records[entry] =
          static_cast<int>(plan_.offer.rows_offset + peer * plan_.rows_stride +
                           std::int64_t{chunk.place(index)} * plan_.record_bytes);
    }
  }

  [[nodiscard]] __device__ int stage_pieces(int wave) const {
    return op_.world_size * places_in(wave) * plan_.stage_pieces.value;
  }

  __device__ __forceinline__ void stage(int wave, int piece) const {
    const Staged& planned = state().staged[wave % 2];
    const int entry = plan_.stage_pieces.quotient(piece);
    const int count = planned.counts[entry];
    if (count == 0) return;
    const int start = plan_.stage_pieces.remainder(piece) * kPieceBytes + lane() * kPacketBytes;
    const WeightedRow* shares = planned.shares + entry * op_.top_k;
    auto* record = link_.in_slot<Packet>(op_.rank, planned.records[entry] + start);
    count <= 2 ? sum_part<2>(shares, count, start, record)
               : sum_part<kPullRows>(shares, count, start, record);
  }

  /// A warp for each of this rank's tokens, with a lane for each peer.
  __device__ __forceinline__ void plan_pull(int wave) {
    Pulled& planned = state().pulled[wave % 2];
#pragma unroll 1
    for (int entry = kEnvoy - 1 - warp(); entry >= 0 && entry < tokens_in(wave); entry += kEnvoy) {
      const std::byte* part = nullptr;
      if (link_.collective().has(lane()) &&
          !Link::source(lane()).find_part(wave * wave_tokens_ + entry, plan_.record_bytes, part))
        refuse(lane());
      const unsigned present = __ballot_sync(kAllLanes, part != nullptr);
      if (part != nullptr) planned.parts[entry * op_.world_size + place_among(present)] = part;
      if (lane() == 0) planned.counts[entry] = __popc(present);
    }
  }

  [[nodiscard]] __device__ int pull_pieces(int wave) const {
    return tokens_in(wave) * plan_.pull_pieces.value;
  }

  __device__ __forceinline__ void pull(int wave, int piece) const {
    const Pulled& planned = state().pulled[wave % 2];
    const int entry = plan_.pull_pieces.quotient(piece);
    const int at = plan_.pull_pieces.remainder(piece) * kSweepBytes + lane() * kPacketBytes;
    const int left = plan_.input_bytes - at;
    if (left <= 0) return;
    const int count = planned.counts[entry];
    const std::int64_t offset =
        std::int64_t{Link::source(op_.rank).chunk.first + wave * wave_tokens_ + entry} *
            plan_.input_bytes +
        at;
    Values<Format> sum = begin_total<Format, Rows>(op_, offset, left, count > 0);
#pragma unroll 1
    for (int first = 0; first < count; first += kPullRows) {
      const std::byte* const* parts = planned.parts + entry * op_.world_size + first;
      Packet packets[kPullRows] = {};
#pragma unroll
      for (int j = 0; j < kPullRows; ++j) {
        if (first + j < count) packets[j] = load_staged(parts[j] + at);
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
  /// How many packets a lane has in flight.
  static constexpr int kPullRows = 8;

  struct Staged {
    WeightedRow shares[kMaxWaveChoices + kPullRows];  // sum_part() reads some that it does not use.
    int counts[kMaxWaveTokens];                       // -1 for a part of zeros.
    int records[kMaxWaveTokens];                      // Offsets in the slot.
  };

  struct Pulled {
    const std::byte* parts[kMaxWaveTokens];
    int counts[kMaxWaveTokens];
  };

  struct State {
    Staged staged[2];
    Pulled pulled[2];
  };

  static __device__ State& state() { return scratch<State>(); }

  /// A lane's packets of a piece of the part, `kRows` rows at a time. A sum for each packet would
  /// leave no registers for the loads, which would then wait for each other.
  template <int kRows>
  __device__ __forceinline__ void sum_part(const WeightedRow* shares, int count, int start,
                                           Packet* record) const {
    constexpr int kSweeps = kPullRows / kRows;
    const auto load = [&](int nth, int sweep) {
      const int at = start + sweep * kSweepBytes;
      return Rows::load(in_row(op_.at[MoeOp::kInput], shares[nth].row, plan_.input_bytes) + at,
                        nth < count ? plan_.input_bytes - at : 0);
    };
#pragma unroll 1
    for (int first = 0; first < kPieceSweeps; first += kSweeps) {
      Packet packets[kRows][kSweeps];
#pragma unroll
      for (int i = 0; i < kRows * kSweeps; ++i)
        packets[i / kSweeps][i % kSweeps] = load(i / kSweeps, first + i % kSweeps);
#pragma unroll
      for (int j = 0; j < kSweeps; ++j) {
        Values<Format> sum = begin_sum<Format>(count > 0);
#pragma unroll
        for (int nth = 0; nth < kRows && nth < count; ++nth)
          sum.add(packets[nth][j], shares[nth].weight);
#pragma unroll 1
        for (int nth = kRows; kSweeps == 1 && nth < count; ++nth)
          sum.add(load(nth, first), shares[nth].weight);
        if (start + (first + j) * kSweepBytes < plan_.record_bytes)
          record[(first + j) * kWarpSize] = sum.rounded();
      }
    }
  }

  [[nodiscard]] __device__ Chunk chunk_of(int peer) const {
    return {OldHandle::tokens(peer), block(), plan_.blocks, plan_.offer.ring_tokens};
  }

  /// Of this rank's own.
  [[nodiscard]] __device__ int tokens_in(int wave) const {
    return min(max(Link::source(op_.rank).chunk.count - wave * wave_tokens_, 0), wave_tokens_);
  }

  __device__ void refuse(int peer) const {
    link_.collective().refuse(FaultKind::kStaleHandle, only(op_.rank) | only(peer));
  }

  /// The last warps do this, since the first have a wave to plan.
  __device__ void write_tables() const {
    const int peer = kEnvoy - 1 - warp();
    if (peer >= 0 && peer < op_.world_size) {
      const Chunk chunk = chunk_of(peer);
      auto* table = link_.in_slot<std::int32_t>(op_.rank, plan_.offer_to(peer).table_offset);
      const std::int32_t* rows =
          op_.as<std::int32_t>(MoeOp::kOldHandle) + plan_.handle.token_rows + peer * op_.max_tokens;
#pragma unroll 2
      for (int token = chunk.first + lane(); token < chunk.first + chunk.count; token += kWarpSize)
        table[token] = __ldcg(rows + token);
    }
    if (op_.weighting != Weighting::kGiven) return;
    const Chunk own(op_.tokens, block(), plan_.blocks, 0);
#pragma unroll 1
    for (int i = own.first * op_.top_k + static_cast<int>(threadIdx.x);
         i < (own.first + own.count) * op_.top_k; i += kMoeThreads) {
      const GivenChoice given = read_given(op_, plan_, i);
      link_.in_slot<std::int32_t>(op_.rank, kMoeTablesOffset)[i] = given.weight_bits;
      if (given.other_id != ExpertIds::kNone)
        link_.collective().refuse(FaultKind::kOtherChoice, only(op_.rank), i / op_.top_k,
                                  given.other_id);
    }
  }

  [[nodiscard]] __device__ int most_tokens() const {
    return most_of(op_.world_size, [&](int peer) { return chunk_of(peer).count; });
  }

  /// Each rank has at most this many tokens in a wave that is staged.
  [[nodiscard]] __device__ int places_in(int wave) const {
    return min(most_tokens_ - wave * plan_.wave_tokens.value, plan_.wave_tokens.value);
  }

  __device__ __forceinline__ bool hear_peers() {
    if (!link_.hear_offers([] {})) return false;
    const int peer = lane();
    const bool differs =
        link_.collective().has(peer) && Link::source(peer).tokens != OldHandle::tokens(peer);
    if (differs && warp() == 0) refuse(peer);
    return __any_sync(kAllLanes, differs) == 0;
  }

  const MoeOp& op_;
  const MoePlan& plan_;
  Link& link_;
  int most_tokens_;  // That are staged for any rank.
  int own_waves_;
  int wave_tokens_ = 0;  // Of the waves that are pulled.
};

}  // namespace commd::gpu
