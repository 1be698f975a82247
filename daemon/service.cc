#include "daemon/service.h"

#include <spdlog/spdlog.h>

#include "kernels/core/fail.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

/// The one place where an exception becomes a status.
template <class Handler>
grpc::Status answer(Handler handler) {
  try {
    handler();
    return grpc::Status::OK;
  } catch (const Error& error) {
    return {status_code(error.code()), error.what()};
  } catch (const std::exception& error) {
    spdlog::error("a request failed: {}", error.what());
    return {grpc::INTERNAL, error.what()};
  }
}

}  // namespace

grpc::Status Service::ListDevices(Context* /*context*/, const v1::ListDevicesRequest* /*request*/,
                                  v1::ListDevicesResponse* response) {
  return answer([&] {
    response->set_backend(platform_.backend());
    response->mutable_devices()->Add(platform_.devices().begin(), platform_.devices().end());
    response->set_daemon_version(COMMD_VERSION);
  });
}

grpc::Status Service::CreateBuffer(Context* /*context*/, const v1::CreateBufferRequest* request,
                                   v1::CreateBufferResponse* response) {
  return answer([&] { *response->mutable_buffer() = registry_.create(*request); });
}

grpc::Status Service::GetBuffer(Context* /*context*/, const v1::GetBufferRequest* request,
                                v1::GetBufferResponse* response) {
  return answer([&] { *response->mutable_buffer() = registry_.get(Key::from(request->key())); });
}

grpc::Status Service::ListBuffers(Context* /*context*/, const v1::ListBuffersRequest* request,
                                  v1::ListBuffersResponse* response) {
  return answer([&] {
    for (v1::Buffer& buffer : registry_.list(request->namespace_()))
      *response->add_buffers() = std::move(buffer);
  });
}

grpc::Status Service::EstimateBuffer(Context* /*context*/, const v1::EstimateBufferRequest* request,
                                     v1::EstimateBufferResponse* response) {
  // Measured on an H100 with driver 580. The driver offers no way to ask without opening one.
  constexpr std::int64_t kContextBytes = 530 * kMiB;
  return answer([&] {
    const v1::BufferSpec& spec = request->spec();
    validate(spec);
    *response->mutable_memory() = Sizes::of(spec, platform_.granularity()).memory_use();
    response->set_total_bytes(total_bytes(response->memory()) * spec.world_size());
    if (platform_.backend() == v1::BACKEND_CUDA && spec.launch() != v1::LAUNCH_INLINE) {
      response->set_context_bytes(kContextBytes);
    }
  });
}

grpc::Status Service::DestroyBuffer(Context* /*context*/, const v1::DestroyBufferRequest* request,
                                    v1::DestroyBufferResponse* response) {
  return answer([&] {
    response->set_existed(registry_.destroy(Key::from(request->key()), request->force()));
  });
}

grpc::Status Service::Attach(Context* context, AttachStream* stream) {
  return answer([&] {
    v1::AttachRequest request;
    if (!stream->Read(&request) || !request.has_join()) {
      fail(ErrorCode::kInvalidArgument, "an Attach stream must start with Join");
    }
    const Member member =
        registry_.join(request.join(), [context] { return context->IsCancelled(); });
    bool cleanly = false;
    try {
      cleanly = hold_lease(member, *stream);
    } catch (...) {
      registry_.depart(member, false);
      throw;
    }
    registry_.depart(member, cleanly);
  });
}

bool Service::hold_lease(const Member& member, AttachStream& stream) {
  v1::AttachRequest request;
  v1::AttachResponse response;
  {
    Offer offer = registry_.await_offer(member);
    const auto token = tokens_.issue({std::move(offer.fds), std::move(offer.owner_of_fds)});
    offer.grant.set_token(*token);
    *response.mutable_grant() = std::move(offer.grant);
    if (!stream.Write(response) || !stream.Read(&request)) return false;
  }
  if (!request.has_mapped()) fail(ErrorCode::kInvalidArgument, "Mapped must follow Grant");
  registry_.await_ready(member, request.mapped());
  response.mutable_ready();
  return stream.Write(response) && stream.Read(&request) && request.has_leave();
}

}  // namespace commd::daemon
