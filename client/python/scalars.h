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

template <class T>
inline constexpr bool kIsOptional = false;
template <class T>
inline constexpr bool kIsOptional<std::optional<T>> = true;

/// Calls a function of commd._arguments, which converts a value or says what is wrong with it.
template <class T, class... Args>
T checked(const char* function, Args&&... args) {
  return nanobind::cast<T>(
      nanobind::module_::import_("commd._arguments").attr(function)(std::forward<Args>(args)...));
}

/// The value that has that name, among the `count` from `first`.
template <NamedEnum Enum>
Enum choice(const char* name, nanobind::handle value, std::size_t first = 0,
            std::size_t count = std::dynamic_extent) {
  const auto names = std::span<const std::string_view>(kEnumNames<Enum>).subspan(first, count);
  std::string_view text;
  std::size_t index = nanobind::try_cast(value, text)
                          ? std::ranges::find(names, text) - names.begin()
                          : names.size();
  if (index == names.size())
    index = checked<std::size_t>("choice", name, value, std::vector(names.begin(), names.end()));
  return static_cast<Enum>(first + index);
}

/// A DType here is one of the three of floats, and may be any framework's.
template <class T>
T scalar(const char* name, nanobind::handle value) {
  if constexpr (kIsOptional<T>) {
    return value.is_none() ? T() : scalar<typename T::value_type>(name, value);
  } else if constexpr (std::is_same_v<T, bool>) {
    return static_cast<bool>(nanobind::bool_(value));
  } else if constexpr (std::is_same_v<T, DType>) {
    return choice<T>(name, checked<nanobind::str>("dtype_name", value), 0,
                     static_cast<std::size_t>(DType::kFloat32) + 1);
  } else if constexpr (NamedEnum<T>) {
    return choice<T>(name, value);
  } else if constexpr (std::is_arithmetic_v<T>) {
    using Exact = std::conditional_t<std::is_integral_v<T>, T, double>;
    if (Exact plain{}; nanobind::try_cast(value, plain, false)) return static_cast<T>(plain);
    return std::is_integral_v<T> ? checked<T>("integer", name, value, 8 * sizeof(T))
                                 : checked<T>("real", name, value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    return checked<T>("text", name, value);
  } else {
    return std::is_same_v<T, std::vector<int>> ? checked<T>("integers", name, value, 32)
                                               : checked<T>("uids", name, value);
  }
}

/// Fills each field from the item of that name, if `given` has one.
template <class T, class... Rest>
void read_items(const Keywords& given, const char* name, T& field, Rest&&... rest) {
  if (given.contains(name)) field = scalar<T>(name, given[name]);
  if constexpr (sizeof...(rest) > 0) read_items(given, std::forward<Rest>(rest)...);
}

/// The CallOptions or MoeOptions that every operation has.
template <class Options>
Options common_options(std::uintptr_t stream, nanobind::handle sm_budget, nanobind::handle pdl) {
  const bool holds_next_kernel = nanobind::isinstance<nanobind::str>(pdl);
  if (holds_next_kernel && nanobind::cast<std::string_view>(pdl) != "start") {
    throw Error(ErrorCode::kInvalidArgument, std::string("pdl ") + nanobind::repr(pdl).c_str() +
                                                 " is not None, True, False or 'start'");
  }
  return {.stream = as_stream(stream),
          .sm_budget = scalar<int>("sm_budget", sm_budget),
          .pdl = scalar<std::optional<bool>>("pdl", pdl),
          .holds_next_kernel = holds_next_kernel};
}

}  // namespace python
}  // namespace commd
