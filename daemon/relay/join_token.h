#pragma once

#include <netinet/in.h>

#include <string>

#include "commd/v1/nodes.pb.h"

namespace commd::daemon {

std::string encode_token(const v1::JoinToken& token);
/// Throws kInvalidArgument.
v1::JoinToken decode_token(const std::string& text);
/// It may be of either family. Both have the family and the port in the same place.
sockaddr_in6 address_of(const v1::JoinToken& token);

}  // namespace commd::daemon
