// A piece of a dispatched token, on its way from the input to its rows.
#pragma once

#include "kernels/moe/push/inbox.cuh"
#include "kernels/moe/push/routing_bitmap.cuh"
#include "kernels/moe/records.cuh"

namespace commd::gpu {

/// One of the pieces into which PushPlan cuts every token. A lane has some packets of the first
/// plane, or their codes in half as many. It also has one word of another plane: of the scales that
/// are made of this piece, or else of the given planes, whose words are dealt out in order.
template <class Rows, class Wire>
class TokenPiece {
 public:
  /// Shared memory in which a warp gathers a piece's scales.
  using Scales = std::uint32_t[kPieceBytes / 2 / quant::block_values(Quantisation::kNvFp4) / 4];

  __device__ __forceinline__ TokenPiece(const MoeArgs& args, int number)
      : op_(args.op), plan_(args.plan), start_(number * kPieceBytes + lane() * kPacketBytes) {
    const int scale_lanes = is_quantised() ? plan_.push.scale_lanes : 0;
    if (lane() < scale_lanes) {
      offset_ = 4 * (number * scale_lanes + lane());
    } else {
      offset_ = 4 * (number * (kWarpSize - scale_lanes) + lane() - scale_lanes);
      plane_ = is_quantised() ? 2 : 1;
#pragma unroll 1
      for (; plane_ < plan_.push.last_plane && offset_ >= plan_.wire_bytes[plane_]; ++plane_)
        offset_ -= (plan_.wire_bytes[plane_] + 3) & ~3;
    }
    side_bytes_ = plan_.wire_bytes[plane_];
  }

  [[nodiscard]] __device__ __forceinline__ Parcel load(int token) const {
    const bool is_made = is_quantised() && plane_ == 1;
    return {load_input_piece<Rows>(op_, plan_, token, start_),
            Rows::load_word(in_row(op_.at[MoeOp::kInput + plane_], token, side_bytes_) +
                                static_cast<unsigned>(offset_),
                            is_made ? 0 : side_bytes_ - offset_)};
  }

  /// For a warp. `largest` counts only if the whole tensor has one scale.
  [[nodiscard]] __device__ __forceinline__ Parcel to_wire(const Parcel& loaded, std::int64_t token,
                                                          std::uint32_t largest,
                                                          Scales& scales) const {
    if (!is_quantised()) return loaded;
    if (Wire::format(op_) == Quantisation::kFp8Token)
      largest = largest_of_row(op_.dtype, op_.at[MoeOp::kInput] + token * plan_.input_bytes,
                               plan_.input_bytes);
    Parcel parcel{.word = loaded.word};
#pragma unroll
    for (int i = 0; i < kPieceSweeps; ++i) {
      const Packet codes =
          quantise_packet(Wire::format(op_), Wire::dtype(op_), kPieceBytes / 2,
                          op_.as<float>(MoeOp::kFactors), largest, i * kWarpSize + lane(),
                          loaded.piece.packets[i], reinterpret_cast<std::byte*>(scales));
      parcel.piece.packets[i / 2].words[i % 2 * 2] = codes.words[0];
      parcel.piece.packets[i / 2].words[i % 2 * 2 + 1] = codes.words[1];
    }
    __syncwarp();
    if (plane_ == 1 && filling().has_word) parcel.word = scales[lane()];
    __syncwarp();
    return parcel;
  }

  [[nodiscard]] __device__ Filling filling() const {
    const int left = plan_.input_bytes - start_;
    return {is_quantised() ? min(left, kPieceBytes) >> 1 : left, offset_ < side_bytes_};
  }

  /// Stores what came from to_wire() in one row. `plane_of(plane)` is where a rank with `layout`
  /// has that output. `multiplier` is for the formats by expert.
  template <class PlaneOf>
  __device__ __forceinline__ void store(const Parcel& parcel, const RowLayout& layout,
                                        RowPlace place, float multiplier, PlaneOf plane_of) const {
    const Quantisation format = Wire::format(op_);
    const int bytes = plan_.output_bytes[0];
    const int shrink = format == Quantisation::kNvFp4 ? 2 : format == Quantisation::kNone ? 0 : 1;
    const int left = bytes - (start_ >> shrink);
    std::byte* to = in_row(plane_of(0), place.row, bytes) + static_cast<unsigned>(start_ >> shrink);
#pragma unroll
    for (int i = 0; i < kPieceSweeps; ++i) {
      const int at = i * kSweepBytes >> shrink;
      if (format == Quantisation::kNone) {
        Rows::store(to + at, left - at, parcel.piece.packets[i]);
        continue;
      }
      const std::uint32_t* made = parcel.piece.packets[i / 2].words + i % 2 * 2;
      const Packet codes =
          is_quantised() ? Packet{{made[0], made[1]}}
                         : cast_packet(format, op_.dtype, parcel.piece.packets[i], multiplier);
      Rows::store_part(to + at, left - at, kPacketBytes >> shrink, codes.words[0], codes.words[1]);
    }
    const bool in_column = plane_ == 1 && layout.column_major_scales;
    const int in_run = in_column ? place.in_run : 0;
    std::byte* first = in_row(in_row(plane_of(plane_), place.row - in_run, side_bytes_), in_run, 4);
    Rows::store_part(in_row(first, offset_, in_column ? layout.run_rows : 1), side_bytes_ - offset_,
                     4, parcel.word);
  }

 private:
  [[nodiscard]] __device__ bool is_quantised() const {
    return quant::has_scales(Wire::format(op_));
  }

  const MoeOp& op_;
  const MoePlan& plan_;
  int start_;      // The lane's first byte of the first plane.
  int plane_ = 1;  // Of its word,
  int offset_;
  int side_bytes_;  // and of a row there.
};

}  // namespace commd::gpu
