#include "daemon/config/config_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd::daemon {
namespace {

/// An error that says where it is already.
struct PlacedError : Error {
  using Error::Error;
};

void at_place(const toml::source_region& source, std::string_view key,
              const std::function<void()>& action) {
  try {
    action();
  } catch (const PlacedError&) {
    throw;
  } catch (const Error& error) {
    throw PlacedError(ErrorCode::kInvalidArgument,
                      fmt::format("{}:{}: {}: {}", source.path ? *source.path : "",
                                  source.begin.line, plain(key), error.what()));
  }
}

}  // namespace

void ConfigValue::refuse(std::string_view wanted) const {
  std::ostringstream found;
  if (node_.is_value()) {
    node_.visit([&](const auto& value) { found << value; });
  } else {
    found << (node_.is_table() ? "a table" : "a list");
  }
  fail_invalid("it must be {}, not {}", wanted, plain(found.str()));
}

std::string ConfigValue::text() const {
  if (!node_.is_string()) refuse("text in quotes");
  return node_.as_string()->get();
}

std::string ConfigValue::one_of(std::initializer_list<std::string_view> choices) const {
  if (std::ranges::count(choices, lower_case(text())) == 0) {
    refuse(fmt::format("one of {}", fmt::join(choices, ", ")));
  }
  return lower_case(text());
}

bool ConfigValue::flag() const {
  if (!node_.is_boolean()) refuse("true or false");
  return node_.value_or(false);
}

std::int64_t ConfigValue::integer(std::int64_t low, std::int64_t high) const {
  const auto* value = node_.as_integer();
  if (value == nullptr || value->get() < low || value->get() > high) {
    refuse(fmt::format("a whole number from {} to {}", low, high));
  }
  return value->get();
}

double ConfigValue::number(double low, double high) const {
  const double value = node_.value_or(low - 1);
  if (!node_.is_number() || !(value >= low && value <= high)) {
    refuse(fmt::format("a number from {} to {}", low, high));
  }
  return value;
}

std::int64_t ConfigValue::bytes() const {
  if (node_.is_string()) return parse_bytes(text());
  const auto* count = node_.as_integer();
  if (count == nullptr || count->get() < 0)
    refuse("a count of bytes, or a size such as \"512MiB\"");
  return count->get();
}

std::vector<ConfigValue> ConfigValue::list() const {
  if (!node_.is_array()) refuse(node_.is_table() ? "a list of tables, in [[ ]]" : "a list, in [ ]");
  std::vector<ConfigValue> items;
  for (const toml::node& item : *node_.as_array()) items.emplace_back(item);
  return items;
}

void read_table(const ConfigValue& table, std::string_view prefix,
                std::initializer_list<ConfigKey> keys, const std::function<void()>& finish) {
  const toml::table* values = table.node().as_table();
  if (values == nullptr) fail_invalid("it must be a table");
  const auto full = [&](std::string_view key) {
    return fmt::format("{}{}{}", prefix, prefix.empty() ? "" : ".", key);
  };
  for (const auto& item : *values) {
    at_place(item.first.source(), full(item.first.str()), [&] {
      const auto* key = std::ranges::find(keys, item.first.str(), &ConfigKey::name);
      if (key != keys.end()) return key->read(ConfigValue(item.second));
      std::vector<std::string_view> names;
      for (const ConfigKey& known : keys) names.push_back(known.name);
      fail_invalid("there is no such key; here there are {}", fmt::join(names, ", "));
    });
  }
  for (const ConfigKey& key : keys) {
    if (!key.required || values->contains(key.name)) continue;
    at_place(values->source(), full(key.name), [] { fail_invalid("it is missing"); });
  }
  if (finish) at_place(values->source(), prefix, finish);
}

}  // namespace commd::daemon
