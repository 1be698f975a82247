#include "kernels/router/op.h"

#include "kernels/base/fail.h"

namespace commd {

void validate(const RouterOp& op) {
  require_range("the number of experts", op.experts, 1, kMaxExperts);
  require_range("top_k", op.top_k, 1, std::min(kMaxTopK, op.experts));
  require_range("the number of groups", op.groups, 1, kMaxExpertGroups);
  require_range("kept_groups", op.kept_groups, 1, op.groups);
  if (op.experts % op.groups != 0)
    fail_invalid("{} experts do not make {} equal groups", op.experts, op.groups);
  if (op.top_k > op.experts / op.groups * op.kept_groups) {
    fail_invalid("top_k {} is more than the {} experts in {} groups", op.top_k,
                 op.experts / op.groups * op.kept_groups, op.kept_groups);
  }
}

}  // namespace commd
