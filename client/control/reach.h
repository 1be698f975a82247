#pragma once

#include <chrono>

#include "client/control/connection.h"
#include "commd/commd.h"

namespace commd::client {

/// The daemon's account of itself, waiting as `options` say for one that is starting. Each try
/// allows it `patience` to answer.
v1::ListDevicesResponse reach_daemon(
    const ClientOptions& options,
    std::chrono::milliseconds patience = Connection::kPatience<v1::ListDevicesRequest>);

}  // namespace commd::client
