// `commctl top`: memory, rates and slow ranks, from asking the daemon again and again.
#include <fmt/chrono.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <thread>

#include "client/cli/call.h"
#include "client/cli/descriptions.h"
#include "client/cli/screen.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "proto/convert.h"

namespace commd::cli {
namespace {

struct Sample {
  v1::ListDevicesResponse daemon;
  v1::ListBuffersResponse listing;
  std::chrono::steady_clock::time_point time;
};

Sample take_sample(const Globals& globals, bool all_namespaces) {
  constexpr std::chrono::seconds kTimeout{2};
  v1::ListBuffersRequest request;
  if (!all_namespaces) request.set_namespace_(globals.client.name_space);
  const Connection connection(globals.client.socket);
  return {connection.call(&Stub::ListDevices, {}, kTimeout),
          connection.call(&Stub::ListBuffers, request, kTimeout), std::chrono::steady_clock::now()};
}

struct Totals {
  std::uint64_t operations = 0;  // Of the foremost rank.
  std::uint64_t input_bytes = 0;

  explicit Totals(const v1::Buffer& buffer) {
    for (const v1::Rank& rank : buffer.ranks()) {
      operations = std::max(operations, rank.operation());
      input_bytes += rank.input_bytes();
    }
  }
};

struct Traffic {
  const v1::Buffer* buffer;
  double operations_per_s = 0;
  double bytes_per_s = 0;
  std::uint64_t lag = 0;
  std::string late;
  /// For each rank, the part of the time in which all others waited for it alone.
  std::vector<double> delays;

  Traffic(const v1::Buffer& now, const Sample& earlier, double seconds)
      : buffer(&now), late(name_ranks_where(now, &v1::Rank::late)) {
    const Totals totals(now);
    for (const v1::Rank& rank : now.ranks()) {
      if (rank.attached()) lag = std::max(lag, totals.operations - rank.operation());
    }
    const auto& buffers = earlier.listing.buffers();
    const auto same = std::ranges::find_if(buffers, [&](const v1::Buffer& other) {
      return other.key().name() == now.key().name() &&
             other.key().namespace_() == now.key().namespace_() &&
             other.generation() == now.generation();
    });
    for (int index = 0; const v1::Rank& rank : now.ranks()) {
      const bool was_there = same != buffers.end() && index < same->ranks_size();
      const std::uint64_t before_ns = was_there ? same->ranks(index).delay_ns() : rank.delay_ns();
      const std::uint64_t delay_ns = rank.delay_ns() - std::min(before_ns, rank.delay_ns());
      // A long wait counts when it ends, all at once.
      delays.push_back(std::min(static_cast<double>(delay_ns) / 1e9 / seconds, 1.0));
      ++index;
    }
    // The counts start again with each generation and each group.
    Totals before(same == buffers.end() ? v1::Buffer() : *same);
    if (before.operations > totals.operations || before.input_bytes > totals.input_bytes)
      before = Totals(v1::Buffer());
    operations_per_s = static_cast<double>(totals.operations - before.operations) / seconds;
    bytes_per_s = static_cast<double>(totals.input_bytes - before.input_bytes) / seconds;
  }

