#pragma once

#include "client/handoff/handoff_kernels.h"

namespace commd::gpu {

/// A thread's packets in one pass of a block over the Transfers of a SmallCopy.
/// All of its loads fly at once, and bypass L1, since the daemon may have written them.
class RegisterCopy {
 public:
  static __device__ int first_pass() { return static_cast<int>(blockIdx.x); }

  __device__ void load(const Transfers& transfers, int pass) {
    for_each(transfers, pass, [](uint4& packet, const Transfer& transfer, int at) {
      packet = __ldcg(reinterpret_cast<const uint4*>(transfer.from + at));
    });
  }

  /// Stores the block's first pass, which has been loaded, and copies its others.
  __device__ void deliver(const Transfers& transfers, int passes) {
#pragma unroll 1
    for (int pass = first_pass(); pass < passes; pass += static_cast<int>(gridDim.x)) {
      if (pass > first_pass()) load(transfers, pass);
      for_each(transfers, pass, [](const uint4& packet, const Transfer& transfer, int at) {
        *reinterpret_cast<uint4*>(transfer.to + at) = packet;
      });
    }
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each(const Transfers& transfers, int pass, Visit visit) {
#pragma unroll
    for (int index = 0; index < SmallCopy::kTransfers; ++index) {
      const Transfer* transfer = transfers.begin() + index;
      if (transfer >= transfers.end() || !transfer->needed()) continue;
#pragma unroll
      for (int i = 0; i < SmallCopy::kPackets; ++i) {
        const int at = pass * SmallCopy::kPassBytes +
                       (i * SmallCopy::kThreads + static_cast<int>(threadIdx.x)) * kPacketBytes;
        if (at < transfer->bytes) visit(packets_[index][i], *transfer, at);
      }
    }
  }

  uint4 packets_[SmallCopy::kTransfers][SmallCopy::kPackets]{};
};

}  // namespace commd::gpu
