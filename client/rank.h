#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "client/change_request.h"
#include "client/keeper.h"
#include "client/operands.h"

namespace commd::client {

/// An open buffer as one rank's calls see it. Its errors name the buffer. Thread-safe.
class Rank {
 public:
  explicit Rank(const AttachParameters& parameters);

  /// `make_op(expected)` gives the call's valid operation, or throws.
  template <class MakeOp>
  void call(void* stream, MakeOp make_op) {
    const std::lock_guard lock(launch_mutex_);
    check();
    const auto fits = [&](const Capacity& capacity) {
      try {
        return launcher().fits(make_op(Expected{capacity.dtype, device_}), capacity);
      } catch (const Error&) {
        return true;
      }
    };
    const Turnstile::Pass pass =
        launcher().is_capturing(stream) ? turnstile_.admit_capture() : turnstile_.admit_call(fits);
    require_awake(pass.capacity);
    AllReduceOp op;
    try {
      op = make_op(Expected{pass.capacity.dtype, device_});
    } catch (const Error& error) {
      launcher().reject(stream);
      throw blame(error);
    }
    run(op, pass.capacity, stream);
  }

  void reject_call(void* stream);
  std::shared_ptr<std::byte> allocate(std::int64_t bytes);
  void check() const;
  void set_timeout(double timeout_s) const;

  void resize(const NewSizes& sizes);
  void suspend();
  void resume();
  void reset();

  /// Waits for the process's GPU work. False if it cannot, because a graph is being captured.
  bool drain() { return launcher().drain(); }
  /// After drain(), and before the destructor. Otherwise the rank counts as lost.
  void leave();

  [[nodiscard]] AllReduceSpec spec();
  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] Launch launch() const {
    return memory().is_inline() ? Launch::kInline : Launch::kDaemon;
  }

 private:
  [[nodiscard]] Launcher& launcher() const { return *attachment_.launcher; }
  [[nodiscard]] RankMemory& memory() const { return *attachment_.memory; }
  [[nodiscard]] Error blame(const Error& error) const;
  void require_awake(const Capacity& capacity);
  void run(const AllReduceOp& op, const Capacity& capacity, void* stream);
  void finish_own_work(const char* request);
  Requester requester(std::uint64_t timeout_ns);
  Requester requester();

  Attachment attachment_;
  const int device_;
  const std::uint64_t group_id_;
  const std::function<void()> while_waiting_;
  std::mutex launch_mutex_;
  Turnstile turnstile_;
  std::unique_ptr<Watchdog> watchdog_;
  std::unique_ptr<Keeper> keeper_;
};

}  // namespace commd::client
