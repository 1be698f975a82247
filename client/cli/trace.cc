// `commctl trace`: a dump in the Trace Event Format, which Perfetto and Chrome open.
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "client/cli/call.h"
#include "client/cli/descriptions.h"
#include "client/cli/screen.h"
#include "kernels/base/fail.h"
#include "kernels/core/names.h"

namespace commd::cli {
namespace {

using Operation = v1::Dump::Operation;
using Trail = v1::Dump::Trail;

std::uint64_t end_ns(const Operation& operation) {
  return operation.begin_ns() + operation.duration_ns();
}

/// How far the clock of `trail` is ahead of that of `other`, if their operations end together.
std::int64_t find_lead_ns(const Trail& trail, const Trail& other) {
  std::map<std::uint64_t, std::uint64_t> ends_ns;
  for (const Operation& operation : other.operations()) {
    if (operation.has_duration_ns()) ends_ns[operation.number()] = end_ns(operation);
  }
  std::vector<std::int64_t> leads_ns;
  for (const Operation& operation : trail.operations()) {
    if (const auto found = ends_ns.find(operation.number());
        found != ends_ns.end() && operation.has_duration_ns())
      leads_ns.push_back(static_cast<std::int64_t>(end_ns(operation) - found->second));
  }
  if (leads_ns.empty()) return 0;
  const auto median = leads_ns.begin() + std::ssize(leads_ns) / 2;
  std::ranges::nth_element(leads_ns, median);
  return *median;
}

/// The ranks' operations on one clock, which starts with the earliest.
class Timeline {
 public:
  explicit Timeline(const v1::Dump& dump) : dump_(dump) {
    const Trail& longest = *std::ranges::max_element(dump.trails(), {}, &Trail::operations_size);
    if (longest.operations().empty()) return;
    std::map<std::string, std::int64_t> leads_ns{{rank_of(longest).device_uuid(), 0}};
    std::int64_t first_ns = 0;
    for (const Trail& trail : dump.trails()) {
      if (trail.operations().empty()) continue;
      const auto lead_ns =
          leads_ns.try_emplace(rank_of(trail).device_uuid(), find_lead_ns(trail, longest)).first;
      zeros_ns_[trail.rank()] = longest.operations(0).begin_ns() + lead_ns->second;
      first_ns = std::min(first_ns, since_zero_ns(trail, trail.operations(0).begin_ns()));
      last_ns_ = std::max(last_ns_, since_zero_ns(trail, end_ns(*trail.operations().rbegin())));
    }
    for (auto& [rank, zero_ns] : zeros_ns_) zero_ns += first_ns;
    last_ns_ -= first_ns;
  }

  Object write() {
    const v1::Buffer& buffer = dump_.buffer();
    add_title("process_name", 0,
              fmt::format("{}, generation {}: {}", short_name_of(buffer), buffer.generation(),
                          dump_.ending().empty() ? state_of(buffer) : dump_.ending()));
    for (const Trail& trail : dump_.trails()) {
      add_title("thread_name", trail.rank(),
                fmt::format("rank {} (pid {})", trail.rank(), rank_of(trail).pid()));
      for (const Operation& operation : trail.operations()) add_operation(trail, operation);
    }
    return std::move(trace_);
  }

 private:
  [[nodiscard]] const v1::Rank& rank_of(const Trail& trail) const {
    return dump_.buffer().ranks().at(trail.rank() - dump_.trails(0).rank());
  }

  [[nodiscard]] std::int64_t since_zero_ns(const Trail& trail, std::uint64_t time_ns) const {
    return static_cast<std::int64_t>(time_ns - zeros_ns_.at(trail.rank()));
  }

  void add_operation(const Trail& trail, const Operation& operation) {
    const std::int64_t begin_ns = since_zero_ns(trail, operation.begin_ns());
    const auto add = [&](const std::string& name, const char* kind, std::int64_t from_ns,
                         std::int64_t until_ns) {
      add_event(trail.rank(),
                to_object({"ph", "name", "cat", "ts", "dur"},
                          {"X", name, kind, static_cast<double>(from_ns) / 1e3,
                           static_cast<double>(until_ns - from_ns) / 1e3}),
                to_object({"operation", "call"}, {number(operation.number()), operation.call()}));
    };
    if (!operation.has_duration_ns()) {
      // Its end is not known. The last one reaches a little past all else, so that it shows.
      const bool is_last = &operation == &*trail.operations().rbegin();
      return add("unfinished" + name_missing(operation), "unfinished", begin_ns,
                 is_last ? last_ns_ + last_ns_ / 20 + 1 : begin_ns);
    }
    const std::int64_t met_ns = since_zero_ns(trail, operation.begin_ns() + operation.wait_ns());
    if (met_ns > begin_ns)
      add(fmt::format("waiting for rank {}", operation.last_rank()), "wait", begin_ns, met_ns);
    add(operation.call(), "work", met_ns, since_zero_ns(trail, end_ns(operation)));
  }

  /// The members that never began it.
  [[nodiscard]] std::string name_missing(const Operation& operation) const {
    const int first_rank = dump_.trails(0).rank();
    RankSet missing = 0;
    for (const Trail& trail : dump_.trails()) {
      const auto& all = trail.operations();
      if (rank_of(trail).pid() != 0 && (all.empty() || all.rbegin()->number() < operation.number()))
        missing |= only(trail.rank() - first_rank);
    }
    return missing == 0 ? "" : ", without " + name_ranks(missing, first_rank);
  }

  void add_title(const char* kind, int rank, const std::string& title) {
    add_event(rank, to_object({"ph", "name"}, {"M", kind}), to_object({"name"}, {title}));
  }

  void add_event(int rank, Object event, Object arguments) {
    auto& fields = *event.mutable_fields();
    // Viewers take thread 0 for the kernel's idle thread.
    fields["tid"].set_number_value(rank + 1);
    fields["pid"].set_number_value(1);
    *fields["args"].mutable_struct_value() = std::move(arguments);
    auto& events = *(*trace_.mutable_fields())["traceEvents"].mutable_list_value();
    *events.add_values()->mutable_struct_value() = std::move(event);
  }

  const v1::Dump& dump_;
  std::map<int, std::uint64_t> zeros_ns_;  // By rank: where the timeline starts on its own clock.
  std::int64_t last_ns_ = 0;
  Object trace_;
};

}  // namespace

void trace_buffer(const Globals& globals, const std::string& name, int back) {
  if (is_terminal(STDOUT_FILENO))
    fail_invalid("a trace is for ui.perfetto.dev, so send it to a file: add `> trace.json`");
  auto request = request_for<v1::DumpBufferRequest>(globals, name);
  request.set_whole(back);
  const v1::DumpBufferResponse reply =
      Connection(globals.client.socket).call(&Stub::DumpBuffer, request);
  print_json(Timeline(reply.dumps().at(0)).write(), false);
}

}  // namespace commd::cli
