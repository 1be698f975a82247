// A piece of a dispatched token, on its way from the input to its rows.
#pragma once

#include "kernels/moe/push/inbox.cuh"
#include "kernels/moe/records.cuh"

namespace commd::gpu {

/// Where a token goes in one rank's outputs.
struct Target {
  std::byte* row;     ///< In the piece's plane.
  std::byte* scales;  ///< The row's first word of them,
  int scale_stride;   ///< and how many words on the next is.
  float multiplier;   ///< For the formats by expert.

  [[nodiscard]] __device__ Target of_lane(int from) const {
    const auto pointer = [&](std::byte* address) {
      return reinterpret_cast<std::byte*>(
          __shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(address), from));
    };
    return {pointer(row), pointer(scales), __shfl_sync(kAllLanes, scale_stride, from),
            __shfl_sync(kAllLanes, multiplier, from)};
  }
};

/// One of the pieces into which PushPlan cuts every token. Once it is quantised, a lane has its
/// codes in two packets, and a word of the piece's scales in a third.
template <class Wire>
class TokenPiece {
 public:
  /// Shared memory in which a warp gathers a piece's scales.
  using Scales = std::uint32_t[kPieceBytes / 2 / quant::block_values(Quantisation::kNvFp4) / 4];

  __device__ TokenPiece(const MoeArgs& args, int number) : op_(args.op), plan_(args.plan) {
#pragma unroll 1
    while (number >= plan_.push.first_pieces[plane_ + 1]) ++plane_;
    number_ = number - plan_.push.first_pieces[plane_];
  }

  /// Among all of the token's.
  [[nodiscard]] __device__ int number() const { return plan_.push.first_pieces[plane_] + number_; }

  [[nodiscard]] __device__ __forceinline__ Piece load(std::int64_t token) const {
    return load_piece<AnyBytes>(op_.at[MoeOp::kInput + plane_] + token * input_bytes(), start(),
                                input_bytes());
  }

  /// For a warp. `largest` counts only if the whole tensor has one scale.
  [[nodiscard]] __device__ __forceinline__ Piece to_wire(const Piece& loaded, std::int64_t token,
                                                         std::uint32_t largest,
                                                         Scales& scales) const {
    if (!is_quantised()) return loaded;
    if (Wire::format(op_) == Quantisation::kFp8Token)
      largest = largest_of_row(op_.dtype, op_.at[MoeOp::kInput] + token * plan_.input_bytes,
                               plan_.input_bytes);
    Piece piece{};
#pragma unroll
    for (int i = 0; i < kPieceSweeps; ++i) {
      const Packet codes = quantise_packet(
          Wire::format(op_), Wire::dtype(op_), kPieceBytes / 2, op_.as<float>(MoeOp::kFactors),
          largest, i * kWarpSize + lane(), loaded.packets[i], reinterpret_cast<std::byte*>(scales));
      piece.packets[i / 2].words[i % 2 * 2] = codes.words[0];
      piece.packets[i / 2].words[i % 2 * 2 + 1] = codes.words[1];
    }
    __syncwarp();
    if (has_scale_word()) piece.packets[2].words[0] = scales[lane()];
    __syncwarp();
    return piece;
  }

  /// Which of this lane's packets hold anything on the wire, a bit each.
  [[nodiscard]] __device__ unsigned used() const {
    const unsigned loaded = packets_in_row(start(), input_bytes());
    if (!is_quantised()) return loaded;
    return (loaded & 1) | (loaded >> 1 & 2) | (has_scale_word() ? 4 : 0);
  }

  /// `plane_of(plane)` is where a rank with `layout` has that output.
  template <class PlaneOf>
  [[nodiscard]] __device__ __forceinline__ Target target(const RowLayout& layout, int row,
                                                         int expert, PlaneOf plane_of) const {
    Target made{plane_of(plane_) + std::int64_t{row} * plan_.output_bytes[plane_], nullptr, 1,
                quant::is_by_expert(Wire::format(op_)) ? multiplier_of(op_, expert) : 1};
    if (plane_ != 1 && !is_quantised()) return made;
    made.scales = plane_of(1) + std::int64_t{row} * plan_.output_bytes[1];
    if (!layout.column_major_scales) return made;
    const int run_rows = layout.run_rows(op_.world_size);
    made.scales = plane_of(1) + 4 * first_scale_word(plan_, row, run_rows);
    made.scale_stride = run_rows;
    return made;
  }

  /// For a warp. Stores what came from to_wire() at the `target` of each of `lanes`.
  __device__ __forceinline__ void store(const Piece& piece, const Target& target,
                                        unsigned lanes) const {
#pragma unroll 1
    for (unsigned rest = lanes; rest != 0; rest &= rest - 1)
      store(piece, target.of_lane(__ffs(static_cast<int>(rest)) - 1));
  }

 private:
  [[nodiscard]] __device__ bool is_quantised() const {
    return plane_ == 0 && quant::has_scales(Wire::format(op_));
  }
  [[nodiscard]] __device__ int input_bytes() const {
    return plane_ == 0 ? plan_.input_bytes : plan_.wire_bytes[plane_];
  }
  [[nodiscard]] __device__ int start() const {
    return number_ * kPieceBytes + lane() * kPacketBytes;
  }
  [[nodiscard]] __device__ int scale_offset() const {
    return number_ * plan_.push.piece_scale_bytes + lane() * 4;
  }
  [[nodiscard]] __device__ bool has_scale_word() const {
    return lane() * 4 < plan_.push.piece_scale_bytes && scale_offset() < plan_.wire_bytes[1];
  }

  __device__ __forceinline__ void store(const Piece& piece, const Target& target) const {
    const Quantisation format = Wire::format(op_);
    const int bytes = plan_.output_bytes[plane_];
    const auto scale_word = [&](int offset) {
      return target.scales + std::int64_t{offset} * target.scale_stride;
    };
    if (is_quantised() && has_scale_word())
      store_narrow(scale_word(scale_offset()), min(plan_.wire_bytes[1] - scale_offset(), 4),
                   piece.packets[2].words[0], 0);
#pragma unroll
    for (int i = 0; i < kPieceSweeps; ++i) {
      const int at = start() + i * kSweepBytes;
      const Packet& packet = piece.packets[i];
      if (is_quantised()) {
        const int shrink = format == Quantisation::kNvFp4 ? 2 : 1;
        const std::uint32_t* codes = piece.packets[i / 2].words + i % 2 * 2;
        store_narrow(target.row + (at >> shrink), min(bytes - (at >> shrink), kPacketBytes >> shrink),
                     codes[0], codes[1]);
      } else if (plane_ == 0 && quant::is_by_expert(format)) {
        const Packet codes = cast_packet(format, op_.dtype, packet, target.multiplier);
        store_narrow(target.row + at / 2, min(bytes - at / 2, kPacketValues), codes.words[0],
                     codes.words[1]);
      } else if (target.scale_stride == 1) {
        store_bytes(target.row + at, bytes - at, packet);
      } else {
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          if (at + 4 * word < bytes) Streamed::store_part(scale_word(at + 4 * word), packet.words[word]);
        }
      }
    }
  }

  const MoeOp& op_;
  const MoePlan& plan_;
  int plane_ = 0;
  int number_;  // In its plane.
};

}  // namespace commd::gpu
