// Making and reading the messages of nodes.proto.
#pragma once

#include <optional>
#include <string>

#include "commd/error.h"
#include "commd/v1/nodes.pb.h"

namespace commd::daemon {

v1::Failure to_failure(const Error& error, std::uint64_t operation = 0);
Error from_failure(const v1::Failure& failure);
/// "node 1 (ranks 2, 3)", where each node has `ranks`.
std::string name_node(int node, int ranks);
v1::Failure loss_of(int node, int ranks, std::string_view trouble);
/// The first node that has not joined.
std::optional<int> find_absent(const v1::NodesView& view);

}  // namespace commd::daemon
