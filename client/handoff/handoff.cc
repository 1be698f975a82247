#include "client/handoff/handoff.h"

#include <algorithm>

#include "client/handoff/handoff_kernels.h"
#include "proto/platform/cuda_driver.h"

namespace commd::gpu {
namespace {

std::int64_t bytes_to_copy(const Transfers& transfers) {
  std::int64_t bytes = 0;
  for (const Transfer& transfer : transfers) bytes += transfer.needed() ? transfer.bytes : 0;
  return bytes;
}

/// 0 if there is nothing to copy, or it is no SmallCopy.
int small_passes(const Transfers& transfers, int most_blocks) {
  std::int64_t passes = 0;
  for (const Transfer& transfer : transfers) {
    if (!transfer.needed()) continue;
    const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(transfer.from) |
                                reinterpret_cast<std::uintptr_t>(transfer.to) | transfer.bytes;
    if (bits % kPacketBytes != 0 || &transfer - transfers.begin() >= SmallCopy::kTransfers)
      return 0;
    passes = std::max(passes, ceil_div<std::int64_t>(transfer.bytes, SmallCopy::kPassBytes));
  }
  return passes <= most_blocks * SmallCopy::kMostPasses ? static_cast<int>(passes) : 0;
}

/// An MoE call is left out, since it has halves and rows that are not in use.
SmallCopy plan_small_copy(const Handoff& handoff) {
  if (is_moe(handoff.post.signature.kind())) return {};
  const bool copies_out = !handoff.post.wants_wake() && handoff.scales.bytes() == 0;
  const int most = handoff.post.wants_wake() ? 1 : handoff.most_blocks;
  const int in = handoff.finalizing.tokens > 0 ? 0 : small_passes(handoff.inputs, most);
  const int out = copies_out ? small_passes(handoff.outputs, most) : 0;
  return {std::clamp(std::max(in, out), 1, most), in, out};
}

}  // namespace

void launch_handoff(const Handoff& handoff, const Group& group, SharedPage* page, Stream stream,
                    Half half) {
  const SmallCopy small = plan_small_copy(handoff);
  const std::int64_t bytes_in = small.passes_in > 0 ? 0 : bytes_to_copy(handoff.inputs);
  const std::int64_t bytes_out =
      small.passes_out > 0 ? 0 : bytes_to_copy(handoff.outputs) + handoff.scales.bytes();
  const bool spin = !handoff.post.wants_wake();
  const HandoffArgs args{handoff,
                         group,
                         page,
                         new_launch_id(),
                         handoff.post.words_used(),
                         half,
                         is_moe(handoff.post.signature.kind()),
                         spin,
                         spin && bytes_out == 0,
                         small};

  if (handoff.finalizing.tokens > 0) {
    launch_finalize_in(args, stream);
  } else if (bytes_in > 0 && half != Half::kReceive) {
    launch_stage_in(args, bytes_in, stream);
  }
  launch_post(args, stream);
  if (half == Half::kSend) return;
  if (!spin) {
    // Without MPS, a spinning kernel would hold the GPU for a whole time slice.
    const auto wake = reinterpret_cast<CUdeviceptr>(&page->mailboxes[group.rank].wake);
    check(driver().cuStreamWaitValue32(stream, wake, 1, CU_STREAM_WAIT_VALUE_EQ),
          "wait for the daemon");
  }
  if (!args.post_finishes) launch_finish(args, bytes_out, stream);
}

}  // namespace commd::gpu
