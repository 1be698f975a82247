// The kernels that are compiled, in three families that build side by side.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/all_reduce/kernel.cuh"
#include "kernels/core/cuda_launch.h"

namespace commd::gpu {

using Kernel = void (*)(AllReduceArgs);

/// One prologue and epilogue, for every plan. Each array is indexed by whether it is two-shot.
struct KernelSet {
  std::array<Kernel, 2> stream;
  std::array<Kernel, 2> one_packet;
  Kernel two_packets;
  std::array<Kernel, 2> narrow_stream = stream;

  [[nodiscard]] Kernel for_plan(const Plan& plan) const {
    const int two_shot = plan.algorithm == Algorithm::kTwoShot ? 1 : 0;
    const bool narrow = plan.row_packets <= kStreamTilePackets * plan.threads;
    if (plan.only_tile_packets == 0) return (narrow ? narrow_stream : stream).at(two_shot);
    return plan.only_tile_packets == 1 ? one_packet.at(two_shot) : two_packets;
  }

  [[nodiscard]] bool load() const {
    return load_kernels(std::array{stream[0], stream[1], one_packet[0], one_packet[1], two_packets,
                                   narrow_stream[0], narrow_stream[1]});
  }
};

template <class Format>
using AlignedStream = Share<Format, Streamed, kStreamTilePackets, false>;
template <class Format>
using NarrowStream = Share<Format, Streamed, kStreamTilePackets, false, true>;
template <class Format, class Access = Outlined>
using RaggedStream = Share<Format, Access, 1, false>;

template <class Format, template <class> class Prologue, template <class> class Epilogue>
constexpr KernelSet kAligned = {
    {all_reduce_streaming<OneShot, AlignedStream<Format>, Prologue, Epilogue>,
     all_reduce_streaming<TwoShot, AlignedStream<Format>, Prologue, Epilogue>},
    {all_reduce_one_tile<OneShot, Share<Format, Aligned, 1, true>, Prologue, Epilogue>,
     all_reduce_one_tile<TwoShot, Share<Format, Aligned, 1, true>, Prologue, Epilogue>},
    all_reduce_one_tile<OneShot, Share<Format, Aligned, 2, true>, Prologue, Epilogue>};
static_assert(most_tile_packets(Algorithm::kOneShot) == 2 &&
              most_tile_packets(Algorithm::kTwoShot) == 1);

/// The same, and faster for rows of one tile.
template <class Format, template <class> class Prologue, template <class> class Epilogue>
constexpr KernelSet with_narrow(KernelSet wide = kAligned<Format, Prologue, Epilogue>) {
  wide.narrow_stream = {all_reduce_streaming<OneShot, NarrowStream<Format>, Prologue, Epilogue>,
                        all_reduce_streaming<TwoShot, NarrowStream<Format>, Prologue, Epilogue>};
  return wide;
}

template <class Format, class Access, template <class> class Prologue,
          template <class> class Epilogue>
constexpr KernelSet kRagged = {
    {all_reduce_streaming<OneShot, RaggedStream<Format, Access>, Prologue, Epilogue>,
     all_reduce_streaming<TwoShot, RaggedStream<Format, Access>, Prologue, Epilogue>},
    {all_reduce_one_tile<OneShot, Share<Format, Access, 2, true>, Prologue, Epilogue>,
     all_reduce_one_tile<TwoShot, Share<Format, Access, 1, true>, Prologue, Epilogue>},
    all_reduce_one_tile<OneShot, Share<Format, Access, 2, true>, Prologue, Epilogue>};

// A family gives the kernel for a call, and loads all of its own as load_kernels() does. A `usual`
// call has aligned 16-bit rows and weights, and no odd groups. That may differ between ranks, so it
// picks the kernel but never changes the plan.

Kernel fused_kernel(const AllReduceOp& op, const Plan& plan, bool usual);
bool load_fused_kernels();

Kernel exchange_kernel(const AllReduceOp& op, bool usual);
bool load_exchange_kernels();

}  // namespace commd::gpu
