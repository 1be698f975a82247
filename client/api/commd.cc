#include "commd/commd.h"

#include "client/api/buffer_impl.h"
#include "client/control/wait_for_daemon.h"

namespace commd {
namespace {

template <class Spec>
std::unique_ptr<Buffer::Impl> join(const ClientOptions& client, Backend backend,
                                   const std::string& name, const Spec& spec, const Shape& shape,
                                   const JoinOptions& options) {
  v1::BufferSpec message = to_proto(spec.world_size, shape, spec.arena_bytes);
  message.mutable_allowed_uids()->Add(spec.allowed_uids.begin(), spec.allowed_uids.end());
  message.set_no_peer_access(!spec.peer_access);
  spread_over(message, spec.nodes);
  if (spec.nodes > 1) require_range("rank", options.rank, 0, spec.world_size - 1);
  client::wait_for_daemon(client);
  const Interruption interruption(options.while_waiting);
  return std::make_unique<Buffer::Impl>(
      client::AttachParameters{client, backend, name, message, options});
}

template <class Spec>
Spec common_part(const v1::BufferSpec& spec) {
  const Shape shape = shape_of(spec);
  return {.world_size = count_ranks(spec),
          .max_tokens = shape.max_tokens,
          .hidden = shape.hidden,
          .dtype = shape.dtype,
          .arena_bytes = spec.has_arena_bytes() ? std::optional(spec.arena_bytes()) : std::nullopt,
          .allowed_uids = {spec.allowed_uids().begin(), spec.allowed_uids().end()},
          .nodes = count_nodes(spec),
          .peer_access = !spec.no_peer_access()};
}

}  // namespace

AllReduceSpec AllReduceBuffer::spec() const {
  const v1::BufferSpec message = impl().spec();
  auto spec = common_part<AllReduceSpec>(message);
  spec.one_shot_max_bytes = commd::shape_of(message).one_shot_max_bytes;
  spec.multicast = message.all_reduce().multicast();
  return spec;
}

MoeSpec MoeBuffer::spec() const {
  const v1::BufferSpec message = impl().spec();
  const Shape shape = commd::shape_of(message);
  auto spec = common_part<MoeSpec>(message);
  spec.num_experts = shape.num_experts;
  spec.top_k = shape.top_k;
  spec.role = shape.role;
  spec.elastic = shape.elastic;
  spec.mask_lost = shape.mask_lost;
  spec.shared_arenas = shape.shared_arenas;
  return spec;
}

Client::Client(ClientOptions options) : options_(client::with_defaults(std::move(options))) {
  if (client::wait_for_daemon(options_).backend() == v1::BACKEND_CUDA) backend_ = Backend::kCuda;
}

AllReduceBuffer Client::all_reduce_buffer(const std::string& name, const AllReduceSpec& spec,
                                          const JoinOptions& options) const {
  Shape shape{spec.max_tokens, spec.hidden, spec.dtype};
  shape.one_shot_max_bytes = spec.one_shot_max_bytes;
  shape.multicast = spec.multicast;
  return AllReduceBuffer(join(options_, backend_, name, spec, shape, options));
}

MoeBuffer Client::moe_buffer(const std::string& name, const MoeSpec& spec,
                             const JoinOptions& options) const {
  const Shape shape{spec.max_tokens,  spec.hidden,    spec.dtype,        true,
                    spec.num_experts, spec.top_k,     spec.role,         std::nullopt,
                    spec.elastic,     spec.mask_lost, spec.shared_arenas};
  return MoeBuffer(join(options_, backend_, name, spec, shape, options));
}

std::string Client::make_join_token(int nodes) const {
  v1::CreateJoinTokenRequest request;
  request.set_nodes(nodes);
  client::wait_for_daemon(options_);
  const Interruption interruption(options_.while_waiting);
  return client::Connection(options_.socket)
      .call(&client::Connection::Stub::CreateJoinToken, request)
      .join_token();
}

std::uint64_t Client::daemon_id(std::optional<double> wait_s) const {
  ClientOptions options = options_;
  if (wait_s)
    options.wait_s = static_cast<double>(client::to_nanoseconds("timeout", *wait_s)) / 1e9;
  return client::wait_for_daemon(options).daemon_id();
}

bool Client::destroy(const std::string& name, bool force) const {
  v1::DestroyBufferRequest request;
  request.mutable_key()->set_namespace_(options_.name_space);
  request.mutable_key()->set_name(name);
  request.set_force(force);
  client::wait_for_daemon(options_);
  const Interruption interruption(options_.while_waiting);
  return client::Connection(options_.socket)
      .call(&client::Connection::Stub::DestroyBuffer, request)
      .existed();
}

}  // namespace commd
