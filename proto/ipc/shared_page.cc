#include "proto/ipc/shared_page.h"

#include "kernels/core/host_collective.h"

namespace commd {

bool may_await_daemon(SharedPage& page, const Waiter& waiter, std::uint64_t waited_ns) {
  return host::may_keep_waiting(page.status, Reporter::client(waiter.rank), waiter, waited_ns,
                                [&](int peer, Signature& other) {
                                  return page.mailboxes[peer].has_reached(waiter.operation, other);
                                });
}

}  // namespace commd
