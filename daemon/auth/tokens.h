#pragma once

#include <sys/types.h>

#include <chrono>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "kernels/base/clock.h"
#include "kernels/base/unique_fd.h"

namespace commd::daemon {

/// What a token entitles one user to.
struct Claim {
  uid_t uid = 0;
  std::vector<int> fds;  ///< For the worker.
  std::shared_ptr<const void> owner_of_fds;
  std::size_t wanted = 0;  ///< How many descriptors the worker must hand back.
  std::promise<std::vector<UniqueFd>> handed_back{};
};

/// Random, single-use, short-lived tokens. Thread-safe.
class Tokens {
 public:
  using Token = std::shared_ptr<const std::string>;

  explicit Tokens(std::chrono::milliseconds life = std::chrono::seconds(30)) : life_(life) {}

  /// Dropping the result withdraws the token.
  Token issue(Claim claim);
  /// Null unless `token` is valid, and was issued to `uid`.
  std::unique_ptr<Claim> redeem(const std::string& token, uid_t uid);

 private:
  struct Issued {
    std::unique_ptr<Claim> claim;
    Clock::time_point expires;
  };

  std::chrono::milliseconds life_;
  std::mutex mutex_;
  std::map<std::string, Issued> issued_;
};

}  // namespace commd::daemon
