#include "client/control/wait_for_daemon.h"

#include <thread>

#include "client/process/log.h"
#include "kernels/base/fail.h"
#include "kernels/base/interruption.h"
#include "kernels/base/text.h"

namespace commd::client {

v1::ListDevicesResponse wait_for_daemon(const ClientOptions& options,
                                        std::chrono::milliseconds timeout) {
  using namespace std::chrono_literals;
  const std::chrono::duration<double> wait(options.wait_s.value_or(0));
  const Interruption interruption(options.while_waiting);
  const auto start = std::chrono::steady_clock::now();
  for (bool logged = false;; std::this_thread::sleep_for(50ms)) {
    try {
      return Connection(options.socket).call(&Connection::Stub::ListDevices, {}, timeout);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kUnavailable || wait == 0s || was_forked_after_connecting())
        throw;
      const auto waited = std::chrono::steady_clock::now() - start;
      if (waited >= wait) fail(error.code(), "after {:g} s, {}", wait.count(), error.what());
      if (waited >= 1s && !std::exchange(logged, true)) {
        log(fmt::format("waiting up to {:g} s for a daemon at {}", wait.count(),
                        quote(options.socket)));
      }
    }
    Interruption::check();
  }
}

}  // namespace commd::client
