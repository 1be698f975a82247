// Memory that can be shared through a file descriptor, on the host or on GPUs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "commd/error.h"
#include "commd/v1/buffer.pb.h"
#include "kernels/base/unique_fd.h"

namespace commd {

inline constexpr int kOldestArchitecture = 80;

/// Devices are numbered as this process sees them. Implementations are thread-safe.
class Platform {
 public:
  virtual ~Platform() = default;

  [[nodiscard]] virtual v1::Backend backend() const = 0;
  [[nodiscard]] virtual const std::vector<v1::Device>& devices() const = 0;
  /// Sizes and offsets are multiples of this.
  [[nodiscard]] virtual std::int64_t granularity() const = 0;

  /// Throws kOutOfMemory if the allocations to come plainly cannot fit, and would not say so.
  virtual void check_room(std::int64_t bytes) const = 0;
  /// How much may be allocated in all, or at least `enough_bytes`. Empty if allocating takes the
  /// memory, and so tells.
  [[nodiscard]] virtual std::optional<std::int64_t> promisable_bytes(
      std::int64_t enough_bytes) const = 0;
  /// The memory lives as long as the descriptor or any mapping of it. Opens no CUDA context.
  virtual UniqueFd allocate(int device, std::int64_t bytes) = 0;

  /// Throws kInvalidArgument unless mapping `bytes` of `fd`, which a client sent, is safe.
  virtual void check_foreign(int fd, std::int64_t bytes) const = 0;

  virtual std::byte* reserve(int device, std::int64_t bytes) = 0;
  virtual void release(int device, std::byte* base, std::int64_t bytes) noexcept = 0;
  /// `users` are the devices that may access it.
  virtual void map(std::byte* at, int fd, std::int64_t bytes, std::span<const int> users) = 0;
  /// Maps one new allocation of `bytes`, which no other process can have, `copies` times in a row.
  /// If it throws, nothing is mapped.
  virtual void map_private(int device, std::byte* at, std::int64_t bytes, std::int64_t copies) = 0;
  /// Does not wait for kernels.
  virtual void unmap(int device, std::byte* at, std::int64_t bytes) noexcept = 0;

  // These finish before they return, and are not ordered with any stream.
  virtual void fill(int device, std::byte* at, std::uint8_t value, std::int64_t bytes) = 0;
  virtual void copy(int device, void* to, const void* from, std::int64_t bytes) = 0;

  /// Lets `device` reach host memory at the returned address, for as long as that is held.
  virtual std::shared_ptr<void> expose(int device, void* host, std::int64_t bytes) = 0;

  /// Throws kNotFound.
  [[nodiscard]] int find_device(const std::string& uuid) const;
};

/// Neither a driver nor this build shows a GPU, as is right on a machine that has none.
class NoGpu : public Error {
 public:
  explicit NoGpu(const std::string& message) : Error(ErrorCode::kUnavailable, message) {}
};

/// Throws kUnavailable, with the reason, if this process cannot use `backend`.
Platform& platform_for(v1::Backend backend);

Platform& host_platform();

}  // namespace commd
