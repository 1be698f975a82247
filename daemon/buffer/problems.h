#pragma once

#include <spdlog/spdlog.h>

#include <map>
#include <string>

namespace commd::daemon {

/// What the daemon is serving without, by topic, for `commctl health`.
class Problems {
 public:
  /// An empty `text` ends the problem. Only its start is logged, since each retry may reword it.
  void note(const std::string& topic, const std::string& text) {
    if (text.empty()) {
      texts_.erase(topic);
    } else if (texts_.insert_or_assign(topic, text).second) {
      spdlog::error("{}", text);
    }
  }
  [[nodiscard]] const std::map<std::string, std::string>& by_topic() const { return texts_; }

 private:
  std::map<std::string, std::string> texts_;
};

}  // namespace commd::daemon
