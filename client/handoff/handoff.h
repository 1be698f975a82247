// A worker's side of daemon launch: copy operands in, post, wait, and copy results out.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/cuda_launch.h"
#include "proto/ipc/shared_page.h"

namespace commd {

/// With no bytes, or with `from` the same as `to`, there is nothing to copy.
struct Transfer {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  std::int64_t bytes = 0;
  int row_bytes = 0;  ///< If not 0, only the rows in use are copied.
  std::uint8_t poison = 0xFF;

  [[nodiscard]] COMMD_HOST_DEVICE bool needed() const { return bytes > 0 && from != to; }
};

/// The rows in use of what an MoE call has received: the first counts[i] of every `rows`.
struct RowsInUse {
  const std::int32_t* counts = nullptr;
  int runs = 0;
  int rows = 0;
  /// The handle's. A spoiled call has poison in every row.
  const std::uint32_t* members = nullptr;

  [[nodiscard]] COMMD_HOST_DEVICE int parts_of(const Transfer& transfer) const {
    if (!transfer.needed()) return 0;
    return transfer.row_bytes == 0 ? 1 : runs;
  }
  [[nodiscard]] COMMD_HOST_DEVICE Transfer part_of(const Transfer& transfer, int part) const {
    if (transfer.row_bytes == 0) return transfer;
    const std::int64_t offset = std::int64_t{part} * rows * transfer.row_bytes;
    const int used = load_sys(counts[part]);
    const bool spoiled = load_sys(*members) == HandleHead::kSpoiled;
    const std::int64_t count = spoiled ? rows : greater(lesser(used, rows), 0);
    return {transfer.from + offset, transfer.to + offset, count * transfer.row_bytes};
  }
};

class Transfers {
 public:
  void add(const Transfer& transfer) {
    if (transfer.bytes > 0) at_[count_++] = transfer;
  }
  [[nodiscard]] COMMD_HOST_DEVICE const Transfer* begin() const { return at_; }
  [[nodiscard]] COMMD_HOST_DEVICE const Transfer* end() const { return at_ + count_; }

 private:
  int count_ = 0;
  Transfer at_[greater<int>(MoeOp::kOutput, MoeOp::kOperands - MoeOp::kOutput)];
};

/// Expert rows are too many to copy, so the worker makes the input of them in staging.
struct Finalizing {
  Experts experts;
  DType dtype = DType::kBFloat16;
  int tokens = 0;
  int hidden = 0;
  std::byte* to = nullptr;
};

/// Staged scales lie row by row. This puts `rows` of them in the caller's layout, from `first_row`.
struct ScaleCopy {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  quant::ScaleGrid grid;
  int first_row = 0;
  int rows = 0;

  [[nodiscard]] COMMD_HOST_DEVICE std::int64_t bytes() const {
    return std::int64_t{rows} * grid.columns;
  }

  /// For `threads` threads together.
  COMMD_HOST_DEVICE void run(int thread, int threads) const {
    for (std::int64_t at = thread; at < bytes(); at += threads) {
      grid.store(to + grid.row_offset(first_row + static_cast<int>(at / grid.columns)),
                 static_cast<int>(at % grid.columns), static_cast<std::uint32_t>(from[at]));
    }
    if (first_row + rows == grid.rows) grid.pad_rows(to, thread, threads);
  }
};

struct Handoff {
  Post post;
  Finalizing finalizing;
  ScaleCopy scales;
  Transfers inputs;
  Transfers outputs;  ///< On failure each `to` is poisoned, staged or not.
  RowsInUse in_use;
  bool programmatic_launch = false;
  int most_blocks = 1;  ///< That may wait for the daemon, each on half of an SM.
  std::int64_t input_bytes = 0;
  std::int64_t extent_bytes = 0;  ///< How much of staging the transfers touch.
};

namespace gpu {

/// True if they can take Handoff::programmatic_launch, which needs sm_90.
bool load_handoff_kernels();

/// Enqueues `handoff` on the current context. `page` is the device's address of the shared page,
/// and `group` needs no slots. Half::kSend ends with the post.
void launch_handoff(const Handoff& handoff, const Group& group, SharedPage* page, Stream stream,
                    Half half = Half::kWhole);

}  // namespace gpu
}  // namespace commd
