// Between the control plane's messages and the types inside.
#pragma once

#include <grpcpp/support/status.h>

#include <algorithm>
#include <optional>
#include <string_view>

#include "commd/error.h"
#include "commd/types.h"
#include "commd/v1/attach.pb.h"

namespace commd {

inline constexpr std::string_view kDefaultNamespace = "default";

/// Trailing metadata that tells an error of the daemon's from one that gRPC has made up.
inline constexpr const char* kOwnErrorKey = "commd-error";

grpc::StatusCode status_code(ErrorCode code);
ErrorCode error_code(int status_code);

v1::DType to_proto(DType dtype);
DType from_proto(v1::DType dtype);

v1::Role to_proto(Role role);
Role from_proto(v1::Role role);

/// The sizes of either kind of buffer.
struct Shape {
  std::int64_t max_tokens = 0;
  std::int64_t hidden = 0;
  DType dtype = DType::kBFloat16;
  bool moe = false;
  int num_experts = 0;
  int top_k = 0;
  Role role = Role::kMixed;
  std::optional<std::int64_t> one_shot_max_bytes{};  ///< Only for all-reduce.
  bool elastic = false;
  bool mask_lost = false;
  bool shared_arenas = false;
  bool multicast = false;  ///< Only for all-reduce.

  /// With those of the NewSizes that are given.
  [[nodiscard]] Shape resized(const auto& sizes) const {
    Shape next = *this;
    next.max_tokens = sizes.max_tokens.value_or(max_tokens);
    next.hidden = sizes.hidden.value_or(hidden);
    next.dtype = sizes.dtype.value_or(dtype);
    next.num_experts = sizes.num_experts.value_or(num_experts);
    next.top_k = sizes.top_k.value_or(top_k);
    next.role = sizes.role.value_or(role);
    return next;
  }
  [[nodiscard]] std::int64_t row_bytes() const { return hidden * element_bytes(dtype); }
  /// Whether a call means the same under both, however much room there is for it.
  [[nodiscard]] bool is_like(const Shape& other) const {
    return moe == other.moe && dtype == other.dtype && num_experts == other.num_experts;
  }
};

Shape shape_of(const v1::BufferSpec& spec);
void set_shape(v1::BufferSpec& spec, const Shape& shape);

inline int count_nodes(const v1::BufferSpec& spec) { return std::max(spec.nodes(), 1); }
/// Over all nodes.
inline int count_ranks(const v1::BufferSpec& spec) { return count_nodes(spec) * spec.world_size(); }
/// Whether its traffic goes over NCCL.
inline bool is_relayed(const v1::BufferSpec& spec) {
  return spec.nodes() > 1 || spec.no_peer_access();
}
inline int first_rank_of(const v1::Membership& group) {
  return group.node() * group.spec().world_size();
}
/// Takes the spec's world size for that of all `nodes`. Throws unless it divides among them.
void spread_over(v1::BufferSpec& spec, int nodes);

/// With `auto` launch.
v1::BufferSpec to_proto(int world_size, const Shape& shape,
                        std::optional<std::int64_t> arena_bytes);

/// "auto", "daemon" or "inline".
std::string_view name_of(v1::Launch launch);
v1::Launch parse_launch(std::string_view text);

inline std::string backend_name(v1::Backend backend) {
  return backend == v1::BACKEND_CUDA ? "cuda" : "host";
}
/// "ready"
std::string state_name(v1::BufferState state);

/// "4 ranks, 2048 x 7168 bfloat16", and for MoE ", top 8 of 256 experts, mixed"
std::string summarise(const v1::BufferSpec& spec);

inline std::int64_t total_bytes(const v1::MemoryUse& memory) {
  return memory.protocol_bytes() + memory.staging_bytes() + memory.arena_bytes();
}

}  // namespace commd
