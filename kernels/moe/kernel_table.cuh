// The instances of the MoE kernel, and which one a call takes.
#pragma once

#include <array>

#include "kernels/moe/balance.cuh"
#include "kernels/moe/combine.cuh"
#include "kernels/moe/dispatch.cuh"
#include "kernels/moe/kernel.cuh"
#include "kernels/moe/prefetch.cuh"
#include "kernels/moe/push/combine.cuh"
#include "kernels/moe/push/dispatch.cuh"

namespace commd::gpu {

template <class Format, class Rows>
constexpr auto kCombine = exchange<Combine<Format, Rows>, PushCombine<Format, Rows>>;

/// In the order of DType.
template <class Rows>
constexpr std::array kCombines{kCombine<BFloat16, Rows>, kCombine<Float16, Rows>,
                               kCombine<Float32, Rows>};

/// Indexed by whether the call is long.
template <Quantisation kFormat>
constexpr std::array kDispatches{exchange<Dispatch<WholePackets, FixedWire<kFormat>, false>,
                                          PushDispatch<WholePackets, FixedWire<kFormat>>>,
                                 exchange<Dispatch<WholePackets, FixedWire<kFormat>, true>>};
inline constexpr std::array kAnyDispatch{
    exchange<Dispatch<AnyBytes, AnyWire>, PushDispatch<AnyBytes, AnyWire>>};

/// In the order of OpKind.
inline constexpr std::array kWithoutTokens{exchange<Balance>, exchange<Prefetch>,
                                           exchange<Barrier>};

/// This may differ between ranks, so it picks the kernel but never changes the plan.
inline bool has_whole_packets(const MoeOp& op) {
  auto bits = static_cast<std::uintptr_t>(op.input_bytes(0) | op.output_bytes(0));
  const auto add = [&](int operand) { bits |= reinterpret_cast<std::uintptr_t>(op.at[operand]); };
  for (const int operand : {MoeOp::kInput, MoeOp::kOutput}) add(operand);
  for (int bias = 1; op.kind == OpKind::kCombine && bias <= 2; ++bias) add(MoeOp::kInput + bias);
  return bits % kPacketBytes == 0;
}

inline bool has_whole_side_words(const MoeOp& op) {
  std::uintptr_t bits = 0;
  for (int plane = 1; plane < kMaxPlanes; ++plane) {
    bits |= op.output_bytes(plane) |
            reinterpret_cast<std::uintptr_t>(op.at[MoeOp::kInput + plane]) |
            reinterpret_cast<std::uintptr_t>(op.at[MoeOp::kOutput + plane]);
  }
  return bits % 4 == 0;
}

inline auto kernel_for(const MoeOp& op, const MoePlan& plan) {
  if (op.kind >= OpKind::kBalance)
    return kWithoutTokens.at(static_cast<int>(op.kind) - static_cast<int>(OpKind::kBalance));
  const bool whole = has_whole_packets(op);
  if (op.kind == OpKind::kCombine)
    return (whole ? kCombines<WholePackets> : kCombines<AnyBytes>).at(static_cast<int>(op.dtype));
  const int length = plan.is_short(op.tokens) || plan.push.own_ways != 0 ? 0 : 1;
  if (length == 0 && !has_whole_side_words(op)) return kAnyDispatch[0];
  if (whole && op.quantisation == Quantisation::kNone)
    return kDispatches<Quantisation::kNone>.at(length);
  const bool common =
      whole && op.quantisation == Quantisation::kFp8Block && op.dtype == DType::kBFloat16;
  return common ? kDispatches<Quantisation::kFp8Block>.at(length) : kAnyDispatch[0];
}

}  // namespace commd::gpu
