#pragma once

#include <atomic>

#include "commd/v1/buffer_service.grpc.pb.h"
#include "daemon/connections.h"
#include "daemon/registry.h"

namespace commd::daemon {

class Service final : public v1::BufferService::Service {
 public:
  Service(const Platform& platform, Registry& registry, Connections& connections)
      : platform_(platform), registry_(registry), connections_(connections) {}

  void mark_draining() { draining_ = true; }

 private:
  using Context = grpc::ServerContext;
  using AttachStream = grpc::ServerReaderWriter<v1::AttachResponse, v1::AttachRequest>;

#define COMMD_UNARY(name)                                               \
  grpc::Status name(Context* context, const v1::name##Request* request, \
                    v1::name##Response* response) override
  COMMD_UNARY(ListDevices);
  COMMD_UNARY(CreateBuffer);
  COMMD_UNARY(GetBuffer);
  COMMD_UNARY(ListBuffers);
  COMMD_UNARY(EstimateBuffer);
  COMMD_UNARY(CreateJoinToken);
  COMMD_UNARY(DestroyBuffer);
  COMMD_UNARY(ResizeBuffer);
  COMMD_UNARY(SuspendBuffer);
  COMMD_UNARY(ResumeBuffer);
  COMMD_UNARY(ResetBuffer);
  COMMD_UNARY(ChangeMembers);
  COMMD_UNARY(MaskRanks);
  COMMD_UNARY(DumpBuffer);
#undef COMMD_UNARY
  grpc::Status WatchBuffers(Context* context, const v1::WatchBuffersRequest* request,
                            grpc::ServerWriter<v1::WatchBuffersResponse>* stream) override;
  grpc::Status Attach(Context* context, AttachStream* stream) override;

  template <class Handler>
  grpc::Status answer(Context& context, Handler handler);
  template <class Request, class Response>
  grpc::Status answer_change(Context& context, Change change, const Request& request,
                             Response& response);
  /// Takes a member from its Join to the end of its lease. True if it said goodbye.
  bool hold_lease(Context& context, const std::shared_ptr<Member>& member, AttachStream& stream);

  const Platform& platform_;
  Registry& registry_;
  Connections& connections_;
  std::atomic<bool> draining_ = false;
};

}  // namespace commd::daemon
