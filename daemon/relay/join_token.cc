#include "daemon/relay/join_token.h"

#include <absl/strings/escaping.h>

#include <algorithm>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd::daemon {
namespace {

constexpr std::string_view kTokenPrefix = "commd1-";

}  // namespace

std::string encode_token(const v1::JoinToken& token) {
  const std::string bytes = token.SerializeAsString();
  return std::string(kTokenPrefix) + absl::BytesToHexString(bytes) +
         fmt::format("{:016x}", digest(bytes));
}

v1::JoinToken decode_token(const std::string& text) {
  constexpr std::size_t kDigestLetters = 16;
  v1::JoinToken token;
  const std::size_t frame = kTokenPrefix.size() + kDigestLetters;
  const bool sound =
      text.size() > frame &&
      token.ParseFromString(
          absl::HexStringToBytes(text.substr(kTokenPrefix.size(), text.size() - frame))) &&
      encode_token(token) == text &&
      (address_of(token).sin6_family == AF_INET || address_of(token).sin6_family == AF_INET6);
  if (!sound) fail_invalid("the join token is not one that a daemon made, or was not copied whole");
  return token;
}

sockaddr_in6 address_of(const v1::JoinToken& token) {
  sockaddr_in6 address{};
  token.address().copy(reinterpret_cast<char*>(&address), sizeof address);
  return address;
}

}  // namespace commd::daemon
