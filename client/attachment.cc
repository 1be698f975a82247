#include "client/attachment.h"

#include <sys/un.h>
#include <unistd.h>

#include <bit>
#include <climits>
#include <filesystem>

#include "client/log.h"
#include "client/remodel.h"
#include "kernels/core/fail.h"
#include "kernels/core/text.h"
#include "proto/convert.h"
#include "proto/ipc/fd_passing.h"
#include "proto/ipc/sockets.h"

#ifdef COMMD_CUDA
#include "proto/ipc/cuda_driver.h"
#endif

namespace commd::client {
namespace {

// The daemon enforces the join timeout and says who was missing. This is for a daemon that cannot.
constexpr std::chrono::seconds kDaemonPatience{15};

v1::AttachRequest::Join describe_worker(const AttachParameters& parameters) {
  v1::AttachRequest::Join join;
  join.mutable_key()->set_namespace_(parameters.client.name_space);
  join.mutable_key()->set_name(parameters.name);
  const int rank = parameters.options.rank;
  join.set_node(parameters.spec.nodes() > 1 ? rank / parameters.spec.world_size() : 0);
  join.set_rank(rank - join.node() * parameters.spec.world_size());
  join.set_join_token(parameters.options.join_token);
  join.set_pid(getpid());
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), host.size() - 1);
  join.set_pod(plain(host.data()));
  join.set_oldest_layout_version(kOldestLayoutVersion);
  join.set_newest_layout_version(kNewestLayoutVersion);
  *join.mutable_spec() = parameters.spec;
  return join;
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

std::unique_ptr<Launcher> make_launcher(RankMemory& memory) {
#ifdef COMMD_CUDA
  if (memory.platform.backend() == v1::BACKEND_CUDA) return make_cuda_launcher(memory);
#endif
  return make_host_launcher(memory);
}

/// So that the next daemon is found even if the process changes its folder.
std::string anchored(const std::string& socket) {
  std::error_code error;
  const std::string absolute = std::filesystem::absolute(socket, error);
  return !error && fd_socket_path(absolute).size() < sizeof(sockaddr_un::sun_path) ? absolute
                                                                                   : socket;
}

v1::AttachRequest as_request(const v1::AttachRequest::Join& join) {
  v1::AttachRequest request;
  *request.mutable_join() = join;
  return request;
}

}  // namespace

v1::Problem to_problem(const Error& error) {
  v1::Problem problem;
  problem.set_message(error.what());
  problem.set_code(status_code(error.code()));
  return problem;
}

// Whatever goes wrong here is told to the daemon first, so that the other ranks hear why.
Attachment::Attachment(const AttachParameters& parameters)
    : socket(anchored(parameters.client.socket)),
      join(describe_worker(parameters)),
      lease(std::make_unique<Lease>(socket)) {
  const JoinOptions& options = parameters.options;
  Platform* platform = nullptr;
  int device = 0;
  try {
    settings = Settings::from(options);
    for (const int rank : options.first_ranks) {
      require_range("a rank in first_ranks", rank, 0, kMaxRanks - 1);
      join.set_first_ranks(join.first_ranks() | only(rank));
    }
    platform =
        &platform_for(parameters.backend == Backend::kCuda ? v1::BACKEND_CUDA : v1::BACKEND_HOST);
    device = choose_device(*platform, options.device);
  } catch (const Error& error) {
    join.set_problem(error.what());
    try {
      lease->exchange(as_request(join), Lease::Clock::now() + kDaemonPatience, nullptr);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the daemon only repeats the problem
    }
    fail(error.code(), "buffer {}: {}", quote(name()), error.what());
  }

  const std::chrono::nanoseconds join_timeout(settings.join_timeout_ns);
  const auto deadline = Lease::Clock::now() + join_timeout + kDaemonPatience;
  join.mutable_spec()->set_launch(settings.launch);
  join.set_join_timeout_ms(std::chrono::ceil<std::chrono::milliseconds>(join_timeout).count());
  *join.mutable_device() = platform->devices().at(device);
  const v1::AttachResponse::Grant grant =
      lease->exchange(as_request(join), deadline, options.while_waiting).grant();
  membership = grant.membership();

  v1::AttachRequest request;
  request.mutable_mapped();
  try {
    std::vector<UniqueFd> fds = redeem_token(socket, grant.token());
    memory = std::make_unique<RankMemory>(*platform, device, join.rank(), membership, fds);
    Remodel(*memory, membership, std::span(fds).subspan(kFirstChunkFd), only(join.rank()), 0)
        .apply();
    store_shared(memory->own_status().timeout_ns, settings.timeout_ns);
    store_shared(memory->own_status().usable_bytes, memory->usable_bytes(Capacity::of(membership)));
    launcher = make_launcher(*memory);
  } catch (const Error& error) {
    *request.mutable_mapped()->mutable_problem() = to_problem(error);
  }
  lease->exchange(request, deadline, options.while_waiting);
  if (options.rank == std::countr_one(membership.layout().absent_ranks()) &&
      !grant.warning().empty())
    log(name(), grant.warning());
}

void Attachment::reattach(const std::function<void()>& while_waiting) {
  v1::AttachRequest request = as_request(join);
  *request.mutable_join()->mutable_returning() = membership;
  // Patience could only end in a lease that is dropped, which a slow daemon would take for a death.
  const auto never = Lease::Clock::time_point::max();
  lease = std::make_unique<Lease>(socket);
  const v1::AttachResponse offer = lease->exchange(request, never, while_waiting);
  redeem_token(socket, offer.handback().token(), memory->fds_to_hand_back());
  request.mutable_mapped();
  lease->exchange(request, never, while_waiting);
}

}  // namespace commd::client
