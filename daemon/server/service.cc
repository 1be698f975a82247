#include "daemon/server/service.h"

#include <sys/statvfs.h>

#include "daemon/spec/sizing.h"
#include "kernels/base/fail.h"
#include "proto/convert.h"

namespace commd::daemon {

/// `handler` takes the caller and, if it changes anything, a Cancelled.
template <class Handler>
grpc::Status Service::answer(Context& context, Handler handler, bool is_change) {
  try {
    const Connections::Peer peer = calls_.identify(context, is_change);
    // If the connection had been closed, its number could have been someone else's by then.
    if (context.IsCancelled()) return grpc::Status::CANCELLED;
    if constexpr (std::is_invocable_v<Handler, Caller>) {
      handler(peer.caller);
    } else {
      const Allowance::Hold thread = calls_.hold_thread(peer);
      // A daemon that had stalled reads a request before the news that its caller has gone.
      handler(peer.caller, [&] { return context.IsCancelled() || peer.has_hung_up(); });
    }
    return grpc::Status::OK;
  } catch (...) {
    return calls_.refuse(context);
  }
}

template <class Request, class Response>
grpc::Status Service::answer_change(Context& context, Change change, const Request& request,
                                    Response& response) {
  return answer(
      context,
      [&](Caller caller, const Cancelled& cancelled) {
        change.options = request.options();
        if constexpr (std::is_same_v<Request, v1::ChangeMembersRequest>) {
          change.add = to_rank_set(request.add());
          change.remove = to_rank_set(request.remove());
          const bool names_ranks = (change.add | change.remove) != 0;
          if (request.has_readmit_within_ms()) {
            if (names_ranks || !change.is_collective())
              fail_invalid("readmit_within_ms is for a member's request that names no rank");
            change.readmit_within = timeout_of("readmit_within_ms", request.readmit_within_ms());
          } else if (!names_ranks) {
            fail_invalid("no rank was named");
          }
        }
        Outcome outcome = registry_.change(caller, Key::or_alias(request.key()), change, cancelled);
        *response.mutable_buffer() = std::move(outcome.buffer);
        *response.mutable_report() = std::move(outcome.report);
      },
      true);
}

grpc::Status Service::ListDevices(Context* context, const v1::ListDevicesRequest* /*request*/,
                                  v1::ListDevicesResponse* response) {
  return answer(*context, [&](Caller) {
    response->set_backend(platform_.backend());
    response->mutable_devices()->Add(platform_.devices().begin(), platform_.devices().end());
    response->set_daemon_version(COMMD_VERSION);
    response->set_daemon_id(registry_.daemon_id());
    response->set_draining(draining_);
    if (struct statvfs shm{}; statvfs("/dev/shm", &shm) == 0 && (shm.f_flag & ST_RDONLY) == 0)
      response->set_shm_free_bytes(static_cast<std::int64_t>(shm.f_bavail * shm.f_frsize));
    for (const auto& [topic, text] : registry_.problems()) response->add_problems(text);
    for (v1::DeviceUse& use : registry_.device_uses()) *response->add_uses() = std::move(use);
  });
}

grpc::Status Service::CreateBuffer(Context* context, const v1::CreateBufferRequest* request,
                                   v1::CreateBufferResponse* response) {
  return answer(*context, [&](Caller caller, const Cancelled& cancelled) {
    *response->mutable_buffer() = registry_.create(caller, *request, cancelled);
  });
}

grpc::Status Service::GetBuffer(Context* context, const v1::GetBufferRequest* request,
                                v1::GetBufferResponse* response) {
  return answer(*context, [&](Caller caller) {
    *response->mutable_buffer() = registry_.get(caller, Key::or_alias(request->key()));
  });
}

grpc::Status Service::ListBuffers(Context* context, const v1::ListBuffersRequest* request,
                                  v1::ListBuffersResponse* response) {
  return answer(*context, [&](Caller caller) {
    for (v1::Buffer& buffer : registry_.list(caller, request->namespace_()))
      *response->add_buffers() = std::move(buffer);
  });
}

grpc::Status Service::EstimateBuffer(Context* context, const v1::EstimateBufferRequest* request,
                                     v1::EstimateBufferResponse* response) {
  // Measured on an H100 with driver 580. The driver offers no way to ask without opening one.
  constexpr std::int64_t kContextBytes = 530 * kMiB;
  return answer(*context, [&](Caller) {
    const v1::BufferSpec& spec = request->spec();
    validate(spec);
    *response->mutable_memory() = memory_use(plan_layout(spec, false, platform_.granularity()));
    response->set_total_bytes(total_bytes(response->memory()) * spec.world_size());
    if (platform_.backend() == v1::BACKEND_CUDA && spec.launch() != v1::LAUNCH_INLINE) {
      response->set_context_bytes(kContextBytes);
    }
  });
}

grpc::Status Service::CreateJoinToken(Context* context, const v1::CreateJoinTokenRequest* request,
                                      v1::CreateJoinTokenResponse* response) {
  return answer(*context, [&](Caller caller) {
    response->set_join_token(registry_.make_join_token(caller, request->nodes()));
  });
}

grpc::Status Service::DestroyBuffer(Context* context, const v1::DestroyBufferRequest* request,
                                    v1::DestroyBufferResponse* response) {
  return answer(
      *context,
      [&](Caller caller, const Cancelled& cancelled) {
        response->set_existed(
            registry_.destroy(caller, Key::or_alias(request->key()), request->force(), cancelled));
      },
      true);
}

grpc::Status Service::ResizeBuffer(Context* context, const v1::ResizeBufferRequest* request,
                                   v1::ResizeBufferResponse* response) {
  return answer_change(*context, {.kind = Change::kResize, .sizes = *request}, *request, *response);
}

grpc::Status Service::SuspendBuffer(Context* context, const v1::SuspendBufferRequest* request,
                                    v1::SuspendBufferResponse* response) {
  return answer_change(*context, {Change::kSuspend}, *request, *response);
}

grpc::Status Service::ResumeBuffer(Context* context, const v1::ResumeBufferRequest* request,
                                   v1::ResumeBufferResponse* response) {
  return answer_change(*context, {Change::kResume}, *request, *response);
}

grpc::Status Service::ResetBuffer(Context* context, const v1::ResetBufferRequest* request,
                                  v1::ResetBufferResponse* response) {
  return answer_change(*context,
                       {.kind = Change::kReset,
                        .join_token = request->join_token(),
                        .group_token = request->group_token()},
                       *request, *response);
}

grpc::Status Service::ChangeMembers(Context* context, const v1::ChangeMembersRequest* request,
                                    v1::ChangeMembersResponse* response) {
  return answer_change(*context, {Change::kReset}, *request, *response);
}

grpc::Status Service::MaskRanks(Context* context, const v1::MaskRanksRequest* request,
                                v1::MaskRanksResponse* response) {
  return answer(*context, [&](Caller caller, const Cancelled& cancelled) {
    *response->mutable_buffer() = registry_.mask(caller, Key::or_alias(request->key()),
                                                 to_rank_set(request->ranks()), cancelled);
  });
}

grpc::Status Service::DumpBuffer(Context* context, const v1::DumpBufferRequest* request,
                                 v1::DumpBufferResponse* response) {
  return answer(*context, [&](Caller caller) {
    const auto whole = request->has_whole() ? std::optional(request->whole()) : std::nullopt;
    for (v1::Dump& dump : registry_.dump(caller, Key::or_alias(request->key()), whole))
      *response->add_dumps() = std::move(dump);
  });
}

grpc::Status Service::WatchBuffers(Context* context, const v1::WatchBuffersRequest* request,
                                   grpc::ServerWriter<v1::WatchBuffersResponse>* stream) {
  return answer(*context, [&](Caller caller, const Cancelled& cancelled) {
    watches_.require(caller.uid, 1);
    const Allowance::Hold watch = watches_.hold(caller.uid, 1);
    const std::shared_ptr<Watcher> watcher = registry_.watch(caller, *request);
    stream->SendInitialMetadata();
    while (!cancelled()) {
      const auto event = watcher->next(10 * kCancelCheck);
      if (event && !stream->Write(*event)) return;
    }
  });
}

}  // namespace commd::daemon
