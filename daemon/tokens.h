#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace commd::daemon {

/// Random, single-use tokens that stand for file descriptors. Thread-safe.
class Tokens {
 public:
  struct Fds {
    std::vector<int> numbers;
    std::shared_ptr<const void> owner;
  };

  /// The token can be redeemed for as long as the result is held.
  std::shared_ptr<const std::string> issue(Fds fds);
  /// Empty unless `token` is valid.
  Fds redeem(const std::string& token);

 private:
  std::mutex mutex_;
  std::map<std::string, Fds> issued_;
};

}  // namespace commd::daemon
