// Names and numbers as users read and write them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "kernels/base/enum_names.h"

namespace commd {

/// Users' choices are taken in any letter case.
std::string lower_case(std::string_view text);
/// Takes "bfloat16" or "bf16", and likewise for the others.
DType parse_dtype(std::string_view text);
Role parse_role(std::string_view text);

/// "62.0 MiB"
std::string human_bytes(std::int64_t bytes);

/// Takes "1048576", "512MiB", "512Mi" or "1.5 GB". KB and K are 1000 bytes; KiB and Ki are 1024.
std::int64_t parse_bytes(std::string_view text);

/// FNV-1a, and so the same in every build.
std::uint64_t digest(std::string_view bytes);

/// `text` with all but printable ASCII escaped.
std::string plain(std::string_view text);

/// `text` in quotes, cut short and plain.
std::string quote(std::string_view text);

}  // namespace commd
