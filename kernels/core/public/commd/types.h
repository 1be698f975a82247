#pragma once

#include <cstdint>

namespace commd {

inline constexpr int kMaxRanks = 16;
inline constexpr std::int64_t kMaxHidden = 32768;
inline constexpr std::int64_t kMaxTokens = std::int64_t{1} << 30;

enum class DType : std::uint8_t { kBFloat16, kFloat16, kFloat32 };

/// Both algorithms give the same bits. kAuto picks by the bytes that each would send.
enum class Algorithm : std::uint8_t { kAuto, kOneShot, kTwoShot };

constexpr std::int64_t element_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

}  // namespace commd
