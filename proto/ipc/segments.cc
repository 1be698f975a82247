#include "proto/ipc/segments.h"

#include <array>
#include <cstddef>
#include <cstring>

#include "kernels/base/fail.h"

namespace commd {

void initialise_slot_chunk(Platform& platform, int device, std::byte* chunk, std::int64_t offset,
                           std::int64_t bytes, std::uint64_t operation) {
  // Host kernels never look for empty words, so their pages stay untouched until used.
  if (platform.backend() != v1::BACKEND_HOST) platform.fill(device, chunk, Slot::kFillByte, bytes);
  if (offset != 0) return;

  // The gate and the barrier are zero, and no header may pass for that of a coming operation.
  std::array<Header, kMaxRanks> headers{};
  for (Header& header : headers) header.write(operation, {});
  std::array<std::byte, offsetof(Slot, headers) + sizeof headers> start{};
  std::memcpy(&start.at(offsetof(Slot, headers)), headers.data(), sizeof headers);
  platform.copy(device, chunk, start.data(), start.size());
}

void wipe_chunk(Platform& platform, int device, std::byte* chunk, std::int64_t bytes) {
  // The kernel zeroes host pages. CUDA makes no such promise.
  if (platform.backend() != v1::BACKEND_HOST) platform.fill(device, chunk, 0, bytes);
}

void require_same_layout(std::uint32_t of_client, std::uint32_t of_daemon) {
  if (of_client == of_daemon) return;
  fail(ErrorCode::kMismatch, "the client has layout version {} and the daemon {}; upgrade the {}",
       of_client, of_daemon, of_client < of_daemon ? "client" : "daemon");
}

}  // namespace commd
