// The jobs of an all-reduce, a gather or a scatter.
#pragma once

#include "kernels/moe/plan.h"
#include "kernels/relay/thread_group.h"

namespace commd::relay {

/// A tensor's rows, cut into consecutive parts. Part p crosses between islands on lane p % lanes.
struct Parts {
  int count = 0;
  int lanes = 1;
  int row_bytes = 0;
  int ends[kMaxWorld] = {};

  [[nodiscard]] COMMD_HOST_DEVICE int first(int part) const {
    return part == 0 ? 0 : ends[part - 1];
  }
  [[nodiscard]] COMMD_HOST_DEVICE int pieces() const { return ceil_div(row_bytes, kPieceBytes); }
  [[nodiscard]] std::int64_t items() const { return std::int64_t{ends[count - 1]} * pieces(); }

  struct Piece {
    int lane;
    std::int64_t offset;
    int bytes;
  };

  [[nodiscard]] COMMD_HOST_DEVICE Piece piece(std::int64_t item) const {
    const std::int64_t row = item / pieces();
    const int start = static_cast<int>(item % pieces()) * kPieceBytes;
    int part = 0;
    for (int last = count - 1; part < last;) {
      const int middle = (part + last) / 2;
      if (row < ends[middle]) {
        last = middle;
      } else {
        part = middle + 1;
      }
    }
    return {part % lanes, row * row_bytes + start, lesser(row_bytes - start, int{kPieceBytes})};
  }
};

/// Sums one lane's parts of the inputs, in FP32 and in order.
struct SumParts {
  Parts parts;
  DType dtype;
  int lane;
  std::byte* to;
  int count;
  const std::byte* inputs[kMaxRanks] = {};

  [[nodiscard]] std::int64_t items() const { return parts.items(); }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup threads, std::int64_t item) const {
    const Parts::Piece piece = parts.piece(item);
    if (piece.lane != lane) return;
    threads.sum(dtype, piece.bytes, to + piece.offset, [&](auto add) {
      for (int peer = 0; peer < count; ++peer) add(inputs[peer] + piece.offset, 1.0F);
    });
  }
};

/// Fetches each part from its lane's tensor.
struct CollectParts {
  Parts parts;
  std::byte* to;
  const std::byte* tensors[kMaxRanks] = {};

  [[nodiscard]] std::int64_t items() const { return parts.items(); }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup threads, std::int64_t item) const {
    const Parts::Piece piece = parts.piece(item);
    if (tensors[piece.lane] != to)
      threads.copy(to + piece.offset, tensors[piece.lane] + piece.offset, piece.bytes);
  }
};

}  // namespace commd::relay
