// Workers that want to enter a running group: to replace a rank, or to join an elastic buffer.
#pragma once

#include "daemon/registry/buffer_table.h"

namespace commd::daemon {

/// While an earlier group holds the buffer, waits for it to leave, or for a reset to let the worker
/// in. In the second case it returns with Worker::group set.
void await_place(Services& services, Lock& lock, const BufferTable& buffers,
                 const std::shared_ptr<Worker>& worker);

}  // namespace commd::daemon
