#pragma once

#include <atomic>

#include "commd/v1/buffer_service.grpc.pb.h"
#include "daemon/server/calls.h"

namespace commd::daemon {

/// The calls other than Attach, which is for Leases.
class Service final : public v1::BufferService::WithAsyncMethod_Attach<v1::BufferService::Service> {
 public:
  Service(const Platform& platform, Registry& registry, Calls& calls)
      : platform_(platform), registry_(registry), calls_(calls) {}

  void mark_draining() { draining_ = true; }

 private:
  using Context = grpc::ServerContext;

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

  template <class Handler>
  grpc::Status answer(Context& context, Handler handler, bool is_change = false);
  template <class Request, class Response>
  grpc::Status answer_change(Context& context, Change change, const Request& request,
                             Response& response);

  const Platform& platform_;
  Registry& registry_;
  Calls& calls_;
  Allowance watches_{"watches", "end some", [] { return 256; }};
  std::atomic<bool> draining_ = false;
};

}  // namespace commd::daemon
