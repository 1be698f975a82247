#include "daemon/executor/executor.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>

#include "kernels/base/fail.h"

namespace commd::daemon {
namespace {

std::unique_ptr<Runner> make_runner([[maybe_unused]] v1::Backend backend) {
#ifdef COMMD_CUDA
  if (backend == v1::BACKEND_CUDA) return make_cuda_runner();
#endif
  return make_host_runner();
}

/// Edge-triggered, so the daemon never reads a descriptor that a worker could make blocking.
void watch(const UniqueFd& epoll, int doorbell) {
  epoll_event event{EPOLLIN | EPOLLET, {}};
  if (epoll_ctl(epoll.get(), EPOLL_CTL_ADD, doorbell, &event) != 0) fail_errno("watch a doorbell");
}

}  // namespace

Executor::Executor(Platform& platform, std::chrono::nanoseconds linger)
    : platform_(platform),
      linger_(linger),
      runner_(make_runner(platform.backend())),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  watch(epoll_, wakeup_.get());
  thread_ = std::jthread([this](const std::stop_token& stop) { dispatch(stop); });
}

Executor::~Executor() {
  thread_.request_stop();
  wake();
}

void Executor::open(std::span<const int> devices) {
  for (const int device : devices) {
    if (device != kNoDevice) runner_->open(device);
  }
}

std::shared_ptr<ServedBuffer> Executor::load(std::shared_ptr<const Storage> storage,
                                             std::string label, GpuShare share, const Shape& shape,
                                             const ServedBuffer* earlier) {
  open(storage->devices());
  const auto paused = pause_devices();
  const std::lock_guard loading(loading_);
  return {new ServedBuffer(platform_, *runner_, std::move(storage), std::move(label), share, shape,
                           earlier, linger_),
          [this](ServedBuffer* buffer) {
            {
              const auto paused_again = pause();
              stop_serving(buffer);
            }
            retire([buffer] { delete buffer; });
          }};
}

bool Executor::hand_over(ServedBuffer* from, ServedBuffer* to,
                         const std::function<bool()>& decide) {
  if (from == nullptr && to == nullptr) return decide();
  const auto paused = pause();
  if (from != nullptr) from->drain();
  if (!decide()) return false;
  stop_serving(from);
  if (to == nullptr) return true;
  try {
    to->start();
    watch(epoll_, to->doorbell());
    buffers_.push_back(to);
    wake();
  } catch (const Error& error) {
    to->give_up(error);
  }
  return true;
}

void Executor::stop_serving(ServedBuffer* buffer) {
  if (std::erase(buffers_, buffer) == 0) return;
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, buffer->doorbell(), nullptr);
  buffer->drain();
}

/// The dispatcher only submits, so this need not hold it up.
void Executor::check_health() {
  if (const std::unique_lock idle(loading_, std::try_to_lock); idle) runner_->check_health();
}

Executor::Pause Executor::pause_devices() {
  DeviceLock::Hold waits = device_lock_.take(DeviceLock::kDeviceWaits);
  return Pause([waits = std::move(waits), paused = std::make_shared<Pause>(pause())] {});
}

void Executor::retire(std::function<void()> free) {
  if (const DeviceLock::Hold waits = device_lock_.try_take(DeviceLock::kDeviceWaits)) {
    const auto paused = pause();
    return free();
  }
  const std::lock_guard lock(retiring_);
  ++unfreed_;
  retired_.push_back(std::move(free));
  has_retired_.notify_one();
}

void Executor::free_retired(const std::stop_token& stop) {
  std::unique_lock lock(retiring_);
  while (has_retired_.wait(lock, stop, [&] { return !retired_.empty(); })) {
    const auto due = std::exchange(retired_, {});
    lock.unlock();
    const auto paused = pause_devices();
    for (const auto& free : due) free();
    unfreed_ -= static_cast<int>(due.size());
    lock.lock();
  }
}

/// Loading kernels and pinning or unmapping memory may wait for running kernels. That is safe only
/// while no operation is half launched, with one rank spinning for another that is not yet queued.
Executor::Pause Executor::pause() {
  ++pausers_;
  mutex_.lock();
  --pausers_;
  while (std::ranges::any_of(buffers_, &ServedBuffer::is_launching)) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  paused_ = true;
  return Pause([this] {
    paused_ = false;
    mutex_.unlock();
  });
}

Executor::Pause Executor::hold_back_shared_gpus() {
  const auto is_half_launched = [](const ServedBuffer* buffer) {
    return buffer->shares_a_gpu() && buffer->is_launching();
  };
  ++holders_;
  ++pausers_;
  // A launch that takes longer is held up already, perhaps by that kernel.
  constexpr int kMostLooks = 2000;
  for (int looks = 0; looks < kMostLooks && !paused_;
       ++looks, std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock && std::ranges::none_of(buffers_, is_half_launched)) break;
  }
  --pausers_;
  return Pause([this] { --holders_; });
}

void Executor::dispatch(const std::stop_token& stop) {
  Clock::time_point spin_until;
  const Polling polling = runner_->polling();
  for (unsigned polls = 1; !stop.stop_requested(); ++polls) {
    while (pausers_ > 0) std::this_thread::yield();
    bool started = false;
    bool must_poll = false;
    {
      const std::lock_guard lock(mutex_);
      for (ServedBuffer* buffer : buffers_) {
        // A post that came while the last one was launching has already rung its doorbell.
        must_poll |= buffer->is_launching() || !runner_->posts_ring_doorbell();
        if (holders_ == 0 || !buffer->shares_a_gpu()) started |= buffer->poll();
      }
    }
    if (started) spin_until = Clock::now() + polling.duration;
    if (started || Clock::now() < spin_until) {
      polling.relax(polls);
      continue;
    }
    // Waking every millisecond takes almost 2% of a core.
    const int nap_ms = Clock::now() < spin_until + std::chrono::seconds(1) ? 1 : 8;
    std::array<epoll_event, 16> events{};
    if (epoll_wait(epoll_.get(), events.data(), events.size(), must_poll ? nap_ms : -1) > 0) {
      spin_until = Clock::now() + polling.duration;
    }
  }
}

void Executor::wake() const { eventfd_write(wakeup_.get(), 1); }

}  // namespace commd::daemon
