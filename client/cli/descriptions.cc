#include "client/cli/descriptions.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "kernels/core/names.h"
#include "proto/convert.h"

namespace commd::cli {
namespace {

std::string launch_of(const v1::Buffer& buffer) {
  return std::string(name_of(buffer.launch() == v1::LAUNCH_UNSPECIFIED ? buffer.spec().launch()
                                                                       : buffer.launch()));
}

std::string standing_of(const v1::Rank& rank) {
  if (rank.awaiting_reset()) return rank.member() ? "awaiting reset" : "waiting to join";
  if (rank.masked()) return "masked";
  if (rank.attached()) return rank.late() ? "late" : "attached";
  return rank.pid() == 0 ? "-" : "gone";
}

std::string or_dash(const std::string& text) { return text.empty() ? "-" : text; }

/// `--json` has every expert.
void print_loads(const v1::Buffer& buffer) {
  constexpr int kMostListed = 4;
  std::vector<Row> rows{{"RANK", "EXPERTS", "TOKENS", "DROPPED", "BUSIEST EXPERTS"}};
  for (const v1::Rank& rank : buffer.ranks()) {
    const auto& tokens = rank.expert_tokens();
    if (tokens.empty()) continue;
    std::vector<int> order(tokens.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater(),
                      [&](int local) { return std::pair(tokens[local], -local); });
    std::string busiest;
    for (const int local : std::span(order).first(std::min(kMostListed, tokens.size()))) {
      if (tokens[local] > 0)
        busiest += fmt::format("{}{}: {}", busiest.empty() ? "" : ", ", rank.first_expert() + local,
                               tokens[local]);
    }
    rows.push_back(
        {std::to_string(rank.rank()),
         fmt::format("{}-{}", rank.first_expert(), rank.first_expert() + tokens.size() - 1),
         std::to_string(std::reduce(tokens.begin(), tokens.end())),
         std::to_string(rank.dropped_choices()), or_dash(busiest)});
  }
  if (rows.size() == 1) return;
  fmt::print("\n");
  print_table(rows);
}

}  // namespace

std::string name_ranks_where(const v1::Buffer& buffer, bool (v1::Rank::*test)() const) {
  RankSet ranks = 0;
  for (int index = 0; index < std::min(buffer.ranks_size(), kMaxRanks); ++index)
    ranks |= (buffer.ranks(index).*test)() ? only(index) : 0;
  return ranks == 0 ? "" : name_ranks(ranks, buffer.ranks(0).rank());
}

std::string members_of(const v1::Buffer& buffer) {
  return fmt::format("{} (version {})", name_ranks_where(buffer, &v1::Rank::member),
                     buffer.members_version());
}

std::string describe_memory(const v1::MemoryUse& memory) {
  return fmt::format("{} ({} protocol, {} staging, {} arena)", human_bytes(total_bytes(memory)),
                     human_bytes(memory.protocol_bytes()), human_bytes(memory.staging_bytes()),
                     human_bytes(memory.arena_bytes()));
}

std::string describe_use(const v1::DeviceUse& use) {
  return human_bytes(use.used_bytes()) +
         (use.has_limit_bytes() ? " of " + human_bytes(use.limit_bytes()) : "");
}

const std::string& short_name_of(const v1::Buffer& buffer) {
  return buffer.alias().empty() ? buffer.key().name() : buffer.alias();
}

std::string state_of(const v1::Buffer& buffer) {
  const bool hidden = buffer.suspended() && buffer.state() != v1::BUFFER_STATE_SUSPENDED;
  return state_name(buffer.state()) + (hidden ? ",suspended" : "");
}

std::string attached_of(const v1::Buffer& buffer) {
  return fmt::format("{}/{}", std::ranges::count_if(buffer.ranks(), &v1::Rank::attached),
                     buffer.ranks_size());
}

Row with_namespace(bool wanted, const std::string& name_space, Row row) {
  if (wanted) row.insert(row.begin(), name_space);
  return row;
}

Row buffer_header(bool all_namespaces) {
  return with_namespace(all_namespaces, "NAMESPACE",
                        {"NAME", "STATE", "LAUNCH", "ATTACHED", "MEMORY/RANK", "SPEC"});
}

Row buffer_row(const v1::Buffer& buffer, bool all_namespaces, bool removed) {
  return with_namespace(
      all_namespaces, buffer.key().namespace_(),
      {short_name_of(buffer), removed ? "removed" : state_of(buffer), launch_of(buffer),
       attached_of(buffer), human_bytes(total_bytes(buffer.memory())), summarise(buffer.spec())});
}

void print_ranks(const google::protobuf::RepeatedPtrField<v1::Rank>& ranks) {
  std::vector<Row> rows{
      {"RANK", "DEVICE", "POD", "PID", "VERSION", "OPERATION", "DELAY", "WORKER"}};
  for (const v1::Rank& rank : ranks) {
    const bool known = rank.pid() != 0;
    rows.push_back({std::to_string(rank.rank()), or_dash(rank.device_uuid()), or_dash(rank.pod()),
                    known ? std::to_string(rank.pid()) : "-", or_dash(rank.version()),
                    known && rank.member() ? fmt::format("#{}", rank.operation()) : "-",
                    known && rank.member()
                        ? fmt::format("{:.3f} s", static_cast<double>(rank.delay_ns()) / 1e9)
                        : "-",
                    standing_of(rank)});
  }
  fmt::print("\n");
  print_table(rows);
}

void print_buffer(const v1::Buffer& buffer) {
  const std::string reason =
      buffer.launch_reason().empty() ? "" : ", because " + buffer.launch_reason();
  const auto& allowed = buffer.spec().allowed_uids();
  std::vector<Row> facts{
      {"Name:", buffer.key().name()},
      {"Namespace:", buffer.key().namespace_()},
      {"Owner:", fmt::format("uid {}{}{}", buffer.owner_uid(),
                             allowed.empty() ? "" : "; also allowed: ", fmt::join(allowed, ", "))},
      {"Spec:", (buffer.spec().has_moe() ? "MoE, " : "all-reduce, ") + summarise(buffer.spec())},
      {"State:", state_of(buffer)},
      {"Launch:", launch_of(buffer) + reason},
      {"Lifetime:", buffer.persistent() ? "until it is destroyed" : "until its last worker leaves"},
      {"Memory a rank:", buffer.has_memory() ? describe_memory(buffer.memory()) : "none yet"}};
  if (const v1::Purpose& purpose = buffer.purpose(); buffer.has_purpose()) {
    facts.insert(facts.begin() + 1, {"Alias:", buffer.alias()});
    facts.push_back(
        {"Serves:", fmt::format("{}{}{}, group {}, through {}", purpose.engine(),
                                purpose.engine_version().empty() ? "" : " ",
                                purpose.engine_version(), purpose.group(), purpose.drop_in())});
  }
  if (const auto bytes = shape_of(buffer.spec()).one_shot_max_bytes)
    facts.push_back({"One-shot:", "up to " + human_bytes(*bytes)});
  if (const v1::Relay& relay = buffer.relay(); buffer.has_relay()) {
    facts.push_back({"Path:", "NCCL, because " + relay.reason()});
    facts.push_back(
        {"Node:", fmt::format("{} of {}, and it has sent {}", relay.node(),
                              count_nodes(buffer.spec()), human_bytes(relay.sent_bytes()))});
  }
  if (const std::string& obstacle = buffer.multicast_obstacle();
      buffer.spec().all_reduce().multicast() && buffer.generation() > 0)
    facts.push_back({"Multicast:", obstacle.empty() ? "on" : "off, because " + obstacle});
  if (buffer.generation() > 0)
    facts.push_back({"Generation:", std::to_string(buffer.generation())});
  if (buffer.members_version() > 0) facts.push_back({"Members:", members_of(buffer)});
  if (!buffer.fault().empty()) facts.push_back({"Fault:", buffer.fault()});
  print_table(facts);
  print_ranks(buffer.ranks());
  print_loads(buffer);
}

void print_dump(const v1::Dump& dump) {
  const v1::Buffer& buffer = dump.buffer();
  fmt::print("Generation {} of {}: {}\n", buffer.generation(), quote(buffer.key().name()),
             dump.ending().empty() ? state_of(buffer) : dump.ending());
  if (!buffer.fault().empty()) fmt::print("Fault: {}\n", buffer.fault());
  print_ranks(buffer.ranks());
  std::vector<Row> rows{{"RANK", "OPERATION", "TOOK", "CALL"}};
  for (const v1::Dump::Trail& trail : dump.trails()) {
    for (const v1::Dump::Operation& operation : trail.operations()) {
      rows.push_back(
          {std::to_string(trail.rank()), fmt::format("#{}", operation.number()),
           operation.has_duration_ns()
               ? fmt::format("{:.1f} us", static_cast<double>(operation.duration_ns()) / 1e3)
               : "unfinished",
           operation.call()});
    }
  }
  fmt::print("\n");
  print_table(rows);
}

}  // namespace commd::cli
