#include "daemon/executor/persistent/post_template.h"

#include "kernels/all_reduce/plan.h"

namespace commd::daemon {

bool can_linger(const AllReduceOp& op, const Group& group, const GpuShare& share) {
  constexpr int kMostBlocks = 34;  // Enough for 16 tokens.
  if (op.kind > OpKind::kAllReduceRmsNorm || op.has_fused_stages() ||
      op.experts.form != Experts::kNone || op.dtype == DType::kFloat32)
    return false;
  const gpu::Plan plan = gpu::make_plan(op, group, share);
  return plan.only_tile_packets > 0 && plan.block_rows * plan.parts <= kMostBlocks &&
         !gpu::is_ragged(op, plan);
}

PostTemplate template_for(const Post& post, const AllReduceOp& op, const OperandRegions& regions) {
  static_assert(Gate::kPostedWords == Mailbox::kHeaderWords + Post::kShortWords);
  PostTemplate expected{.words = {{post.signature.shape}, {post.signature.call}},
                        .staging = regions.staging.data(),
                        .staging_bytes = std::ssize(regions.staging),
                        .arena_bytes = std::ssize(regions.arena)};
  PostTemplate::Word* words = expected.words + Mailbox::kHeaderWords;
  for (int index = 0; index < Post::kShortWords; ++index) words[index] = {post.words[index]};
  int index = 0;
  for_each_operand(op, [&](const std::byte* /*data*/, const Operand& operand) {
    if (index == kPlainOperands) return;
    words[index].operand_bytes = static_cast<std::uint32_t>(operand.bytes());
    words[index++].is_optional = operand.is_optional();
  });
  return expected;
}

}  // namespace commd::daemon
