#include "client/attachment.h"

#include <unistd.h>

#include "client/watchdog.h"
#include "kernels/core/fail.h"
#include "kernels/core/text.h"
#include "proto/convert.h"
#include "proto/ipc/sockets.h"

#ifdef COMMD_CUDA
#include "proto/ipc/cuda_driver.h"
#endif

namespace commd::client {
namespace {

// The daemon enforces the join timeout and says who was missing. This is for a daemon that cannot.
constexpr std::chrono::seconds kDaemonPatience{15};

v1::AttachRequest join_request(const AttachParameters& parameters) {
  v1::AttachRequest request;
  v1::AttachRequest::Join& join = *request.mutable_join();
  join.mutable_key()->set_namespace_(parameters.client.name_space);
  join.mutable_key()->set_name(parameters.name);
  join.set_rank(parameters.options.rank);
  join.set_pid(getpid());
  join.set_layout_version(kLayoutVersion);
  const AllReduceSpec& spec = parameters.spec;
  *join.mutable_spec() =
      to_proto(spec.world_size, spec.max_tokens, spec.hidden, spec.dtype, spec.arena_bytes);
  return request;
}

int choose_device(const Platform& platform, std::optional<int> wanted) {
  if (platform.backend() == v1::BACKEND_HOST) {
    if (!wanted || *wanted == kHostDevice) return 0;
    fail(ErrorCode::kInvalidArgument, "cuda:{} was asked for, but the daemon runs the host backend",
         *wanted);
  }
#ifdef COMMD_CUDA
  if (!wanted) return gpu::current_device();
#endif
  const int device = wanted.value_or(0);
  if (device < 0 || device >= std::ssize(platform.devices())) {
    fail(ErrorCode::kInvalidArgument,
         "the daemon runs the cuda backend, and device {} is not one of this process's {} GPUs",
         device, platform.devices().size());
  }
  return device;
}

std::unique_ptr<Launcher> make_launcher([[maybe_unused]] const AttachParameters& parameters,
                                        const RankMemory& memory) {
#ifdef COMMD_CUDA
  if (parameters.backend == Backend::kCuda)
    return make_cuda_launcher(memory, parameters.spec.dtype);
#endif
  return make_host_launcher(memory);
}

}  // namespace

// Whatever goes wrong here is told to the daemon first, so that the other ranks hear why.
Attachment::Attachment(const AttachParameters& parameters) : lease(parameters.client.socket) {
  const JoinOptions& options = parameters.options;
  v1::AttachRequest request = join_request(parameters);
  Platform* platform = nullptr;
  int device = 0;
  try {
    settings = Settings::from(options);
    platform =
        &platform_for(parameters.backend == Backend::kCuda ? v1::BACKEND_CUDA : v1::BACKEND_HOST);
    device = choose_device(*platform, options.device);
  } catch (const Error& error) {
    request.mutable_join()->set_problem(error.what());
    try {
      lease.exchange(request, Lease::Clock::now() + kDaemonPatience, nullptr);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the daemon only repeats the problem
    }
    fail(error.code(), "buffer {}: {}", quote(parameters.name), error.what());
  }

  const std::chrono::nanoseconds join_timeout(settings.join_timeout_ns);
  const auto deadline = Lease::Clock::now() + join_timeout + kDaemonPatience;
  v1::AttachRequest::Join& join = *request.mutable_join();
  join.mutable_spec()->set_launch(settings.launch);
  join.set_join_timeout_ms(std::chrono::ceil<std::chrono::milliseconds>(join_timeout).count());
  *join.mutable_device() = platform->devices().at(device);
  const v1::AttachResponse::Grant grant =
      lease.exchange(request, deadline, options.while_waiting).grant();

  v1::AttachRequest::Mapped& mapped = *request.mutable_mapped();
  try {
    memory = std::make_unique<RankMemory>(*platform, device, options.rank, grant,
                                          redeem_token(parameters.client.socket, grant.token()));
    store_shared(memory->status().ranks[options.rank].timeout_ns, settings.timeout_ns);
    launcher = make_launcher(parameters, *memory);
  } catch (const Error& error) {
    mapped.set_problem(error.what());
    mapped.set_code(status_code(error.code()));
  }
  lease.exchange(request, deadline, options.while_waiting);
  if (options.rank == 0 && !grant.warning().empty()) {
    log(fmt::format("buffer {}: {}", quote(parameters.name), grant.warning()));
  }
}

}  // namespace commd::client
