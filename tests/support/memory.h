// Test tensors in host or GPU memory, so that one test runs on both backends.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <ostream>

#include "tests/support/reference.h"

namespace commd::testing {

/// kSimt is the MoE kernels' CUDA source on the CPU, with the host's memory.
enum class Place : std::uint8_t { kHost, kCuda, kSimt };

std::ostream& operator<<(std::ostream& out, Place place);
bool is_available(Place place);

/// Zero-filled, and 256-byte aligned. kCuda's `host_visible` memory suits a status page.
std::shared_ptr<std::byte> allocate(Place place, std::int64_t bytes, bool host_visible = false);

// These finish before they return, and do not wait for streams from make_stream().
void copy(Place place, void* to, const void* from, std::size_t bytes);
void fill(Place place, void* to, std::uint8_t value, std::size_t bytes);

/// Null on the host.
std::shared_ptr<void> make_stream(Place place);
void synchronize(Place place, void* stream);

/// An array between two guard zones.
class Array {
 public:
  Array() = default;
  /// Starts `misalignment` elements past a 16-byte boundary.
  Array(Place place, DType dtype, const Numbers& numbers, int misalignment = 0);

  [[nodiscard]] std::byte* data() const { return data_; }
  /// Fails the test if a guard zone was written.
  [[nodiscard]] Numbers read() const;

 private:
  Place place_ = Place::kHost;
  DType dtype_ = DType::kFloat32;
  std::size_t bytes_ = 0;
  std::shared_ptr<std::byte> memory_;
  std::byte* data_ = nullptr;
};

}  // namespace commd::testing
