#pragma once

#include <mutex>
#include <shared_mutex>

#include "client/api/rank.h"
#include "client/process/fork_safety.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd {
namespace client {

/// Marks a buffer that this thread is inside. JoinOptions::while_waiting may try to use it again,
/// as a Python signal handler does, and would wait for its own locks.
class InCall {
 public:
  explicit InCall(const void* buffer) : buffer_(buffer), outer_(std::exchange(innermost, this)) {}
  ~InCall() { innermost = outer_; }
  InCall(const InCall&) = delete;
  InCall& operator=(const InCall&) = delete;

  static bool of(const void* buffer) {
    const InCall* call = innermost;
    while (call != nullptr && call->buffer_ != buffer) call = call->outer_;
    return call != nullptr;
  }

 private:
  static inline thread_local const InCall* innermost = nullptr;
  const void* buffer_;
  const InCall* outer_;
};

}  // namespace client

/// A Rank, until it is closed. It has none during a checkpoint, and a new one afterwards.
class Buffer::Impl {
 public:
  explicit Impl(const client::AttachParameters& parameters);

  /// Calls `use(rank)` unless the buffer is closed. close() and JoinOptions::while_waiting can end
  /// its waits.
  template <class Use>
  auto with_rank(Use use) const {
    require_usable();
    const DeferredClose deferred{*this};
    const std::shared_lock lock(mutex_);
    const client::InCall marked(this);
    if (!open_) fail_without_rank();
    const Interruption interruption([this] { poll(0); });
    // An interruption is the cause of any error, and must not be lost if the call ends well.
    try {
      if constexpr (std::is_void_v<std::invoke_result_t<Use, client::Rank&>>) {
        std::invoke(use, *open_);
        Interruption::rethrow();
      } else {
        auto result = std::invoke(use, *open_);
        Interruption::rethrow();
        return result;
      }
    } catch (const Error&) {
      Interruption::rethrow();
      throw;
    }
  }

  [[nodiscard]] v1::BufferSpec spec() const;
  [[nodiscard]] bool is_open() const;
  [[nodiscard]] bool is_detached() const;
  void checkpoint_prepare() const;
  void checkpoint_restore(const RestoreOptions& restore) const;
  /// If this returns false, the buffer is still open and must not be destroyed.
  bool close() const noexcept;

 private:
  /// Carries out a close() that `while_waiting` asked for from within a call.
  struct DeferredClose {
    const Impl& buffer;
    ~DeferredClose() {
      if (buffer.close_deferred_) buffer.close();
    }
  };

  void require_usable() const;
  [[noreturn]] void fail_without_rank() const;
  /// Calls `change()` while no other thread can close, detach or restore the buffer. close() and
  /// JoinOptions::while_waiting can end its waits.
  template <class Change>
  void change_life(Change change) const;
  /// Throws to end a wait. `own_closers` is 1 for the wait of close() itself.
  void ask_caller(int own_closers) const;
  /// Also wakes the rank's watchdog, and so needs a lock.
  void poll(int own_closers) const;
  bool close_alone() const;
  [[nodiscard]] bool in_forked_child() const { return client::fork_generation() != generation_; }

  unsigned generation_ = client::fork_generation();
  mutable std::timed_mutex life_mutex_;  // Held, before the next, to replace open_ or checkpoint_.
  mutable std::shared_timed_mutex mutex_;
  mutable std::atomic<int> closers_ = 0;
  mutable std::atomic<bool> close_deferred_ = false;
  const ClientOptions client_;
  const Backend backend_;
  const v1::BufferSpec first_spec_;
  const JoinOptions options_;
  mutable std::unique_ptr<client::Rank> open_;
  mutable std::optional<client::Checkpoint> checkpoint_;
  mutable v1::BufferSpec last_spec_;

 public:
  const std::string name;
  const int rank;
  const int device;
  const Launch launch;
  const bool shares_gpu;
  const double join_timeout_s;
};

}  // namespace commd
