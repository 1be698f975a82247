// The commands that show, create and destroy buffers.
#include <fmt/core.h>

#include "client/cli/call.h"
#include "client/cli/descriptions.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "proto/convert.h"

namespace commd::cli {
namespace {

v1::BufferSpec spec_of(const SpecFlags& flags) {
  const NewSizes& sizes = flags.sizes;
  Shape shape = flags.options.resized(sizes);
  shape.moe = sizes.num_experts || sizes.top_k || sizes.role;
  if (shape.moe && !(sizes.num_experts && sizes.top_k))
    fail_invalid("an MoE buffer needs both --num-experts and --top-k");
  v1::BufferSpec spec = to_proto(flags.world_size, shape, sizes.arena_bytes);
  spec.mutable_allowed_uids()->Add(flags.allowed_uids.begin(), flags.allowed_uids.end());
  spec.set_no_peer_access(flags.no_peer_access);
  spread_over(spec, flags.nodes);
  spec.set_launch(parse_launch(flags.launch));
  return spec;
}

}  // namespace

void show_devices(const Globals& globals) {
  call_and_print(globals, &Stub::ListDevices, {}, [](const v1::ListDevicesResponse& reply) {
    const bool cuda = reply.backend() == v1::BACKEND_CUDA;
    std::vector<Row> rows{{"UUID", "NAME", "MEMORY", "USED", "PINNED"}};
    if (cuda) rows.back().insert(rows.back().end(), {"ARCH", "SMS", "MPS", "PEERS"});
    for (int index = 0; const v1::Device& device : reply.devices()) {
      const v1::DeviceUse& use = reply.uses().at(index++);
      rows.push_back({device.uuid(), device.name(), human_bytes(device.memory_bytes()),
                      describe_use(use), human_bytes(use.pinned_bytes())});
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
  call_and_print(globals, &Stub::ListBuffers, request, [&](const v1::ListBuffersResponse& reply) {
    if (reply.buffers().empty() && !all_namespaces) {
      return fmt::print(stderr, "No buffers in namespace {}; -A shows all.\n",
                        quote(request.namespace_()));
    }
    std::vector<Row> rows{buffer_header(all_namespaces)};
    for (const v1::Buffer& buffer : reply.buffers())
      rows.push_back(buffer_row(buffer, all_namespaces));
    print_table(rows);
  });
}

void describe_buffer(const Globals& globals, const std::string& name) {
  call_and_print(globals, &Stub::GetBuffer, request_for<v1::GetBufferRequest>(globals, name),
                 [](const v1::GetBufferResponse& reply) { print_buffer(reply.buffer()); });
}

void dump_buffer(const Globals& globals, const std::string& name) {
  call_and_print(globals, &Stub::DumpBuffer, request_for<v1::DumpBufferRequest>(globals, name),
                 [](const v1::DumpBufferResponse& reply) {
                   for (const char* gap = ""; const v1::Dump& dump : reply.dumps()) {
                     fmt::print("{}", std::exchange(gap, "\n"));
                     print_dump(dump);
                   }
                 });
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

void make_token(const Globals& globals, int nodes) {
  v1::CreateJoinTokenRequest request;
  request.set_nodes(nodes);
  call_and_print(
      globals, &Stub::CreateJoinToken, request,
      [](const v1::CreateJoinTokenResponse& reply) { fmt::print("{}\n", reply.join_token()); });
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
