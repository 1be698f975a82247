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
      encode_token(token) == text && std::ranges::all_of(token.ids(), [](const std::string& id) {
        return id.size() == sizeof(nccl::UniqueId);
      });
  if (!sound) fail_invalid("the join token is not one that a daemon made, or was not copied whole");
  return token;
}

nccl::UniqueId id_of(const v1::JoinToken& token, int index) {
  nccl::UniqueId id{};
  std::ranges::copy(token.ids(index), id.bytes.begin());
  return id;
}

}  // namespace commd::daemon
