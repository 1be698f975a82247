#pragma once

#include "commd/v1/buffer_service.grpc.pb.h"
#include "daemon/registry.h"
#include "daemon/tokens.h"

namespace commd::daemon {

class Service final : public v1::BufferService::Service {
 public:
  Service(const Platform& platform, Registry& registry, Tokens& tokens)
      : platform_(platform), registry_(registry), tokens_(tokens) {}

 private:
  using Context = grpc::ServerContext;
  using AttachStream = grpc::ServerReaderWriter<v1::AttachResponse, v1::AttachRequest>;

  grpc::Status ListDevices(Context* context, const v1::ListDevicesRequest* request,
                           v1::ListDevicesResponse* response) override;
  grpc::Status CreateBuffer(Context* context, const v1::CreateBufferRequest* request,
                            v1::CreateBufferResponse* response) override;
  grpc::Status GetBuffer(Context* context, const v1::GetBufferRequest* request,
                         v1::GetBufferResponse* response) override;
  grpc::Status ListBuffers(Context* context, const v1::ListBuffersRequest* request,
                           v1::ListBuffersResponse* response) override;
  grpc::Status EstimateBuffer(Context* context, const v1::EstimateBufferRequest* request,
                              v1::EstimateBufferResponse* response) override;
  grpc::Status DestroyBuffer(Context* context, const v1::DestroyBufferRequest* request,
                             v1::DestroyBufferResponse* response) override;
  grpc::Status Attach(Context* context, AttachStream* stream) override;

  /// Takes a member from its offer to the end of its lease. True if it said goodbye.
  bool hold_lease(const Member& member, AttachStream& stream);

  const Platform& platform_;
  Registry& registry_;
  Tokens& tokens_;
};

}  // namespace commd::daemon
