#pragma once

#include <string>

#include "commd/v1/attach.pb.h"
#include "proto/platform/nccl.h"

namespace commd::daemon {

std::string encode_token(const v1::JoinToken& token);
/// Throws kInvalidArgument.
v1::JoinToken decode_token(const std::string& text);
nccl::UniqueId id_of(const v1::JoinToken& token, int index);

}  // namespace commd::daemon
