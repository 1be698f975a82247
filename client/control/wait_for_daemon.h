#pragma once

#include <chrono>

#include "client/control/connection.h"
#include "commd/commd.h"

namespace commd::client {

/// The daemon's account of itself, waiting as `options` say for one that is starting. Each try
/// allows it `timeout` to answer.
v1::ListDevicesResponse wait_for_daemon(
    const ClientOptions& options,
    std::chrono::milliseconds timeout = Connection::kTimeout<v1::ListDevicesRequest>);

}  // namespace commd::client