  [[nodiscard]] std::string describe_slowest() const {
    constexpr double kLeastShown = 0.01;
    const auto most = std::ranges::max_element(delays);
    if (most == delays.end() || *most < kLeastShown) return "-";
    return fmt::format("rank {} ({:.0f}%)",
                       buffer->ranks(static_cast<int>(most - delays.begin())).rank(), 100 * *most);
  }
  [[nodiscard]] std::int64_t memory_bytes() const { return buffer->total_bytes(); }
};

/// Late buffers first, then active ones, each by name.
std::vector<Traffic> traffic_between(const Sample& earlier, const Sample& now) {
  const std::chrono::duration<double> elapsed = now.time - earlier.time;
  std::vector<Traffic> all;
  for (const v1::Buffer& buffer : now.listing.buffers())
    all.emplace_back(buffer, earlier, elapsed.count());
  std::ranges::sort(all, {}, [](const Traffic& traffic) {
    const v1::BufferKey& key = traffic.buffer->key();
    return std::tuple(traffic.late.empty(), traffic.operations_per_s <= 0, key.namespace_(),
                      key.name());
  });
  return all;
}

std::string as_text(const Sample& now, const std::vector<Traffic>& all, bool all_namespaces) {
  std::vector<Row> devices{{"DEVICE", "USED", "PINNED", "MEMORY"}};
  for (int index = 0; const v1::Device& device : now.daemon.devices()) {
    const v1::DeviceUse& use = now.daemon.uses().at(index++);
    devices.push_back({device.uuid(), describe_use(use), human_bytes(use.pinned_bytes()),
                       human_bytes(device.memory_bytes())});
  }
  std::vector<Row> buffers{with_namespace(
      all_namespaces, "NAMESPACE",
      {"NAME", "STATE", "ATTACHED", "MEMORY", "OPS/S", "INPUT/S", "SLOWEST", "LAG", "LATE"})};
  for (const Traffic& traffic : all) {
    const v1::Buffer& buffer = *traffic.buffer;
    buffers.push_back(with_namespace(
        all_namespaces, buffer.key().namespace_(),
        {short_name_of(buffer), state_of(buffer), attached_of(buffer),
         human_bytes(traffic.memory_bytes()), fmt::format("{:.0f}", traffic.operations_per_s),
         human_bytes(static_cast<std::int64_t>(traffic.bytes_per_s)), traffic.describe_slowest(),
         std::to_string(traffic.lag), traffic.late.empty() ? "-" : traffic.late}));
  }
  return fmt::format("{}  commd {}, {} backend{}\n\n{}\n{}", time_of_day(),
                     now.daemon.daemon_version(), backend_name(now.daemon.backend()),
                     now.daemon.draining() ? ", draining" : "", format_table(devices),
                     format_table(buffers));
}

Object as_json(const Sample& now, const std::vector<Traffic>& all) {
  Object frame;
  auto& devices = *(*frame.mutable_fields())["devices"].mutable_list_value();
  for (int index = 0; const v1::Device& device : now.daemon.devices()) {
    const v1::DeviceUse& use = now.daemon.uses().at(index++);
    *devices.add_values()->mutable_struct_value() =
        to_object({"uuid", "used_bytes", "pinned_bytes"},
                  {device.uuid(), number(use.used_bytes()), number(use.pinned_bytes())});
  }
  auto& buffers = *(*frame.mutable_fields())["buffers"].mutable_list_value();
  for (const Traffic& traffic : all) {
    const v1::Buffer& buffer = *traffic.buffer;
    Object& object = *buffers.add_values()->mutable_struct_value() =
        to_object({"namespace", "name", "alias", "state", "memory_bytes", "operations_per_second",
                   "input_bytes_per_second", "lag_operations"},
                  {buffer.key().namespace_(), buffer.key().name(), buffer.alias(),
                   state_name(buffer.state()), number(traffic.memory_bytes()),
                   traffic.operations_per_s, traffic.bytes_per_s, number(traffic.lag)});
    auto& delays = *(*object.mutable_fields())["delay_by_rank"].mutable_list_value();
    for (const double part : traffic.delays) delays.add_values()->set_number_value(part);
    auto& late = *(*object.mutable_fields())["late_ranks"].mutable_list_value();
    for (const v1::Rank& rank : buffer.ranks()) {
      if (rank.late()) late.add_values()->set_number_value(rank.rank());
    }
  }
  return frame;
}

/// It outlasts the daemon, since a restart is just when one wants to look.
void show_live(const Globals& globals, const TopFlags& flags, bool all_namespaces) {
  constexpr std::chrono::milliseconds kFirstInterval{200};
  const Screen screen;
  std::optional<Sample> earlier = take_sample(globals, all_namespaces);
  for (auto interval = kFirstInterval; screen.wait(interval);
       interval = to_millis(flags.interval_s)) {
    try {
      Sample now = take_sample(globals, all_namespaces);
      if (earlier) Screen::draw(as_text(now, traffic_between(*earlier, now), all_namespaces));
      earlier = std::move(now);
    } catch (const Error& error) {
      earlier.reset();
      Screen::draw(fmt::format("{}  no daemon\n\n{}\n", time_of_day(), error.what()));
    }
  }
}

}  // namespace

void top(const Globals& globals, const TopFlags& flags, bool all_namespaces) {
  if (!globals.json && flags.count == 0 && is_terminal(STDOUT_FILENO))
    return show_live(globals, flags, all_namespaces);
  Sample earlier = take_sample(globals, all_namespaces);
  for (std::int64_t frame = 0; flags.count == 0 || frame < flags.count; ++frame) {
    std::this_thread::sleep_for(to_millis(flags.interval_s));
    Sample now = take_sample(globals, all_namespaces);
    const std::vector<Traffic> all = traffic_between(earlier, now);
    if (globals.json) {
      print_json(as_json(now, all), false);
    } else {
      fmt::print("{}{}", frame == 0 ? "" : "\n", as_text(now, all, all_namespaces));
    }
    if (std::fflush(stdout) != 0) fail_errno("write the output");
    earlier = std::move(now);
  }
}

}  // namespace commd::cli
