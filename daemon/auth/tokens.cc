#include "daemon/auth/tokens.h"

#include <sys/random.h>

#include "kernels/base/fail.h"
#include "proto/ipc/fd_passing.h"

namespace commd::daemon {

Tokens::Token Tokens::issue(Claim claim) {
  std::string token(kTokenBytes, '\0');
  if (getrandom(token.data(), token.size(), 0) != std::ssize(token)) fail_errno("make a token");
  {
    const std::lock_guard lock(mutex_);
    issued_.emplace(token, Issued{std::make_unique<Claim>(std::move(claim)), Clock::now() + life_});
  }
  return {new std::string(token), [this](const std::string* withdrawn) {
            const std::unique_ptr<const std::string> owned(withdrawn);
            const std::lock_guard lock(mutex_);
            issued_.erase(*owned);
          }};
}

std::unique_ptr<Claim> Tokens::redeem(const std::string& token, uid_t uid) {
  const std::lock_guard lock(mutex_);
  const auto found = issued_.find(token);
  if (found == issued_.end() || found->second.claim->uid != uid) return nullptr;
  Issued issued = std::move(issued_.extract(found).mapped());
  return Clock::now() < issued.expires ? std::move(issued.claim) : nullptr;
}

}  // namespace commd::daemon
