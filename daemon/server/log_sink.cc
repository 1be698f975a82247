#include "daemon/server/log_sink.h"

#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <thread>
#include <utility>

namespace commd::daemon {

std::shared_ptr<LogSink> LogSink::get() {
  static auto* const sink = new std::shared_ptr<LogSink>(new LogSink);
  return *sink;
}

LogSink::LogSink() {
  std::thread([this] { write_lines(); }).detach();
}

void LogSink::sink_it_(const spdlog::details::log_msg& message) {
  constexpr std::size_t kMaxBacklogBytes = 1 << 20;
  constexpr std::chrono::milliseconds kTimeout{100};
  std::unique_lock lock(backlog_mutex_);
  if (backlog_.size() > kMaxBacklogBytes) {
    ++dropped_lines_;
    return;
  }
  const auto is_idle = [&] { return backlog_.empty() && !writing_; };
  const bool keeps_up = is_idle();
  if (dropped_lines_ > 0) {
    append({"", spdlog::level::warn,
            fmt::format("{} lines of this log were dropped, since nothing read it",
                        std::exchange(dropped_lines_, 0))});
  }
  append(message);
  changed_.notify_all();
  if (keeps_up) changed_.wait_for(lock, kTimeout, is_idle);
}

void LogSink::append(const spdlog::details::log_msg& message) {
  spdlog::memory_buf_t line;
  formatter_->format(message, line);
  backlog_.append(line.data(), line.size());
}

void LogSink::write_lines() {
  std::unique_lock lock(backlog_mutex_);
  while (true) {
    changed_.wait(lock, [&] { return !backlog_.empty(); });
    const std::string text = std::exchange(backlog_, {});
    writing_ = true;
    lock.unlock();
    for (std::string_view rest = text; !rest.empty();) {
      pollfd writable{STDERR_FILENO, POLLOUT, 0};
      poll(&writable, 1, -1);
      const ssize_t written = write(STDERR_FILENO, rest.data(), rest.size());
      if (written < 0 && errno != EAGAIN && errno != EINTR) break;
      rest.remove_prefix(std::max<ssize_t>(written, 0));
    }
    lock.lock();
    writing_ = false;
    changed_.notify_all();
  }
}

}  // namespace commd::daemon
