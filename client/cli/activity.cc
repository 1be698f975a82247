#include "client/cli/activity.h"

#include <fmt/core.h>
#include <unistd.h>

#include <chrono>

#include "client/cli/screen.h"
#include "kernels/base/sleep.h"

namespace commd::cli {

Activity::Activity(std::string doing) {
  if (!is_terminal(STDERR_FILENO)) return;
  thread_ = std::jthread([doing = std::move(doing)](const std::stop_token& stop) {
    using namespace std::chrono_literals;
    const auto start = std::chrono::steady_clock::now();
    const auto show = [](const std::string& text) {
      static_cast<void>(std::fputs(fmt::format("\r{}\x1b[K", text).c_str(), stderr));
    };
    if (!sleep_unless_stopped(stop, 500ms)) return;
    do {
      const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
      show(fmt::format("{}... {:.1f} s", doing, took.count())
               .substr(0, terminal_size(STDERR_FILENO).columns - 1));
    } while (sleep_unless_stopped(stop, 100ms));
    show("");
  });
}

}  // namespace commd::cli
