#pragma once

#include <cstdint>

namespace commd {

inline constexpr int kMaxRanks = 16;   ///< On a node.
inline constexpr int kMaxWorld = 512;  ///< Over all nodes.
/// Nodes, or ranks if their GPUs have no peer access.
inline constexpr int kMaxIslands = 64;
inline constexpr std::int64_t kMaxHidden = 32768;
inline constexpr std::int64_t kMaxTokens = std::int64_t{1} << 30;

inline constexpr int kMaxRankTokens = 1 << 23;  ///< Of one rank, in a gather or a scatter.
inline constexpr int kMaxSmBudget = 65535;

inline constexpr int kMaxExperts = 2048;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxMoeTokens = 65536;           ///< On each rank.
inline constexpr std::int64_t kMaxChoices = 1 << 20;  ///< Tokens times top-k, on each rank.
inline constexpr std::int64_t kMaxWorldChoices = kMaxRanks * kMaxChoices;
inline constexpr int kMaxExtras = 4;
inline constexpr int kMaxExpertSlots = 256;  ///< For the weights of borrowed experts.

/// Sums take the first three. kByte stands for anything that is only carried, FP8 for one.
enum class DType : std::uint8_t { kBFloat16, kFloat16, kFloat32, kInt32, kInt64, kByte };

/// Both algorithms give the same bits. kAuto picks by the size of the tensor.
enum class Algorithm : std::uint8_t { kAuto, kOneShot, kTwoShot };

/// What an MoE buffer is sized for. Any role runs any call that fits.
enum class Role : std::uint8_t { kMixed, kPrefill, kDecode };

/// Where dispatch puts the rows that a rank receives, with R ranks, M tokens at most on each, and L
/// experts here. Within every run, rows are in order of source rank and then of token.
enum class Layout : std::uint8_t {
  kFlat,       ///< A row for each token that has an expert here.
  kBatched,    ///< [L, R * M]: a run for each expert.
  kGrouped,    ///< A run for each expert, back to back but for alignment.
  kRankMajor,  ///< [R, M]: a run for each source rank.
};

/// How dispatch turns 16-bit rows into narrower ones. A value is its code times its scale.
enum class Quantisation : std::uint8_t {
  kNone,
  kFp8Block,       ///< E4M3, with a float32 scale for each 128 values.
  kFp8BlockPow2,   ///< The same, with the scale rounded up to a power of two.
  kFp8BlockUe8m0,  ///< That power as a byte, four to an int32.
  kFp8Token,       ///< A float32 scale for each row. A factor caps the row's largest magnitude.
  kFp8Tensor,      ///< The sender's one scale, repeated for each row. A factor is that scale.
  kMxFp8,          ///< E4M3, with an exponent byte for each 32 values.
  kNvFp4,          ///< E2M1, with an E4M3 scale for each 16 values, which the factor divides.
  kFp8ByExpert,    ///< E4M3 of 448 * factor[expert] * x, with no scales.
  kInt8ByExpert,   ///< Likewise with 127, rounding halves away from zero.
};

/// How an all-reduce narrows the output of its norm. A value is its code times its scale.
enum class NormQuantisation : std::uint8_t {
  kNone,
  kFp8Static,  ///< E4M3. The factor is the scale.
  kFp8Token,   ///< E4M3, with a float32 scale for each row.
  kFp8Group,   ///< E4M3, with an exponent byte for each group of values.
  kNvFp4,      ///< E2M1, with an E4M3 scale for each 16 values, which the factor divides.
};

/// Where the scale byte of token m and group k lies, with K groups to a token and Q = ceil(K / 4).
enum class ScaleLayout : std::uint8_t {
  kLinear,      ///< m * K + k
  kTiled128x4,  ///< 512 * (m / 128 * Q + k / 4) + 16 * (m % 32) + 4 * (m % 128 / 32) + k % 4
  kTiled8x4,    ///< 32 * (m / 8 * Q + k / 4) + 4 * (m % 8) + k % 4
  kPacked,      ///< 4 * (k / 4 * P + m) + k % 4, where P is the token count rounded up to 4
};

constexpr bool is_half(DType dtype) { return dtype <= DType::kFloat16; }
constexpr bool is_float(DType dtype) { return dtype <= DType::kFloat32; }

constexpr std::int64_t element_bytes(DType dtype) {
  if (is_half(dtype)) return 2;
  if (is_float(dtype) || dtype == DType::kInt32) return 4;
  return dtype == DType::kInt64 ? 8 : 1;
}

}  // namespace commd
