// Totals over a row that many warps hold, perhaps in several blocks.
#pragma once

#include <cstdint>

#include "kernels/all_reduce/siblings.cuh"
#include "kernels/all_reduce/tile.cuh"

namespace commd::gpu {

struct Sum {
  static __device__ float of(float a, float b) { return __fadd_rn(a, b); }
  template <int kCount>
  static __device__ void of_warp(float (&values)[kCount]) {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (float& value : values) value = of(value, __shfl_xor_sync(~0U, value, distance));
    }
  }
};

/// Of magnitudes, with NaN above all.
struct Largest {
  static __device__ float of(float a, float b) { return float_of(max(bits_of(a), bits_of(b))); }
  template <int kCount>
  static __device__ void of_warp(float (&values)[kCount]) {
#pragma unroll
    for (float& value : values) value = float_of(__reduce_max_sync(~0U, bits_of(value)));
  }
};

/// For each total, a team calls begin(), publish() for all its tiles and collect(), passes a
/// barrier, and can then read() it.
///
/// The squares of a row are added in a tree that only its length shapes: a chain within each
/// packet, a butterfly over each 32 packets, then those partials by lane and a last butterfly.
template <class ThreadTiles>
class RowTotals {
  using Floats = Values<typename ThreadTiles::Format>;
  static constexpr int kMaxPartials = kMaxHidden / Floats::kCount / kWarpSize;

 public:
  __device__ RowTotals(const Plan& plan, const ThreadTiles& share) : plan_(plan), share_(share) {}

  /// `nth` counts the row's totals.
  __device__ void begin(int nth = 0) {
    // Totals alternate between two arrays, so one barrier each keeps writers off the readers'
    // array.
    __shared__ float both_partials[2][kMaxPartials];
    partials_ = both_partials[parity_ ^= 1] + share_.team() * count();
    first_word_ = nth * count();
  }

  /// `value_of(packet)` stands for a packet of the tile.
  template <class Total, class ValueOf>
  __device__ __forceinline__ void publish(Collective& collective, int tile,
                                          const ThreadTiles::Tile& packets,
                                          ValueOf value_of) const {
    const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
    float values[ThreadTiles::kPackets];
#pragma unroll
    for (int i = 0; i < ThreadTiles::kPackets; ++i) {
      values[i] = share_.holds(share_.packet(tile, i)) ? value_of(packets.at[i]) : 0;
      // Other blocks may share the row, and must not scale it by a total that has a hole in it.
      if (!collective.ok()) values[i] = __uint_as_float(kNanWord);
    }
    Total::of_warp(values);
#pragma unroll
    for (int i = 0; i < ThreadTiles::kPackets; ++i) {
      const auto at = static_cast<unsigned>(share_.packet(tile, i));
      if (!share_.holds(static_cast<int>(at) - lane)) continue;
      if (!is_split()) {
        if (lane == 0) partials_[at / kWarpSize] = values[i];
      } else if (lane < plan_.parts) {
        // Neither total has a sign, so neither is kEmptyWord.
        store_sys(Siblings::inbox(collective, lane)[first_word_ + at / kWarpSize],
                  __float_as_uint(values[i]));
      }
    }
  }

  __device__ void publish_squares(Collective& collective, int tile,
                                  const ThreadTiles::Tile& values) const {
    publish<Sum>(collective, tile, values, [](const Packet& packet) {
      float squares = 0;
#pragma unroll
      for (const float value : Floats::of(packet).at) squares = __fmaf_rn(value, value, squares);
      return squares;
    });
  }

  __device__ void collect(Collective& collective) const {
    if (!is_split() || threadIdx.x >= count()) return;
    std::uint32_t& inbox = Siblings::own_inbox(collective)[first_word_ + threadIdx.x];
    std::uint32_t bits = kEmptyWord;
    collective.wait([&] { return together((bits = load_sys(inbox)) != kEmptyWord); });
    partials_[threadIdx.x] = __uint_as_float(bits);
    store_sys(inbox, kEmptyWord);
  }

  template <class Total>
  [[nodiscard]] __device__ float read() const {
    const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
    float total[1] = {lane < count() ? partials_[lane] : 0};
#pragma unroll 1
    for (int i = lane + kWarpSize; i < count(); i += kWarpSize)
      total[0] = Total::of(total[0], partials_[i]);
    Total::of_warp(total);
    return total[0];
  }

  [[nodiscard]] __device__ float inverse_rms(float eps) const {
    return rsqrtf(__fmaf_rn(read<Sum>(), plan_.inverse_row_elements, eps));
  }

 private:
  [[nodiscard]] __device__ bool is_split() const {
    return ThreadTiles::kMaySplit && plan_.parts > 1;
  }
  [[nodiscard]] __device__ int count() const { return ceil_div(plan_.row_packets, kWarpSize); }

  const Plan& plan_;
  const ThreadTiles& share_;
  float* partials_ = nullptr;
  int first_word_ = 0;
  int parity_ = 0;
};

}  // namespace commd::gpu
