#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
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
    unmap(0, bytes_);
    platform_.release(users_.front(), base_, bytes_);
  }

  [[nodiscard]] std::byte* base() const { return base_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  /// Whether nothing is mapped in the `bytes` from `offset`.
  [[nodiscard]] bool is_vacant(std::int64_t offset, std::int64_t bytes) const {
    const auto next = chunks_.lower_bound(offset + bytes);
    return next == chunks_.begin() || std::prev(next)->first + std::prev(next)->second <= offset;
  }

  void map(std::int64_t offset, const UniqueFd& fd, std::int64_t bytes) {
    platform_.map(base_ + offset, fd.get(), bytes, users_);
    chunks_.emplace(offset, bytes);
  }

  /// Unmaps the chunks that start from `begin` up to `end`, which nothing may be using. The
  /// addresses stay reserved.
  void unmap(std::int64_t begin, std::int64_t end) noexcept {
    for (auto at = chunks_.lower_bound(begin); at != chunks_.end() && at->first < end;
         at = chunks_.erase(at)) {
      platform_.unmap(users_.front(), base_ + at->first, at->second);
    }
  }

 private:
  Platform& platform_;
  std::vector<int> users_;
  std::int64_t bytes_;
  std::byte* base_;
  std::map<std::int64_t, std::int64_t> chunks_;  // From each one's offset to its size.
};

}  // namespace commd
