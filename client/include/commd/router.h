// Choosing experts for tokens. Routers need no daemon: they run where `logits` is, on a GPU in
// `stream`. They throw kInvalidArgument for a wrong dtype, device or shape. Include commd/commd.h.
#pragma once

#include <optional>

#include "commd/buffer.h"

namespace commd {

/// Experts are chosen best first, and ties go to the lower id. Ids are valid and distinct whatever
/// the logits.
struct RouterOperands {
  Tensor logits;                 ///< [tokens, experts], float32.
  std::optional<Tensor> bias{};  ///< A float32 vector. It affects the choice but not the weights.
  Tensor topk_idx;               ///< [tokens, top_k], int32 or int64.
  Tensor topk_weights;           ///< Likewise, float32.
  std::optional<Tensor> dense_weights{};  ///< Like `logits`, with 0 where not chosen.
  bool normalise = true;                  ///< Divides a token's weights by their sum.
};

/// Equal runs of experts. Each scores the sum of its two best, and only the best `kept` are used.
struct ExpertGroups {
  int count = 1;
  int kept = 1;
  float scale = 1;  ///< Multiplies the weights.
};

/// Swaps each chosen expert for one of its replicas, by a draw that depends only on the token's
/// place in the batch. All are int32.
struct Replicas {
  Tensor ids;                     ///< [experts, most replicas]
  Tensor counts;                  ///< A vector. A count that is out of range gives the id -2.
  std::optional<Tensor> loads{};  ///< A vector that rises by 1 each time that an expert is chosen.
};

/// The top k of softmax(logits) + bias.
COMMD_API void route_softmax(const RouterOperands& operands,
                             const std::optional<Replicas>& replicas = {}, void* stream = nullptr);

/// The top k of sigmoid(logits) + bias within the best groups (noaux_tc).
COMMD_API void route_grouped(const RouterOperands& operands, const ExpertGroups& groups,
                             const std::optional<Replicas>& replicas = {}, void* stream = nullptr);

}  // namespace commd
