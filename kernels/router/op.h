#pragma once

#include <cstdint>

#include "commd/types.h"

namespace commd {

inline constexpr int kMaxExpertGroups = 32;

/// Chooses experts for each row of `logits`, best first. Ties go to the lower id.
///
///   softmax:  p = softmax(logits). The top_k of p + bias are chosen, and weigh p.
///   grouped:  p = sigmoid(logits). A group scores the sum of its two best p + bias, and the top_k
///             finite p + bias in the best `kept_groups` are chosen. They weigh p * scale.
struct RouterOp {
  bool grouped = false;
  bool normalise = false;  ///< Divides the chosen p by their sum.
  bool wide_ids = true;
  int tokens = 0;
  int experts = 0;
  int top_k = 0;
  int groups = 1;
  int kept_groups = 1;
  float scale = 1;
  const float* logits = nullptr;
  const float* bias = nullptr;  ///< Optional.
  void* ids = nullptr;
  float* weights = nullptr;
  float* dense_weights = nullptr;  ///< Optional: [tokens, experts], 0 where not chosen.

  // Optional: each chosen expert is swapped for one of its replicas.
  const std::int32_t* replicas = nullptr;  ///< [experts, most_replicas]
  const std::int32_t* replica_counts = nullptr;
  int most_replicas = 0;
  std::int32_t* loads = nullptr;  ///< Optional: rises by 1 each time that its expert is chosen.
};

/// Throws kInvalidArgument unless the kernels can run `op`, given operands of the stated sizes.
void validate(const RouterOp& op);

namespace host {
void route(const RouterOp& op);
}

}  // namespace commd
