// A forked child inherits this library's descriptors but none of its threads.
#pragma once

#include "proto/ipc/unique_fd.h"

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
  PrivateFd& operator=(PrivateFd&&) noexcept = default;
  ~PrivateFd();

  [[nodiscard]] const UniqueFd& fd() const { return fd_; }

 private:
  UniqueFd fd_;
};

/// Differs between a process and its forked children.
unsigned fork_generation();

}  // namespace commd::client
