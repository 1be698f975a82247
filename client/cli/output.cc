#include "client/cli/output.h"

#include <fmt/core.h>
#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <cctype>

#include "kernels/core/fail.h"

namespace commd::cli {

void print_table(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const Row& row : rows) {
    for (std::size_t i = 0; i + 1 < row.size(); ++i) fmt::print("{:{}}  ", row[i], widths[i]);
    fmt::print("{}\n", row.back());
  }
}

void print_json(const google::protobuf::Message& message, bool indented) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = indented;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string text;
  if (!google::protobuf::util::MessageToJsonString(message, &text, options).ok()) {
    fail(ErrorCode::kInternal, "the reply cannot be written as JSON");
  }
  fmt::print("{}{}", text, indented ? "" : "\n");
}

void print_records(bool json, const std::string& key, const Row& header, std::vector<Row> rows) {
  if (!json) {
    Row& titles = *rows.insert(rows.begin(), header);
    for (std::string& title : titles) std::ranges::transform(title, title.begin(), ::toupper);
    return print_table(rows);
  }
  google::protobuf::Struct reply;
  google::protobuf::ListValue& list = *(*reply.mutable_fields())[key].mutable_list_value();
  for (const Row& row : rows) {
    auto& fields = *list.add_values()->mutable_struct_value()->mutable_fields();
    for (std::size_t i = 0; i < row.size(); ++i) fields[header.at(i)].set_string_value(row[i]);
  }
  print_json(reply);
}

}  // namespace commd::cli
