#include "kernels/base/text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

#include "kernels/base/fail.h"
#include "kernels/base/portable.h"

namespace commd {

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lower;
}

Role parse_role(std::string_view text) {
  for (const Role role : {Role::kMixed, Role::kPrefill, Role::kDecode}) {
    if (lower_case(text) == name_of(role)) return role;
  }
  fail_invalid("role {} is not mixed, prefill or decode", quote(text));
}

DType parse_dtype(std::string_view text) {
  const std::string name = lower_case(text);
  if (name == "bfloat16" || name == "bf16") return DType::kBFloat16;
  if (name == "float16" || name == "fp16") return DType::kFloat16;
  if (name == "float32" || name == "fp32") return DType::kFloat32;
  fail_invalid("dtype {} is not bfloat16, float16 or float32", quote(text));
}

std::string human_bytes(std::int64_t bytes) {
  if (bytes < kKiB) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / kKiB;
  std::size_t unit = 0;
  for (; value >= kKiB && unit + 1 < kUnits.size(); ++unit) value /= kKiB;
  return fmt::format("{:.1f} {}", value, kUnits.at(unit));
}

std::int64_t parse_bytes(std::string_view text) {
  constexpr std::string_view kPrefixes = "kmgt";
  constexpr long double kTooMany = 0x1p62L;
  const std::size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  long double count = 0;
  const auto [end, error] =
      std::from_chars(text.begin(), text.begin() + digits, count, std::chars_format::fixed);
  std::string unit = lower_case(text.substr(digits));
  std::erase(unit, ' ');
  if (unit.ends_with('b')) unit.pop_back();
  const bool binary = unit.size() == 2 && unit.back() == 'i';
  if (binary) unit.pop_back();
  const std::size_t power = unit.empty() ? 0 : kPrefixes.find(unit.front()) + 1;
  count *= std::pow(binary ? 1024.0L : 1000.0L, power);
  if (error != std::errc() || end != text.begin() + digits || unit.size() > 1 ||
      (power == 0 && (!unit.empty() || text.find('.') != std::string_view::npos))) {
    fail_invalid("{} is not a size such as 1048576, 512MiB, 512Mi or 1.5 GB", quote(text));
  }
  if (count >= kTooMany) fail_invalid("{} is too large", quote(text));
  return std::llround(count);
}

std::uint64_t digest(std::string_view bytes) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  return hash;
}

std::string plain(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    const bool printable = letter >= ' ' && letter <= '~';
    escaped += printable ? std::string(1, letter)
                         : fmt::format("\\x{:02x}", static_cast<unsigned char>(letter));
  }
  return escaped;
}

std::string quote(std::string_view text) {
  constexpr std::size_t kMaxLength = 200;
  return fmt::format("\"{}{}\"", plain(text.substr(0, kMaxLength)),
                     text.size() > kMaxLength ? "..." : "");
}

}  // namespace commd
