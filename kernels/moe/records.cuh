// Moving a dispatched token into its record in the slot, and from there to its rows. A warp moves
// one piece of the first plane. Whoever has the last piece also moves the other planes.
#pragma once

#include "kernels/moe/block.cuh"
#include "kernels/moe/outputs.h"
#include "kernels/quant/packets.cuh"

namespace commd::gpu {

// The pieces must cover the scales that fill a row's last word.
static_assert(kPieceBytes / 2 % (4 * quant::block_values(Quantisation::kFp8BlockUe8m0)) == 0);

// What a kernel knows of the wire format. With a fixed one it is a third of the size, and so waits
// less for its instructions.

template <Quantisation kFormat>
struct FixedWire {
  static __device__ Quantisation format(const MoeOp& /*op*/) { return kFormat; }
  static __device__ DType dtype(const MoeOp& /*op*/) { return DType::kBFloat16; }
};

struct AnyWire {
  static __device__ Quantisation format(const MoeOp& op) { return op.quantisation; }
  static __device__ DType dtype(const MoeOp& op) { return op.dtype; }
};

template <class Wire>
__device__ bool needs_largest(const MoeOp& op) {
  return Wire::format(op) == Quantisation::kFp8Tensor && op.needs_tensor_largest();
}

/// For `warps` warps, of which this is number `helper`. Raises `largest` to the magnitudes of
/// `count` tokens, but for padding.
__device__ inline void raise_largest(const MoeOp& op, const MoePlan& plan, int first, int count,
                                     std::uint32_t& largest, int helper, int warps) {
  for (std::int64_t token = first + helper; token < first + count; token += warps) {
    if (!is_routed(plan.ids, op.top_k, token)) continue;
    const std::byte* row = op.at[MoeOp::kInput] + token * plan.input_bytes;
    atomicMax(&largest, largest_of_row(op.dtype, row, plan.input_bytes));
  }
}

__device__ inline Packet& packet_at(std::byte* address) {
  return *reinterpret_cast<Packet*>(address);
}

/// Calls `visit(plane, offset in it)` for this lane's packets of a record, from `first_plane` on.
template <class Visit>
__device__ __forceinline__ void for_side_packets(const MoePlan& plan, int first_plane,
                                                 Visit visit) {
  int plane = first_plane;
#pragma unroll 1
  for (int at = plan.plane_starts[plane] + lane() * kPacketBytes; at < plan.record_bytes;
       at += kSweepBytes) {
    while (at >= plan.plane_starts[plane + 1]) ++plane;
    visit(plane, at - plan.plane_starts[plane]);
  }
}

template <class Rows, class Wire>
__device__ __forceinline__ void write_record(const MoeOp& op, const MoePlan& plan,
                                             std::int64_t token, int piece, std::uint32_t largest,
                                             std::byte* record) {
  const std::byte* row = op.at[MoeOp::kInput] + token * plan.input_bytes;
  const bool quantises = quant::has_scales(Wire::format(op));
  if (Wire::format(op) == Quantisation::kFp8Token)
    largest = largest_of_row(op.dtype, row, plan.input_bytes);

  const int start = piece * kPieceBytes + lane() * kPacketBytes;
  const Piece loaded = load_piece<Rows>(row, start, plan.input_bytes);
  if ((piece + 1) * kPieceBytes >= plan.input_bytes) {
    for_side_packets(plan, quantises ? 2 : 1, [&](int plane, int at) {
      const int bytes = plan.wire_bytes[plane];
      packet_at(record + plan.plane_starts[plane] + at) =
          load_bytes(op.at[MoeOp::kInput + plane] + token * bytes + at, bytes - at);
    });
  }
#pragma unroll
  for (int i = 0; i < kPieceSweeps; ++i) {
    const int at = start + i * kSweepBytes;
    if (quantises) {
      const Packet codes = quantise_packet(
          Wire::format(op), Wire::dtype(op), op.hidden, op.as<float>(MoeOp::kFactors), largest,
          at / kPacketBytes, loaded.packets[i], record + plan.plane_starts[1]);
      store_codes(Wire::format(op), op.hidden, at / kPacketBytes, codes, record);
    } else if (at < plan.input_bytes) {
      packet_at(record + at) = loaded.packets[i];
    }
  }
}

/// `at` is the packet's offset in `plane`, which is not the first.
__device__ inline void store_side_packet(const MoeOp& op, const MoePlan& plan, int row, int plane,
                                         int at, const Packet& packet) {
  const int bytes = plan.output_bytes[plane];
  if (plane != 1 || !op.column_major_scales)
    return store_bytes(op.at[MoeOp::kOutput + plane] + std::int64_t{row} * bytes + at, bytes - at,
                       packet);
  std::uint32_t* column = scale_column(op, plan, row);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (at + 4 * i < bytes) column[std::int64_t{at / 4 + i} * plan.run_rows] = packet.words[i];
  }
}

/// Several ranks read a record. In a long call, the outputs would push one that is marked for early
/// eviction out of L2 before the last of them comes.
template <bool kLong>
__device__ Packet load_record(const std::byte* address) {
  if (!kLong) return load_staged(address);
  const uint4 words = __ldcg(reinterpret_cast<const uint4*>(address));
  return {{words.x, words.y, words.z, words.w}};
}

/// The weight of a target is its multiplier, for the formats by expert.
template <class Rows, class Wire, bool kLong = false>
__device__ __forceinline__ void read_record(const MoeOp& op, const MoePlan& plan,
                                            const std::byte* record, int piece,
                                            const WeightedRow* targets, int count) {
  const int start = piece * kPieceBytes + lane() * kPacketBytes;
  const int bytes = plan.output_bytes[0];
  Packet packets[kPieceSweeps] = {};
#pragma unroll
  for (int i = 0; i < kPieceSweeps; ++i) {
    if (start + i * kSweepBytes < plan.wire_bytes[0])
      packets[i] = load_record<kLong>(record + start + i * kSweepBytes);
  }
  if ((piece + 1) * kPieceBytes >= plan.wire_bytes[0]) {
    for_side_packets(plan, 1, [&](int plane, int at) {
      const Packet packet = load_record<kLong>(record + plan.plane_starts[plane] + at);
#pragma unroll 1
      for (int target = 0; target < count; ++target)
        store_side_packet(op, plan, targets[target].row, plane, at, packet);
    });
  }
#pragma unroll 1
  for (int target = 0; target < count; ++target) {
    std::byte* row = op.at[MoeOp::kOutput] + std::int64_t{targets[target].row} * bytes;
    if (quant::is_by_expert(Wire::format(op))) {
#pragma unroll
      for (int i = 0; i < kPieceSweeps; ++i) {
        const int at = (start + i * kSweepBytes) / 2;
        store_bytes(row + at, min(bytes - at, kPacketValues),
                    cast_packet(Wire::format(op), op.dtype, packets[i], targets[target].weight));
      }
      continue;
    }
#pragma unroll
    for (int i = 0; i < kPieceSweeps; ++i) {
      const int at = start + i * kSweepBytes;
      Rows::store(row + at, bytes - at, packets[i]);
    }
  }
}

}  // namespace commd::gpu
