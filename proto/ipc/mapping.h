#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "proto/ipc/platform.h"

namespace commd {

/// A range of addresses that never moves, and the chunks of shared memory mapped into it.
class Mapping {
 public:
  /// `users` are the devices that may access it.
  Mapping(Platform& platform, std::vector<int> users, std::int64_t bytes)
      : platform_(platform),
        users_(std::move(users)),
        bytes_(bytes),
        base_(platform.reserve(users_.front(), bytes)) {}

  /// A range that one chunk fills.
  Mapping(Platform& platform, int user, std::int64_t bytes, const UniqueFd& fd)
      : Mapping(platform, {user}, bytes) {
    map(0, fd, bytes);
  }

  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  ~Mapping() {
    unmap_all();
    platform_.release(users_.front(), base_, bytes_);
  }

  [[nodiscard]] std::byte* base() const { return base_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  void map(std::int64_t offset, const UniqueFd& fd, std::int64_t bytes) {
    chunks_.reserve(chunks_.size() + 1);
    platform_.map(base_ + offset, fd.get(), bytes, users_);
    chunks_.emplace_back(offset, bytes);
  }

  /// Nothing may be using the memory. The addresses stay reserved.
  void unmap_all() noexcept {
    for (const auto& [offset, bytes] : chunks_)
      platform_.unmap(users_.front(), base_ + offset, bytes);
    chunks_.clear();
  }

 private:
  Platform& platform_;
  std::vector<int> users_;
  std::int64_t bytes_;
  std::byte* base_;
  std::vector<std::pair<std::int64_t, std::int64_t>> chunks_;
};

}  // namespace commd
