// A forked child inherits this library's descriptors but none of its threads.
#pragma once

#include <functional>

#include "kernels/base/unique_fd.h"

namespace commd::client {

/// Makes children let go of the socket `fd`. Otherwise a child that outlived its parent would keep
/// the parent's lease alive, and peers would wait for a dead rank.
void close_in_children(int fd);

/// A descriptor that children let go of. Otherwise a child would keep its memory allocated, or its
/// lock held.
class PrivateFd {
 public:
  PrivateFd() = default;
  explicit PrivateFd(UniqueFd fd);
  PrivateFd(PrivateFd&&) noexcept = default;
  PrivateFd& operator=(PrivateFd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~PrivateFd();

  [[nodiscard]] const UniqueFd& fd() const { return fd_; }

 private:
  UniqueFd fd_;
};

/// For as long as this lives, each forked child runs `action` at once.
class ChildAction {
 public:
  explicit ChildAction(std::function<void()> action);
  ~ChildAction();
  ChildAction(const ChildAction&) = delete;
  ChildAction& operator=(const ChildAction&) = delete;
};

/// Differs between a process and its forked children.
unsigned fork_generation();

}  // namespace commd::client
