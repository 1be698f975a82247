#pragma once

#include <mutex>
#include <shared_mutex>

#include "client/fork_safety.h"
#include "client/log.h"
#include "client/rank.h"
#include "kernels/core/fail.h"
#include "kernels/core/text.h"

namespace commd {
namespace client {

/// The buffer that this thread is inside. JoinOptions::while_waiting may try to use it again, as a
/// Python signal handler does, and would wait for its own locks.
inline thread_local const void* in_call = nullptr;

class InCall {
 public:
  explicit InCall(const void* buffer) : outer_(std::exchange(in_call, buffer)) {}
  ~InCall() { in_call = outer_; }
  InCall(const InCall&) = delete;
  InCall& operator=(const InCall&) = delete;

 private:
  const void* outer_;
};

}  // namespace client

/// A Rank, until it is closed.
class Buffer::Impl {
 public:
  explicit Impl(const client::AttachParameters& parameters)
      : open_(std::make_unique<client::Rank>(parameters)),
        last_spec_(parameters.spec),
        name(parameters.name),
        rank(parameters.options.rank),
        device(open_->device()),
        launch(open_->launch()),
        shares_gpu(open_->shares_gpu()) {}

  /// Calls `use(rank)` unless the buffer is closed.
  template <class Use>
  auto with_rank(Use use) const {
    if (in_forked_child())
      fail(ErrorCode::kAborted, "buffer {} belongs to the process that this one was forked from",
           quote(name));
    if (client::in_call == this)
      fail(ErrorCode::kConflict, "buffer {} cannot be used while one of its calls is waiting",
           quote(name));
    const std::shared_lock lock(mutex_);
    const client::InCall marked(this);
    if (!open_) fail(ErrorCode::kAborted, "buffer {} is closed", quote(name));
    return std::invoke(use, *open_);
  }

  [[nodiscard]] v1::BufferSpec spec() const {
    if (in_forked_child()) return last_spec_;
    if (client::in_call == this) return open_->spec();
    const std::shared_lock lock(mutex_);
    return open_ ? open_->spec() : last_spec_;
  }

  /// If this returns false, the buffer is still open and must not be destroyed.
  bool close() noexcept {
    // In a forked child the threads do not exist, and the lease is the parent's.
    if (in_forked_child()) return false;
    if (client::in_call == this) {
      client::log(name, "it cannot be closed while one of its calls is waiting, and stays open");
      return false;
    }
    const std::unique_lock lock(mutex_);
    if (!open_) return true;
    try {
      if (!open_->finish_calls()) {
        client::log(name, "it cannot be closed during graph capture, and stays open");
        return false;
      }
      last_spec_ = open_->spec();
      open_->leave();
    } catch (const std::exception& error) {
      client::log(name, error.what());
    }
    open_.reset();
    return true;
  }

 private:
  [[nodiscard]] bool in_forked_child() const { return client::fork_generation() != generation_; }

  unsigned generation_ = client::fork_generation();
  mutable std::shared_mutex mutex_;
  std::unique_ptr<client::Rank> open_;
  v1::BufferSpec last_spec_;

 public:
  const std::string name;
  const int rank;
  const int device;
  const Launch launch;
  const bool shares_gpu;
};

}  // namespace commd
