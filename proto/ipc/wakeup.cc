#include "proto/ipc/wakeup.h"

#include <sys/eventfd.h>

#include <algorithm>

#include "kernels/base/fail.h"

namespace commd {

Wakeup::Wakeup() : event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!event_) fail_errno("create an eventfd");
}

void Wakeup::notify() const { eventfd_write(event_.get(), 1); }

bool Wakeup::wait(std::vector<pollfd> watched, std::chrono::milliseconds timeout,
                  const std::stop_token& stop) {
  const std::stop_callback waking(stop, [this] { notify(); });
  watched.push_back({event_.get(), POLLIN, 0});
  poll(watched.data(), watched.size(), static_cast<int>(timeout.count()));
  watched.pop_back();
  eventfd_t ignored = 0;
  eventfd_read(event_.get(), &ignored);
  return std::ranges::any_of(watched, [](const pollfd& each) { return each.revents != 0; });
}

}  // namespace commd
