#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>

namespace commd::daemon {

/// Messages on their way to a client, so that the registry never waits for one. Thread-safe.
template <class Message>
class Outbox {
 public:
  /// `on_push` is for a reader that does not wait in pop().
  explicit Outbox(std::function<void()> on_push = {}) : on_push_(std::move(on_push)) {}

  void push(Message message) {
    {
      const std::lock_guard lock(mutex_);
      if (!closed_) messages_.push_back(std::move(message));
      changed_.notify_all();
    }
    if (on_push_) on_push_();
  }

  /// Drops what is waiting, and all that comes later.
  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    messages_.clear();
    changed_.notify_all();
  }

  [[nodiscard]] bool is_closed() {
    const std::lock_guard lock(mutex_);
    return closed_;
  }

  /// Empty if it is closed, or if nothing comes in time.
  std::optional<Message> pop(std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    if (timeout.count() > 0)
      changed_.wait_for(lock, timeout, [&] { return closed_ || !messages_.empty(); });
    if (messages_.empty()) return std::nullopt;
    Message message = std::move(messages_.front());
    messages_.pop_front();
    return message;
  }

 private:
  const std::function<void()> on_push_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Message> messages_;
  bool closed_ = false;
};

}  // namespace commd::daemon
