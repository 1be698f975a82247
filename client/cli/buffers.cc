// The commands that are one call to the daemon.
#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/connection.h"
#include "kernels/core/text.h"
#include "proto/convert.h"

namespace commd::cli {
namespace {

using client::Connection;
using Stub = Connection::Stub;

template <class Request, class Response, class Print>
void call_and_print(const Globals& globals,
                    grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                    const Request& request, Print print) {
  const Response response = Connection(globals.client.socket).call(method, request);
  if (globals.json) return print_json(response);
  print(response);
}

template <class Request>
Request request_for(const Globals& globals, const std::string& name) {
  Request request;
  request.mutable_key()->set_namespace_(globals.client.name_space);
  request.mutable_key()->set_name(name);
  return request;
}

v1::BufferSpec spec_of(const SpecFlags& flags) {
  v1::BufferSpec spec = to_proto(flags.world_size, flags.max_tokens, flags.hidden,
                                 parse_dtype(flags.dtype), flags.arena_bytes);
  spec.set_launch(parse_launch(flags.launch));
  return spec;
}

std::string state_of(const v1::Buffer& buffer) {
  std::string name = v1::BufferState_Name(buffer.state());
  name.erase(0, name.rfind('_') + 1);
  std::ranges::transform(name, name.begin(), ::tolower);
  return name;
}

std::string launch_of(const v1::Buffer& buffer) {
  return std::string(name_of(buffer.launch() == v1::LAUNCH_UNSPECIFIED ? buffer.spec().launch()
                                                                       : buffer.launch()));
}

std::string describe_memory(const v1::MemoryUse& memory) {
  return fmt::format("{} ({} protocol, {} staging, {} arena)", human_bytes(total_bytes(memory)),
                     human_bytes(memory.protocol_bytes()), human_bytes(memory.staging_bytes()),
                     human_bytes(memory.arena_bytes()));
}

void print_buffer(const v1::Buffer& buffer) {
  const std::string reason =
      buffer.launch_reason().empty() ? "" : ", because " + buffer.launch_reason();
  std::vector<Row> facts{
      {"Name:", buffer.key().name()},
      {"Namespace:", buffer.key().namespace_()},
      {"Spec:", "all-reduce, " + summarise(buffer.spec())},
      {"State:", state_of(buffer)},
      {"Launch:", launch_of(buffer) + reason},
      {"Lifetime:", buffer.persistent() ? "until it is destroyed" : "until its last worker leaves"},
      {"Memory a rank:", buffer.has_memory() ? describe_memory(buffer.memory()) : "none yet"}};
  if (!buffer.fault().empty()) facts.push_back({"Fault:", buffer.fault()});
  print_table(facts);

  std::vector<Row> ranks{{"RANK", "DEVICE", "WORKER"}};
  for (const v1::Rank& rank : buffer.ranks()) {
    const std::string worker =
        rank.pid() == 0 ? "-"
                        : fmt::format("pid {}{}", rank.pid(), rank.attached() ? "" : ", gone");
    ranks.push_back({std::to_string(rank.rank()),
                     rank.device_uuid().empty() ? "-" : rank.device_uuid(), worker});
  }
  fmt::print("\n");
  print_table(ranks);
}

}  // namespace

void show_devices(const Globals& globals) {
  call_and_print(globals, &Stub::ListDevices, {}, [](const v1::ListDevicesResponse& reply) {
    const bool cuda = reply.backend() == v1::BACKEND_CUDA;
    std::vector<Row> rows{{"UUID", "NAME", "MEMORY"}};
    if (cuda) rows.back().insert(rows.back().end(), {"ARCH", "SMS", "MPS", "PEERS"});
    for (const v1::Device& device : reply.devices()) {
      rows.push_back({device.uuid(), device.name(), human_bytes(device.memory_bytes())});
      if (!cuda) continue;
      rows.back().insert(
          rows.back().end(),
          {fmt::format("sm_{}", device.compute_capability()), std::to_string(device.sm_count()),
           device.mps() ? "yes" : "no", std::to_string(device.peer_uuids_size())});
    }
    print_table(rows);
  });
}

void list_buffers(const Globals& globals, bool all_namespaces) {
  v1::ListBuffersRequest request;
  if (!all_namespaces) request.set_namespace_(globals.client.name_space);
  call_and_print(globals, &Stub::ListBuffers, request, [](const v1::ListBuffersResponse& reply) {
    std::vector<Row> rows{
        {"NAMESPACE", "NAME", "STATE", "LAUNCH", "ATTACHED", "MEMORY/RANK", "SPEC"}};
    for (const v1::Buffer& buffer : reply.buffers()) {
      const auto attached = std::ranges::count_if(buffer.ranks(), &v1::Rank::attached);
      rows.push_back({buffer.key().namespace_(), buffer.key().name(), state_of(buffer),
                      launch_of(buffer), fmt::format("{}/{}", attached, buffer.ranks_size()),
                      human_bytes(total_bytes(buffer.memory())), summarise(buffer.spec())});
    }
    print_table(rows);
  });
}

void describe_buffer(const Globals& globals, const std::string& name) {
  call_and_print(globals, &Stub::GetBuffer, request_for<v1::GetBufferRequest>(globals, name),
                 [](const v1::GetBufferResponse& reply) { print_buffer(reply.buffer()); });
}

void estimate_buffer(const Globals& globals, const SpecFlags& flags) {
  v1::EstimateBufferRequest request;
  *request.mutable_spec() = spec_of(flags);
  call_and_print(
      globals, &Stub::EstimateBuffer, request, [](const v1::EstimateBufferResponse& reply) {
        std::vector<Row> facts{{"Each rank:", describe_memory(reply.memory())},
                               {"All ranks:", human_bytes(reply.total_bytes())}};
        if (reply.context_bytes() > 0) {
          facts.push_back(
              {"Daemon launch:", fmt::format("about {} more on each GPU, once for all buffers",
                                             human_bytes(reply.context_bytes()))});
        }
        print_table(facts);
      });
}

void create_buffer(const Globals& globals, const std::string& name, const SpecFlags& flags,
                   const std::vector<std::string>& devices) {
  auto request = request_for<v1::CreateBufferRequest>(globals, name);
  *request.mutable_spec() = spec_of(flags);
  request.mutable_device_uuids()->Add(devices.begin(), devices.end());
  call_and_print(globals, &Stub::CreateBuffer, request,
                 [](const v1::CreateBufferResponse& reply) { print_buffer(reply.buffer()); });
}

void destroy_buffer(const Globals& globals, const std::string& name, bool force) {
  auto request = request_for<v1::DestroyBufferRequest>(globals, name);
  request.set_force(force);
  call_and_print(
      globals, &Stub::DestroyBuffer, request, [&](const v1::DestroyBufferResponse& reply) {
        fmt::print("buffer {} {}\n", quote(name), reply.existed() ? "destroyed" : "does not exist");
      });
}

}  // namespace commd::cli
