#include "daemon/server/logging.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/spdlog.h>

#include "daemon/server/log_sink.h"
#include "kernels/base/text.h"

namespace commd::daemon {
namespace {

/// The message as printable ASCII, whatever a client put in it.
class PlainMessage final : public spdlog::custom_flag_formatter {
 public:
  explicit PlainMessage(bool json) : json_(json) {}

  void format(const spdlog::details::log_msg& message, const std::tm& /*time*/,
              spdlog::memory_buf_t& line) override {
    for (const char letter : plain({message.payload.data(), message.payload.size()})) {
      if (json_ && (letter == '"' || letter == '\\')) line.push_back('\\');
      line.push_back(letter);
    }
  }

  [[nodiscard]] std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<PlainMessage>(json_);
  }

 private:
  bool json_;
};

}  // namespace

void set_up_logging(const std::string& format, const std::string& level) {
  const bool json = format == "json";
  auto formatter = std::make_unique<spdlog::pattern_formatter>(spdlog::pattern_time_type::utc);
  formatter->add_flag<PlainMessage>('*', json).set_pattern(
      json ? R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","message":"%*"})"
           : "%Y-%m-%dT%H:%M:%S.%eZ %l: %*");
  auto logger = std::make_shared<spdlog::logger>("commd", LogSink::get());
  logger->set_formatter(std::move(formatter));
  logger->set_level(spdlog::level::from_str(level));
  spdlog::set_default_logger(std::move(logger));
}

}  // namespace commd::daemon
