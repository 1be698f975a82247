// Quantising packets of eight bfloat16 or float16 values, a warp at a time.
#pragma once

#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>

#include "kernels/core/bytes.cuh"
#include "kernels/quant/formats.h"

namespace commd::gpu {

inline constexpr int kPacketValues = 8;

/// The greatest magnitude in each half of the words, which in both dtypes orders as an integer.
__device__ inline std::uint32_t fold_largest(std::uint32_t pair, const Packet& packet) {
#pragma unroll
  for (const std::uint32_t word : packet.words) pair = __vmaxu2(pair, word & 0x7FFF7FFF);
  return pair;
}

/// From each lane's fold_largest() to the quant::magnitude_bits() of each aligned run of `lanes`.
__device__ inline std::uint32_t largest_of_lanes(DType dtype, std::uint32_t pair, int lanes) {
  std::uint32_t largest = max(pair & 0xFFFF, pair >> 16);
  for (int step = 1; step < lanes; step *= 2)
    largest = max(largest, __shfl_xor_sync(~0U, largest, step));
  return dtype == DType::kBFloat16 ? largest << 16
                                   : quant::magnitude_bits(__half2float(__ushort_as_half(largest)));
}

/// The whole warp's quant::magnitude_bits() of a row.
__device__ inline std::uint32_t largest_of_row(DType dtype, const std::byte* row, int bytes) {
  std::uint32_t pair = 0;
#pragma unroll 4
  for (int at = static_cast<int>(threadIdx.x) % kWarpSize * 16; at < bytes; at += kWarpSize * 16)
    pair = fold_largest(pair, load_bytes<Aligned>(row + at, bytes - at));
  return largest_of_lanes(dtype, pair, kWarpSize);
}

template <int kCount>
__device__ std::uint32_t e2m1_codes(const float (&values)[kCount]) {
  std::uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) codes |= quant::to_e2m1(values[i]) << (4 * i);
  return codes;
}

/// From the first word on.
template <int kCount>
__device__ Packet e4m3_codes(const float (&values)[kCount]) {
  Packet codes{};
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const std::uint32_t pair =
        __nv_cvt_float2_to_fp8x2({values[2 * i], values[2 * i + 1]}, __NV_SATFINITE, __NV_E4M3);
    codes.words[i / 2] |= pair << (16 * (i % 2));
  }
  return codes;
}

/// The codes of each value times `multiplier`, from the first word on.
__device__ inline Packet cast_packet(Quantisation format, DType dtype, const Packet& packet,
                                     float multiplier) {
  float values[kPacketValues];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    dtype == DType::kBFloat16 ? BFloat16::widen(packet.words[i], values + 2 * i)
                              : Float16::widen(packet.words[i], values + 2 * i);
  }
#pragma unroll
  for (float& value : values) value = __fmul_rn(value, multiplier);

  Packet codes{};
  if (format == Quantisation::kNvFp4) {
    codes.words[0] = e2m1_codes(values);
  } else if (format == Quantisation::kInt8ByExpert) {
#pragma unroll
    for (int i = 0; i < kPacketValues; ++i)
      codes.words[i / 4] |= quant::to_int8(values[i]) << (8 * (i % 4));
  } else {
    codes = e4m3_codes(values);
  }
  return codes;
}

/// For a format with scales. Lanes hold consecutive packets of a row, and zeros past its end. This
/// one is number `index`. `row_largest` counts only if a row has one scale. Writes the packet's
/// scale to `scales`, which are aligned, and returns its codes.
__device__ inline Packet quantise_packet(Quantisation format, DType dtype, int hidden,
                                         const float* factor, std::uint32_t row_largest, int index,
                                         const Packet& packet, std::byte* scales) {
  const int lanes = quant::block_values(format) / kPacketValues;
  const std::uint32_t largest =
      lanes == 0 ? row_largest : largest_of_lanes(dtype, fold_largest(0, packet), lanes);
  const quant::Scale scale = quant::scale_of(format, largest, factor);
  const int block = lanes == 0 ? 0 : index >> (__ffs(lanes) - 1);
  if (index == block * lanes && block < quant::scale_count(format, hidden)) {
    if (quant::has_byte_scales(format)) {
      scales[block] = static_cast<std::byte>(scale.stored);
    } else {
      reinterpret_cast<std::uint32_t*>(scales)[block] = scale.stored;
    }
  }
  return cast_packet(format, dtype, packet, scale.multiplier);
}

/// For what that returns. `codes` is aligned, and padded to whole packets.
__device__ inline void store_codes(Quantisation format, int hidden, int index, const Packet& cast,
                                   std::byte* codes) {
  if (index * kPacketValues >= hidden) return;
  if (format == Quantisation::kNvFp4) {
    reinterpret_cast<std::uint32_t*>(codes)[index] = cast.words[0];
  } else {
    reinterpret_cast<uint2*>(codes)[index] = {cast.words[0], cast.words[1]};
  }
}

}  // namespace commd::gpu
