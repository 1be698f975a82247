// How commctl prints.
#pragma once

#include <google/protobuf/struct.pb.h>

#include <cstdio>
#include <string>
#include <variant>
#include <vector>

namespace commd::cli {

using Row = std::vector<std::string>;
using Object = google::protobuf::Struct;
/// A number is one in JSON too, and has at most one decimal in a table.
using Cell = std::variant<std::string, double>;
using Record = std::vector<Cell>;

template <class Number>
Cell number(Number value) {
  return static_cast<double>(value);
}

/// Pads each cell but the last to its column's width, after widening those that are too narrow.
std::string format_row(const Row& row, std::vector<std::size_t>& widths);
/// In left-aligned columns.
std::string format_table(const std::vector<Row>& rows);
void print_table(const std::vector<Row>& rows);

/// "14:03:59"
std::string time_of_day();

Object to_object(const Row& keys, const Record& values);
/// On one line, unless `indented`.
void print_json(const google::protobuf::Message& message, bool indented = true,
                std::FILE* file = stdout);

/// Prints records under `header`, or as a JSON object whose `key` is a list of objects.
void print_records(bool json, const std::string& key, const Row& header,
                   const std::vector<Record>& records);

}  // namespace commd::cli
