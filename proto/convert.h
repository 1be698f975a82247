// Between the control plane's messages and the types inside.
#pragma once

#include <grpcpp/support/status.h>

#include <optional>
#include <string_view>

#include "commd/error.h"
#include "commd/types.h"
#include "commd/v1/buffer.pb.h"

namespace commd {

inline constexpr std::string_view kDefaultNamespace = "default";

grpc::StatusCode status_code(ErrorCode code);
ErrorCode error_code(int status_code);

v1::DType to_proto(DType dtype);
DType from_proto(v1::DType dtype);

/// With `auto` launch.
v1::BufferSpec to_proto(int world_size, std::int64_t max_tokens, std::int64_t hidden, DType dtype,
                        std::optional<std::int64_t> arena_bytes);

/// "auto", "daemon" or "inline".
std::string_view name_of(v1::Launch launch);
v1::Launch parse_launch(std::string_view text);

/// "ready"
std::string state_name(v1::BufferState state);

/// "4 ranks, 2048 x 7168 bfloat16"
std::string summarise(const v1::BufferSpec& spec);

inline std::int64_t total_bytes(const v1::MemoryUse& memory) {
  return memory.protocol_bytes() + memory.staging_bytes() + memory.arena_bytes();
}

}  // namespace commd
