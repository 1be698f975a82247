#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "kernels/base/portable.h"
#include "proto/platform/platform.h"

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
    uncover();
    clear();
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
    uncover();
    platform_.map(base_ + offset, fd.get(), bytes, users_);
    chunks_.emplace(offset, bytes);
  }

  /// Fills an empty range with new memory, which no other process has.
  void map_private() {
    platform_.map_private(users_.front(), base_, bytes_, 1);
    chunks_.emplace(0, bytes_);
  }

  void clear() noexcept { unmap(0, bytes_); }

  /// Unmaps the chunks that start from `begin` up to `end`, which nothing may be using. The
  /// addresses stay reserved.
  void unmap(std::int64_t begin, std::int64_t end) noexcept {
    for (auto at = chunks_.lower_bound(begin); at != chunks_.end() && at->first < end;
         at = chunks_.erase(at)) {
      platform_.unmap(users_.front(), base_ + at->first, at->second);
    }
  }

  /// Until the next map(), lets the first `bytes` of an empty range be read, as NaN. One small
  /// chunk stands behind all of them. If there is no memory even for that, they stay inaccessible.
  void cover(std::int64_t bytes) noexcept {
    constexpr std::int64_t kMostPieces = 1024;
    if (bytes <= 0 || covered_bytes_ > 0 || !chunks_.empty()) return;
    piece_bytes_ = round_up(ceil_div(bytes, kMostPieces), platform_.granularity());
    try {
      const std::int64_t pieces = std::min(ceil_div(bytes, piece_bytes_), bytes_ / piece_bytes_);
      platform_.map_private(users_.front(), base_, piece_bytes_, pieces);
      covered_bytes_ = pieces * piece_bytes_;
      platform_.fill(users_.front(), base_, 0xFF, piece_bytes_);
    } catch (const std::exception&) {
      uncover();
    }
  }

  /// For a forked child, which has inherited none of the memory, and cannot use a GPU.
  void cover_in_child(std::int64_t bytes) noexcept {
    if (platform_.backend() != v1::BACKEND_HOST) return;
    // Not clear(): a thread that the child lacks may have been changing it.
    std::construct_at(&chunks_);
    covered_bytes_ = 0;
    cover(bytes);
  }

 private:
  void uncover() noexcept {
    for (; covered_bytes_ > 0; covered_bytes_ -= piece_bytes_)
      platform_.unmap(users_.front(), base_ + covered_bytes_ - piece_bytes_, piece_bytes_);
  }

  Platform& platform_;
  std::vector<int> users_;
  std::int64_t bytes_;
  std::byte* base_;
  std::int64_t covered_bytes_ = 0;
  std::int64_t piece_bytes_ = 0;
  std::map<std::int64_t, std::int64_t> chunks_;  // From each one's offset to its size.
};

}  // namespace commd
