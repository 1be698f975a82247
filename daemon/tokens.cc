#include "daemon/tokens.h"

#include <sys/random.h>

#include "kernels/core/fail.h"
#include "proto/ipc/sockets.h"

namespace commd::daemon {

std::shared_ptr<const std::string> Tokens::issue(Fds fds) {
  std::string token(kTokenBytes, '\0');
  if (getrandom(token.data(), token.size(), 0) != std::ssize(token)) fail_errno("make a token");
  {
    const std::lock_guard lock(mutex_);
    issued_.emplace(token, std::move(fds));
  }
  return {new std::string(token), [this](const std::string* expired) {
            redeem(*expired);
            delete expired;
          }};
}

Tokens::Fds Tokens::redeem(const std::string& token) {
  const std::lock_guard lock(mutex_);
  auto node = issued_.extract(token);
  return node ? std::move(node.mapped()) : Fds{};
}

}  // namespace commd::daemon
