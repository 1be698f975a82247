// How commctl prints.
#pragma once

#include <google/protobuf/message.h>

#include <string>
#include <vector>

namespace commd::cli {

using Row = std::vector<std::string>;

/// In left-aligned columns.
void print_table(const std::vector<Row>& rows);
/// On one line, unless `indented`.
void print_json(const google::protobuf::Message& message, bool indented = true);

/// Prints rows under `header`, or as a JSON object whose `key` is a list of objects.
void print_records(bool json, const std::string& key, const Row& header, std::vector<Row> rows);

}  // namespace commd::cli
