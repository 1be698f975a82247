// The names of the public enums' values, as users read and write them.
#pragma once

#include <array>
#include <string_view>

#include "commd/types.h"

namespace commd {

template <class... Names>
constexpr std::array<std::string_view, sizeof...(Names)> name_list(Names... names) {
  return {names...};
}

/// In the order of the enum's values.
template <class Enum>
inline constexpr auto kEnumNames = name_list();

template <>
inline constexpr auto kEnumNames<DType> =
    name_list("bfloat16", "float16", "float32", "int32", "int64", "bytes");
template <>
inline constexpr auto kEnumNames<Algorithm> = name_list("auto", "one_shot", "two_shot");
template <>
inline constexpr auto kEnumNames<Role> = name_list("mixed", "prefill", "decode");
template <>
inline constexpr auto kEnumNames<Layout> = name_list("flat", "batched", "grouped", "rank_major");
template <>
inline constexpr auto kEnumNames<Quantisation> =
    name_list("none", "fp8_block", "fp8_block_pow2", "fp8_block_ue8m0", "fp8_token", "fp8_tensor",
              "mxfp8", "nvfp4", "fp8_by_expert", "int8_by_expert");
template <>
inline constexpr auto kEnumNames<NormQuantisation> =
    name_list("none", "fp8_static", "fp8_token", "fp8_group", "nvfp4");
template <>
inline constexpr auto kEnumNames<ScaleLayout> = name_list("linear", "128x4", "8x4", "packed");

template <class Enum>
concept NamedEnum = !kEnumNames<Enum>.empty();

/// A value that came through shared memory may be anything.
template <NamedEnum Enum>
constexpr bool is_known(Enum value) {
  return static_cast<std::size_t>(value) < kEnumNames<Enum>.size();
}

template <NamedEnum Enum>
constexpr std::string_view name_of(Enum value) {
  return is_known(value) ? kEnumNames<Enum>[static_cast<std::size_t>(value)] : "an unknown value";
}

}  // namespace commd
