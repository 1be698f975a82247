#include "proto/ipc/handoff.h"

#include "proto/ipc/cuda_driver.h"
#include "proto/ipc/handoff_kernels.h"

namespace commd::gpu {
namespace {

std::int64_t bytes_to_copy(const Transfers& transfers) {
  std::int64_t bytes = 0;
  for (const Transfer& transfer : transfers) bytes += transfer.needed() ? transfer.bytes : 0;
  return bytes;
}

}  // namespace

void launch_handoff(const Handoff& handoff, const Group& group, SharedPage* page, Stream stream,
                    Half half) {
  const std::int64_t bytes_in = bytes_to_copy(handoff.inputs);
  const std::int64_t bytes_out = bytes_to_copy(handoff.outputs) + handoff.scales.bytes();
  const bool spin = !handoff.post.wants_wake();
  const HandoffArgs args{handoff,
                         group,
                         page,
                         new_badge(),
                         handoff.post.words_used(),
                         half,
                         is_moe(handoff.post.signature.kind()),
                         spin,
                         spin && bytes_out == 0};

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
