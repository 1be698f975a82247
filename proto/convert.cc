#include "proto/convert.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd {
namespace {

// Where a code appears twice, the first row is the one that is sent.
constexpr auto kCodes = std::to_array<std::pair<ErrorCode, grpc::StatusCode>>({
    {ErrorCode::kInvalidArgument, grpc::INVALID_ARGUMENT},
    {ErrorCode::kNotFound, grpc::NOT_FOUND},
    {ErrorCode::kConflict, grpc::FAILED_PRECONDITION},
    {ErrorCode::kUnavailable, grpc::UNAVAILABLE},
    {ErrorCode::kUnavailable, grpc::CANCELLED},
    {ErrorCode::kOutOfMemory, grpc::RESOURCE_EXHAUSTED},
    {ErrorCode::kTimeout, grpc::DEADLINE_EXCEEDED},
    {ErrorCode::kMismatch, grpc::ALREADY_EXISTS},
    {ErrorCode::kAborted, grpc::ABORTED},
    {ErrorCode::kPermissionDenied, grpc::PERMISSION_DENIED},
});

}  // namespace

grpc::StatusCode status_code(ErrorCode code) {
  for (const auto& [error, status] : kCodes) {
    if (error == code) return status;
  }
  return grpc::INTERNAL;
}

ErrorCode error_code(int status_code) {
  for (const auto& [error, status] : kCodes) {
    if (status == status_code) return error;
  }
  return ErrorCode::kInternal;
}

v1::DType to_proto(DType dtype) { return static_cast<v1::DType>(static_cast<int>(dtype) + 1); }

DType from_proto(v1::DType dtype) {
  if (dtype == v1::D_TYPE_UNSPECIFIED || !v1::DType_IsValid(dtype)) {
    fail_invalid("dtype {} is not bfloat16, float16 or float32", static_cast<int>(dtype));
  }
  return static_cast<DType>(dtype - 1);
}

v1::Role to_proto(Role role) { return static_cast<v1::Role>(static_cast<int>(role) + 1); }

Role from_proto(v1::Role role) {
  if (!v1::Role_IsValid(role))
    fail_invalid("role {} is not mixed, prefill or decode", static_cast<int>(role));
  return role == v1::ROLE_UNSPECIFIED ? Role::kMixed : static_cast<Role>(role - 1);
}

Shape shape_of(const v1::BufferSpec& spec) {
  const v1::AllReduceSpec& sum = spec.all_reduce();
  if (!spec.has_moe()) {
    Shape shape{sum.max_tokens(), sum.hidden(), from_proto(sum.dtype())};
    if (sum.has_one_shot_max_bytes()) shape.one_shot_max_bytes = sum.one_shot_max_bytes();
    shape.multicast = sum.multicast();
    return shape;
  }
  const v1::MoeSpec& moe = spec.moe();
  return {moe.max_tokens(),  moe.hidden(),    from_proto(moe.dtype()), true,
          moe.num_experts(), moe.top_k(),     from_proto(moe.role()),  std::nullopt,
          moe.elastic(),     moe.mask_lost(), moe.shared_arenas()};
}

void set_shape(v1::BufferSpec& spec, const Shape& shape) {
  const auto set_common = [&](auto& kind) {
    kind.set_max_tokens(shape.max_tokens);
    kind.set_hidden(shape.hidden);
    kind.set_dtype(to_proto(shape.dtype));
  };
  if (!shape.moe) {
    if (shape.elastic || shape.mask_lost || shape.shared_arenas)
      fail_invalid("only an MoE buffer can be elastic, mask lost ranks or share its arenas");
    v1::AllReduceSpec& sum = *spec.mutable_all_reduce();
    sum.set_multicast(shape.multicast);
    sum.clear_one_shot_max_bytes();
    if (shape.one_shot_max_bytes) sum.set_one_shot_max_bytes(*shape.one_shot_max_bytes);
    return set_common(sum);
  }
  if (shape.one_shot_max_bytes || shape.multicast)
    fail_invalid("{} is not for an MoE buffer",
                 shape.multicast ? "multicast" : "one_shot_max_bytes");
  v1::MoeSpec& moe = *spec.mutable_moe();
  set_common(moe);
  moe.set_num_experts(shape.num_experts);
  moe.set_top_k(shape.top_k);
  moe.set_elastic(shape.elastic || shape.mask_lost);
  moe.set_mask_lost(shape.mask_lost);
  moe.set_shared_arenas(shape.shared_arenas);
  // An unspecified role stays so, or a resize to the same sizes would count as a change.
  if (from_proto(moe.role()) != shape.role) moe.set_role(to_proto(shape.role));
}

v1::BufferSpec to_proto(int world_size, const Shape& shape,
                        std::optional<std::int64_t> arena_bytes) {
  v1::BufferSpec spec;
  spec.set_world_size(world_size);
  if (arena_bytes) spec.set_arena_bytes(*arena_bytes);
  if (shape.moe) spec.mutable_moe()->set_role(v1::ROLE_MIXED);
  set_shape(spec, shape);
  return spec;
}

void spread_over(v1::BufferSpec& spec, int nodes) {
  require_range("nodes", nodes, 1, kMaxIslands);
  if (nodes == 1) return;
  if (spec.world_size() < nodes || spec.world_size() % nodes != 0)
    fail_invalid("{} ranks do not divide evenly among {} nodes", spec.world_size(), nodes);
  spec.set_world_size(spec.world_size() / nodes);
  spec.set_nodes(nodes);
}

std::string_view name_of(v1::Launch launch) {
  if (launch == v1::LAUNCH_DAEMON) return "daemon";
  return launch == v1::LAUNCH_INLINE ? "inline" : "auto";
}

v1::Launch parse_launch(std::string_view text) {
  for (const v1::Launch launch : {v1::LAUNCH_UNSPECIFIED, v1::LAUNCH_DAEMON, v1::LAUNCH_INLINE}) {
    if (lower_case(text) == name_of(launch)) return launch;
  }
  fail_invalid("launch {} is not auto, daemon or inline", quote(text));
}

std::string state_name(v1::BufferState state) {
  const std::string name = v1::BufferState_Name(state);
  return lower_case(name.substr(name.rfind('_') + 1));
}

std::string summarise(const v1::BufferSpec& spec) {
  const Shape shape = shape_of(spec);
  std::string text = fmt::format("{} rank{}", count_ranks(spec), count_ranks(spec) == 1 ? "" : "s");
  if (spec.nodes() > 1) text += fmt::format(" on {} nodes", spec.nodes());
  text += fmt::format(", {} x {} {}", shape.max_tokens, shape.hidden, name_of(shape.dtype));
  if (shape.moe)
    text += fmt::format(", top {} of {} experts, {}", shape.top_k, shape.num_experts,
                        name_of(shape.role));
  if (shape.elastic) text += shape.mask_lost ? ", elastic, masks lost ranks" : ", elastic";
  if (shape.multicast) text += ", multicast";
  if (shape.shared_arenas) text += ", shared arenas";
  return text;
}

}  // namespace commd
