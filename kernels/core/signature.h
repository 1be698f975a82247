#pragma once

#include <cstdint>

#include "commd/types.h"
#include "kernels/base/portable.h"

namespace commd {

enum class OpKind : std::uint8_t {
  kAllReduce,
  kAllReduceRmsNorm,
  kBarrier,
  kAllReduceSandwich,
  kAllGather,
  kAllGatherSandwich,
  kReduceScatter,
  kDispatch,
  kCombine,
  kCountRows,    ///< A dispatch that stops once the counts are known.
  kBalance,      ///< Plans a dispatch that gives every rank as many rows.
  kPrefetch,     ///< Copies the weights of experts that such a plan lends to the rank.
  kMoeBarrier,   ///< Decides whether a call is retried. It is never posted.
  kCountTokens,  ///< Local, and so never numbered or posted.
};

constexpr bool is_moe(OpKind kind) { return kind >= OpKind::kDispatch; }
/// Whether each token belongs to one rank, as in a gather or a scatter.
constexpr bool is_split(OpKind kind) {
  return kind == OpKind::kAllGather || kind == OpKind::kAllGatherSandwich ||
         kind == OpKind::kReduceScatter;
}
/// Whether the call is about which rank computes an expert, and so moves no tokens.
constexpr bool lends_experts(OpKind kind) {
  return kind == OpKind::kBalance || kind == OpKind::kPrefetch;
}

/// Whose weights a combine applies. A dispatch has kGiven if it carries any.
enum class Weighting : std::uint8_t { kNone, kGiven, kDispatched };

/// What the ranks of an MoE call agree on, in place of a token count and an algorithm.
struct Routing {
  int experts;
  int top_k;
  Layout layout;
  Quantisation quantisation;
  Weighting weighting;
};

/// The optional stages of an all-reduce. Only a sandwich has the last three.
struct Stages {
  bool finalize;
  NormQuantisation quantisation;
  bool post_norm;
  bool scaled;
  bool next_norm;
};

/// 48 bits of payload under the low 16 bits of an operation number. Each word proves its own
/// freshness, so a message of several needs no fence. Sixteen bits are enough because every such
/// word is rewritten long before its tag comes round again.
struct Tagged {
  static constexpr int kPayloadBits = 48;

  static COMMD_HOST_DEVICE std::uint64_t make(std::uint64_t operation, std::uint64_t payload) {
    return (operation << kPayloadBits) | payload;
  }
  static COMMD_HOST_DEVICE std::uint64_t payload(std::uint64_t word) {
    return word & ((std::uint64_t{1} << kPayloadBits) - 1);
  }
  /// How many operations `word` is ahead of `operation`, across wraps; negative if behind.
  static COMMD_HOST_DEVICE int lead(std::uint64_t word, std::uint64_t operation) {
    return static_cast<std::int16_t>((word >> kPayloadBits) - operation);
  }
};

/// All that ranks must agree on for one call, in two Tagged payloads.
struct Signature {
  std::uint64_t shape;
  std::uint64_t call;

  /// `grid` stands for the launch geometry, and has 20 bits.
  static Signature make(OpKind kind, DType dtype, Algorithm algorithm, std::int64_t tokens,
                        std::int64_t hidden, std::uint32_t grid) {
    const auto bits = [](auto field, int at) { return static_cast<std::uint64_t>(field) << at; };
    return {bits(tokens, 16) | bits(hidden, 0),
            bits(grid, 28) | bits(algorithm, 24) | bits(dtype, 16) | bits(kind, 8)};
  }

  static Signature make(OpKind kind, DType dtype, const Routing& routing, std::int64_t hidden,
                        std::uint32_t grid) {
    const int packed = routing.experts | routing.top_k << 12 |
                       static_cast<int>(routing.quantisation) << 18 |
                       static_cast<int>(routing.weighting) << 22;
    return make(kind, dtype, static_cast<Algorithm>(routing.layout), packed, hidden, grid);
  }

  [[nodiscard]] Signature with(Stages stages) const {
    const auto bits = [](auto field, int at) { return static_cast<std::uint64_t>(field) << at; };
    return {shape, call | bits(stages.quantisation, 21) | bits(stages.finalize, 20) |
                       bits(stages.next_norm, 14) | bits(stages.scaled, 13) |
                       bits(stages.post_norm, 12)};
  }

  /// A rank that refused a call which its peers made is out of step, whatever it calls next.
  [[nodiscard]] COMMD_HOST_DEVICE Signature after_rejections(std::uint8_t count) const {
    return {shape, call | count};
  }

  [[nodiscard]] std::int64_t tokens() const { return static_cast<std::uint32_t>(shape >> 16); }
  [[nodiscard]] std::int64_t hidden() const { return static_cast<std::uint16_t>(shape); }
  [[nodiscard]] COMMD_HOST_DEVICE std::uint8_t rejections() const { return call & 0xFF; }
  [[nodiscard]] OpKind kind() const { return static_cast<OpKind>((call >> 8) & 0xF); }
  [[nodiscard]] DType dtype() const { return static_cast<DType>((call >> 16) & 0xF); }
  [[nodiscard]] Stages stages() const {
    const auto has = [this](int bit) { return (call >> bit & 1) != 0; };
    return {has(20), static_cast<NormQuantisation>(call >> 21 & 7), has(12), has(13), has(14)};
  }
  [[nodiscard]] Algorithm algorithm() const { return static_cast<Algorithm>((call >> 24) & 0xF); }
  [[nodiscard]] std::uint32_t grid() const { return (call >> 28) & 0xFFFFF; }
  [[nodiscard]] Routing routing() const {
    const auto packed = static_cast<int>(tokens() & 0xFFFFFF);
    return {packed & 0xFFF, packed >> 12 & 0x3F, static_cast<Layout>(algorithm()),
            static_cast<Quantisation>(packed >> 18 & 0xF), static_cast<Weighting>(packed >> 22)};
  }

  COMMD_HOST_DEVICE bool operator==(const Signature& other) const {
    return shape == other.shape && call == other.call;
  }
};

/// A Signature in memory that another rank writes.
struct alignas(16) Header {
  std::uint64_t shape;
  std::uint64_t call;

  COMMD_HOST_DEVICE void write(std::uint64_t operation, Signature signature) {
    store_sys(shape, Tagged::make(operation, signature.shape));
    store_sys(call, Tagged::make(operation, signature.call));
  }

  [[nodiscard]] COMMD_HOST_DEVICE Header copy() const { return {load_sys(shape), load_sys(call)}; }

  /// Of a copy(): whether it is the whole header of `operation`.
  COMMD_HOST_DEVICE bool is_of(std::uint64_t operation, Signature& signature) const {
    signature = {Tagged::payload(shape), Tagged::payload(call)};
    return Tagged::lead(shape, operation) == 0 && Tagged::lead(call, operation) == 0;
  }

  /// False until the whole header of `operation` is there.
  COMMD_HOST_DEVICE bool read(std::uint64_t operation, Signature& signature) const {
    return copy().is_of(operation, signature);
  }
};

}  // namespace commd
