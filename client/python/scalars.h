// From Python's numbers and strings to libcommd's. These throw an error that names the argument.
#pragma once

#include <algorithm>
#include <span>

#include "client/python/binding.h"
#include "kernels/base/enum_names.h"

namespace commd {

template <>
inline constexpr auto kEnumNames<Backend> = name_list("host", "cuda");
template <>
inline constexpr auto kEnumNames<Launch> = name_list("auto", "daemon", "inline");
template <>
inline constexpr auto kEnumNames<OnFault> = name_list("raise", "exit");

namespace python {

inline float real(const char* name, nanobind::handle value) {
  if (PyFloat_CheckExact(value.ptr())) return nanobind::cast<float>(value);
  return nanobind::cast<float>(
      nanobind::module_::import_("commd._arguments").attr("real")(name, value));
}

/// The value that has that name, among the `count` from `first`.
template <NamedEnum Enum>
Enum choice(const char* name, nanobind::handle value, std::size_t first = 0,
            std::size_t count = std::dynamic_extent) {
  const auto names = std::span<const std::string_view>(kEnumNames<Enum>).subspan(first, count);
  std::string_view text;
  auto index = names.size();
  if (nanobind::try_cast(value, text)) index = std::ranges::find(names, text) - names.begin();
  if (index == names.size()) {
    index = nanobind::cast<std::size_t>(
        nanobind::module_::import_("commd._arguments")
            .attr("choice")(name, value, std::vector(names.begin(), names.end())));
  }
  return static_cast<Enum>(first + index);
}

template <NamedEnum Enum>
std::optional<Enum> optional_choice(const char* name, nanobind::handle value) {
  return value.is_none() ? std::nullopt : std::optional(choice<Enum>(name, value));
}

inline DType float_dtype(nanobind::handle value) {
  return choice<DType>("dtype", value, 0, static_cast<std::size_t>(DType::kFloat32) + 1);
}

}  // namespace python
}  // namespace commd
