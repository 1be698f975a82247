#pragma once

#include <toml++/toml.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace commd::daemon {

/// One value of the config file. Each reading throws kInvalidArgument if it does not apply.
class ConfigValue {
 public:
  explicit ConfigValue(const toml::node& node) : node_(node) {}

  [[nodiscard]] const toml::node& node() const { return node_; }
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string one_of(std::initializer_list<std::string_view> choices) const;
  [[nodiscard]] bool flag() const;
  [[nodiscard]] std::int64_t integer(std::int64_t low, std::int64_t high) const;
  [[nodiscard]] double number(double low, double high) const;
  /// A count of bytes, or text that parse_bytes() takes.
  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] std::vector<ConfigValue> list() const;

 private:
  [[noreturn]] void refuse(std::string_view wanted) const;

  const toml::node& node_;
};

struct ConfigKey {
  std::string_view name;
  std::function<void(const ConfigValue&)> read;
  bool required = false;
};

/// Hands each value of a table to its key's reader, then calls `finish`. Any error, and any key
/// that is not listed, is thrown with its file, line and key. `prefix` is the table's name.
void read_table(const ConfigValue& table, std::string_view prefix,
                std::initializer_list<ConfigKey> keys, const std::function<void()>& finish = {});

}  // namespace commd::daemon
