#include "client/cli/output.h"

#include <fmt/chrono.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <cctype>
#include <cmath>

#include "kernels/base/fail.h"

namespace commd::cli {

std::string format_row(const Row& row, std::vector<std::size_t>& widths) {
  widths.resize(std::max(widths.size(), row.size()));
  std::string line;
  for (std::size_t i = 0; i + 1 < row.size(); ++i) {
    widths[i] = std::max(widths[i], row[i].size());
    line += fmt::format("{:{}}  ", row[i], widths[i]);
  }
  return line + row.back() + "\n";
}

std::string format_table(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) format_row(row, widths);
  std::string text;
  for (const Row& row : rows) text += format_row(row, widths);
  return text;
}

void print_table(const std::vector<Row>& rows) { fmt::print("{}", format_table(rows)); }

std::string time_of_day() { return fmt::format("{:%H:%M:%S}", fmt::localtime(std::time(nullptr))); }

Object to_object(const Row& keys, const Record& values) {
  Object object;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    google::protobuf::Value& field = (*object.mutable_fields())[keys[i]];
    if (const auto* text = std::get_if<std::string>(&values.at(i))) {
      field.set_string_value(*text);
    } else {
      field.set_number_value(std::get<double>(values[i]));
    }
  }
  return object;
}

void print_json(const google::protobuf::Message& message, bool indented, std::FILE* file) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = indented;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string text;
  if (!google::protobuf::util::MessageToJsonString(message, &text, options).ok()) {
    fail(ErrorCode::kInternal, "the reply cannot be written as JSON");
  }
  fmt::print(file, "{}{}", text, indented ? "" : "\n");
}

void print_records(bool json, const std::string& key, const Row& header,
                   const std::vector<Record>& records) {
  if (json) {
    Object reply;
    google::protobuf::ListValue& list = *(*reply.mutable_fields())[key].mutable_list_value();
    for (const Record& record : records)
      *list.add_values()->mutable_struct_value() = to_object(header, record);
    return print_json(reply);
  }
  std::vector<Row> rows{header};
  for (std::string& title : rows.front()) std::ranges::transform(title, title.begin(), ::toupper);
  for (const Record& record : records) {
    Row& row = rows.emplace_back();
    for (const Cell& cell : record) {
      const auto* value = std::get_if<double>(&cell);
      row.push_back(value == nullptr
                        ? std::get<std::string>(cell)
                        : fmt::format("{:.{}f}", *value, std::trunc(*value) == *value ? 0 : 1));
    }
  }
  print_table(rows);
}

}  // namespace commd::cli
