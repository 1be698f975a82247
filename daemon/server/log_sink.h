#pragma once

#include <spdlog/sinks/base_sink.h>

#include <condition_variable>
#include <mutex>
#include <string>

namespace commd::daemon {

/// Writes to standard error from a thread of its own, so that a reader who stalls stops nothing
/// else. While the reader keeps up, a line is out before its caller goes on, and so outlives a
/// crash.
class LogSink final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  /// It is never destroyed, since its thread may be blocked for ever.
  static std::shared_ptr<LogSink> get();

 private:
  LogSink();
  void sink_it_(const spdlog::details::log_msg& message) override;
  void flush_() override {}
  void append(const spdlog::details::log_msg& message);
  [[noreturn]] void write_lines();

  std::mutex backlog_mutex_;
  std::condition_variable changed_;
  std::string backlog_;
  bool writing_ = false;
  std::int64_t dropped_lines_ = 0;
};

}  // namespace commd::daemon
