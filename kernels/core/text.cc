#include "kernels/core/text.h"

#include <array>
#include <bit>

#include "kernels/core/fail.h"

namespace commd {

std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat16:
      return "float16";
    case DType::kFloat32:
      return "float32";
  }
  return "an unknown dtype";
}

std::string_view name_of(Algorithm algorithm) {
  switch (algorithm) {
    case Algorithm::kAuto:
      return "auto";
    case Algorithm::kOneShot:
      return "one_shot";
    case Algorithm::kTwoShot:
      return "two_shot";
  }
  return "an unknown algorithm";
}

std::string_view name_of(OpKind kind) {
  switch (kind) {
    case OpKind::kAllReduce:
      return "all_reduce";
    case OpKind::kAllReduceRmsNorm:
      return "all_reduce_rmsnorm";
  }
  return "an unknown operation";
}

DType parse_dtype(std::string_view text) {
  if (text == "bfloat16" || text == "bf16") return DType::kBFloat16;
  if (text == "float16" || text == "fp16") return DType::kFloat16;
  if (text == "float32" || text == "fp32") return DType::kFloat32;
  fail(ErrorCode::kInvalidArgument, "dtype {} is not bfloat16, float16 or float32", quote(text));
}

Algorithm parse_algorithm(std::string_view text) {
  for (const Algorithm algorithm : {Algorithm::kAuto, Algorithm::kOneShot, Algorithm::kTwoShot}) {
    if (text == name_of(algorithm)) return algorithm;
  }
  fail(ErrorCode::kInvalidArgument, "algorithm {} is not auto, one_shot or two_shot", quote(text));
}

std::string human_bytes(std::int64_t bytes) {
  if (bytes < kKiB) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / kKiB;
  std::size_t unit = 0;
  for (; value >= kKiB && unit + 1 < kUnits.size(); ++unit) value /= kKiB;
  return fmt::format("{:.1f} {}", value, kUnits.at(unit));
}

std::string name_ranks(RankSet ranks, const StatusPage* status) {
  std::string text = std::popcount(ranks) == 1 ? "rank" : "ranks";
  const char* separator = " ";
  for (int rank = 0; rank < kMaxRanks; ++rank) {
    if ((ranks >> rank & 1) == 0) continue;
    text += fmt::format("{}{}", separator, rank);
    if (status != nullptr) text += fmt::format(" (pid {})", load_shared(status->ranks[rank].pid));
    separator = ", ";
  }
  return text;
}

std::string quote(std::string_view text) {
  constexpr std::size_t kMaxLength = 200;
  std::string quoted = "\"";
  for (const char letter : text.substr(0, kMaxLength)) {
    const bool printable = letter >= ' ' && letter <= '~';
    quoted += printable ? std::string(1, letter)
                        : fmt::format("\\x{:02x}", static_cast<unsigned char>(letter));
  }
  return quoted + (text.size() > kMaxLength ? "...\"" : "\"");
}

}  // namespace commd
