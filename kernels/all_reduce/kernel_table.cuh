// The kernels that are compiled, in four families that build side by side.
#pragma once

#include <initializer_list>

#include "kernels/all_reduce/kernel.cuh"
#include "kernels/core/cuda_launch.h"

namespace commd::gpu {

using Kernel = void (*)(AllReduceArgs);

/// One method's kernels, for each kind of plan that it can have.
struct MethodKernels {
  Kernel stream;
  Kernel one_packet;
  Kernel two_packets;
  Kernel narrow_stream;  ///< Optional: faster for rows of one tile.

  [[nodiscard]] Kernel for_plan(const Plan& plan) const {
    if (plan.only_tile_packets > 0) return plan.only_tile_packets == 1 ? one_packet : two_packets;
    const bool narrow = plan.row_packets <= kStreamTilePackets * plan.threads;
    return narrow && narrow_stream != nullptr ? narrow_stream : stream;
  }
};

/// One prologue and epilogue, for every plan.
struct KernelSet {
  MethodKernels one_shot;
  MethodKernels two_shot;
  MethodKernels swap;  ///< Each is optional, and faster than one_shot's at two ranks.

  [[nodiscard]] Kernel for_plan(const Plan& plan) const {
    if (plan.algorithm == Algorithm::kTwoShot) return two_shot.for_plan(plan);
    const Kernel faster = plan.has_one_peer ? swap.for_plan(plan) : nullptr;
    return faster != nullptr ? faster : one_shot.for_plan(plan);
  }

  [[nodiscard]] bool load() const {
    bool early = true;
    for (const MethodKernels& of : {one_shot, two_shot, swap}) {
      for (const Kernel kernel : {of.stream, of.one_packet, of.two_packets, of.narrow_stream})
        early &= kernel == nullptr || load_kernel(reinterpret_cast<const void*>(kernel));
    }
    return early;
  }
};

template <class Format, int kPackets, class Access = Aligned>
using OneTile = ThreadTiles<Format, Access, kPackets, true>;
template <class Format, class Access = Streamed>
using AlignedStream = ThreadTiles<Format, Access, kStreamTilePackets, false>;
template <class Format, class Access = Streamed>
using NarrowStream = ThreadTiles<Format, Access, kStreamTilePackets, false, true>;
template <class Format, class Access = Outlined>
using RaggedStream = ThreadTiles<Format, Access, 1, false>;

template <class Format, template <class> class Prologue, template <class> class Epilogue>
constexpr KernelSet kAligned = {
    {all_reduce_streaming<OneShot, AlignedStream<Format, StreamedTwice>, Prologue, Epilogue>,
     all_reduce_one_tile<OneShot, OneTile<Format, 1>, Prologue, Epilogue>,
     all_reduce_one_tile<OneShot, OneTile<Format, 2>, Prologue, Epilogue>},
    {all_reduce_streaming<TwoShot, AlignedStream<Format>, Prologue, Epilogue>,
     all_reduce_one_tile<TwoShot, OneTile<Format, 1>, Prologue, Epilogue>}};
static_assert(most_tile_packets(Algorithm::kOneShot) == 2 &&
              most_tile_packets(Algorithm::kTwoShot) == 1);

/// The same, and faster for rows of one tile.
template <class Format, template <class> class Prologue, template <class> class Epilogue>
constexpr KernelSet with_narrow(KernelSet wide = kAligned<Format, Prologue, Epilogue>) {
  wide.one_shot.narrow_stream =
      all_reduce_streaming<OneShot, NarrowStream<Format, StreamedTwice>, Prologue, Epilogue>;
  wide.two_shot.narrow_stream =
      all_reduce_streaming<TwoShot, NarrowStream<Format>, Prologue, Epilogue>;
  return wide;
}

/// The same as `general`, and for 16-bit formats faster at two ranks.
template <class Format, template <class> class Epilogue>
constexpr KernelSet with_swap(KernelSet general) {
  if constexpr (Format::kPerWord == 2) {
    general.swap = {nullptr, all_reduce_one_tile<Swap, OneTile<Format, 1>, ReadInput, Epilogue>,
                    all_reduce_one_tile<Swap, OneTile<Format, 2>, ReadInput, Epilogue>,
                    all_reduce_streaming<Swap, NarrowStream<Format>, ReadInput, Epilogue>};
  }
  return general;
}

template <class Format, class Access, template <class> class Prologue,
          template <class> class Epilogue>
constexpr KernelSet kRagged = {
    {all_reduce_streaming<OneShot, RaggedStream<Format, Access>, Prologue, Epilogue>,
     all_reduce_one_tile<OneShot, OneTile<Format, 2, Access>, Prologue, Epilogue>,
     all_reduce_one_tile<OneShot, OneTile<Format, 2, Access>, Prologue, Epilogue>},
    {all_reduce_streaming<TwoShot, RaggedStream<Format, Access>, Prologue, Epilogue>,
     all_reduce_one_tile<TwoShot, OneTile<Format, 1, Access>, Prologue, Epilogue>}};

// A family gives the kernel for a call, and loads all of its own as load_kernels() does. A `usual`
// call has aligned 16-bit rows and weights, and no odd groups. That may differ between ranks, so it
// picks the kernel but never changes the plan.

Kernel fused_kernel(const AllReduceOp& op, const Plan& plan, bool usual);
bool load_fused_kernels();

using InPlaceKernel = void (*)(InPlaceArgs);
/// For a usual call. Null if there is none, and then the rank offers no input.
InPlaceKernel in_place_kernel(const AllReduceOp& op, const Plan& plan);
bool load_in_place_kernels();

Kernel exchange_kernel(const AllReduceOp& op, bool usual);
bool load_exchange_kernels();

}  // namespace commd::gpu
