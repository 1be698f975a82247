#include "commd/router.h"

#include "client/ops/operands.h"
#include "kernels/base/fail.h"
#include "kernels/router/op.h"

#ifdef COMMD_CUDA
#include "kernels/router/cuda.h"
#include "proto/platform/cuda_driver.h"
#endif

namespace commd {
namespace {

using client::checked_size;

void route(RouterOp op, const RouterOperands& operands, const std::optional<Replicas>& replicas,
           [[maybe_unused]] void* stream) {
  const int device = operands.logits.device;
  const auto data = [&]<class T>(T*& to, const char* name, const std::optional<Tensor>& tensor,
                                 std::initializer_list<DType> dtypes, std::int64_t rows,
                                 std::int64_t columns) {
    if (tensor)
      to = reinterpret_cast<T*>(
          client::checked_data(name, *tensor, device, dtypes, rows, columns, "logits"));
  };
  op.normalise = operands.normalise;
  op.wide_ids = operands.topk_idx.dtype == DType::kInt64;
  op.tokens = checked_size("token count", operands.logits.tokens, 0, kMaxTokens);
  op.experts = checked_size("the number of experts", operands.logits.hidden, 1, kMaxExperts);
  op.top_k = checked_size("top_k", operands.topk_idx.hidden, 1, kMaxTopK);
  data(op.logits, "logits", operands.logits, {DType::kFloat32}, op.tokens, op.experts);
  data(op.bias, "bias", operands.bias, {DType::kFloat32}, 1, op.experts);
  data(op.ids, "topk_idx", operands.topk_idx, {DType::kInt32, DType::kInt64}, op.tokens, op.top_k);
  data(op.weights, "topk_weights", operands.topk_weights, {DType::kFloat32}, op.tokens, op.top_k);
  data(op.dense_weights, "dense_weights", operands.dense_weights, {DType::kFloat32}, op.tokens,
       op.experts);
  if (replicas) {
    op.most_replicas = checked_size("the width of replicas", replicas->ids.hidden, 1, kMaxExperts);
    data(op.replicas, "replicas", replicas->ids, {DType::kInt32}, op.experts, op.most_replicas);
    data(op.replica_counts, "replica_counts", replicas->counts, {DType::kInt32}, 1, op.experts);
    data(op.loads, "loads", replicas->loads, {DType::kInt32}, 1, op.experts);
  }
  validate(op);
  if (device == kHostDevice) return host::route(op);
#ifdef COMMD_CUDA
  const gpu::DeviceScope scope(device);
  gpu::launch_router(op, static_cast<gpu::Stream>(stream));
#else
  fail(ErrorCode::kUnavailable, "logits is on a GPU, and commd was built without CUDA");
#endif
}

}  // namespace

void route_softmax(const RouterOperands& operands, const std::optional<Replicas>& replicas,
                   void* stream) {
  route({}, operands, replicas, stream);
}

void route_grouped(const RouterOperands& operands, const ExpertGroups& groups,
                   const std::optional<Replicas>& replicas, void* stream) {
  route(
      {.grouped = true, .groups = groups.count, .kept_groups = groups.kept, .scale = groups.scale},
      operands, replicas, stream);
}

}  // namespace commd
