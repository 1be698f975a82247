#include "client/control/attachment.h"

#include <sys/un.h>
#include <unistd.h>

#include <bit>
#include <climits>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "client/control/wait_for_daemon.h"
#include "client/memory/pending_remap.h"
#include "client/process/log.h"
#include "kernels/base/fail.h"
#include "kernels/base/interruption.h"
#include "kernels/base/text.h"
#include "proto/convert.h"
#include "proto/ipc/fd_passing.h"
#include "proto/ipc/sockets.h"
#include "proto/platform/nccl.h"

#ifdef COMMD_CUDA
#include "proto/platform/cuda_driver.h"
#endif

namespace commd::client {
namespace {

// The daemon enforces the join timeout and says who was missing. This is for a daemon that cannot.
constexpr std::chrono::seconds kDaemonTimeout{15};

v1::AttachRequest::Join describe_worker(const AttachParameters& parameters) {
  v1::AttachRequest::Join join;
  join.mutable_key()->set_namespace_(parameters.client.name_space);
  join.mutable_key()->set_name(parameters.name);
  const int rank = parameters.options.rank;
  join.set_node(parameters.spec.nodes() > 1 ? rank / parameters.spec.world_size() : 0);
  join.set_rank(rank - join.node() * parameters.spec.world_size());
  join.set_join_token(parameters.options.join_token);
  join.mutable_job()->set_name(plain(job_name(parameters.options)));
  join.mutable_job()->set_group_token(plain(parameters.options.group_token));
  join.set_nccl_p2p_disabled(nccl::is_p2p_disabled());
  join.set_refuses_relay(!parameters.options.may_relay);
  join.set_pid(getpid());
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), host.size() - 1);
  join.set_pod(plain(host.data()));
  join.set_layout_version(kLayoutVersion);
  join.set_version(COMMD_VERSION);
  if (const std::optional<Purpose>& purpose = parameters.options.purpose) {
    join.mutable_purpose()->set_engine(plain(purpose->engine));
    join.mutable_purpose()->set_engine_version(plain(purpose->engine_version));
    join.mutable_purpose()->set_group(plain(purpose->group));
    join.mutable_purpose()->set_drop_in(plain(purpose->drop_in));
  }
  *join.mutable_spec() = parameters.spec;
  if (const Checkpoint* checkpoint = parameters.checkpoint) {
    *join.mutable_restoring() = checkpoint->membership;
    if (parameters.spec.moe().elastic()) join.set_first_ranks(checkpoint->members);
  }
  return join;
}

std::int64_t process_age_ms() {
  constexpr int kStartField = 22;  // Of proc_pid_stat(5). The second may have spaces.
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int field = 3; field < kStartField; ++field) fields >> line;
  std::int64_t start_ticks = 0;
  fields >> start_ticks;
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000 - start_ticks * 1000 / sysconf(_SC_CLK_TCK);
}

std::unique_ptr<Lease> open_lease(const std::string& socket) {
  try {
    return std::make_unique<Lease>(socket);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnavailable) throw;
    throw DaemonAway(error.what());
  }
}

int choose_device(const Platform& platform, std::optional<int> wanted, [[maybe_unused]] int rank) {
  if (platform.backend() == v1::BACKEND_HOST) {
    if (!wanted || *wanted == kHostDevice) return 0;
    fail_invalid("cuda:{} was asked for, but the daemon runs the host backend", *wanted);
  }
#ifdef COMMD_CUDA
  if (!wanted)
    return gpu::current_or_first_choice(std::max(rank, 0) %
                                        static_cast<int>(platform.devices().size()));
#endif
  const int device = wanted.value_or(0);
  if (device < 0 || device >= std::ssize(platform.devices())) {
    fail_invalid(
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

/// A graph keeps the way in which it was launched.
void require_like_group(const v1::Membership& earlier, const v1::Membership& now) {
  const auto describe = [](const v1::Membership& group) {
    return fmt::format("{} launch{}, {} rank(s) on a GPU of {} SMs, and {}",
                       name_of(group.launch()), group.concurrent_with_daemon() ? " under MPS" : "",
                       group.ranks_per_gpu(), group.sm_count(),
                       is_relayed(group.spec()) ? "NCCL" : "peer access");
  };
  if (describe(earlier) == describe(now)) return;
  fail(ErrorCode::kMismatch, "before the checkpoint it had {}, but now it would have {}",
       describe(earlier), describe(now));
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
    : socket(anchored(parameters.client.socket)), join(describe_worker(parameters)) {
  const JoinOptions& options = parameters.options;
  Platform* platform = nullptr;
  int device = 0;
  try {
    settings = parameters.checkpoint != nullptr ? parameters.checkpoint->settings
                                                : Settings::from(options);
    for (const int rank : options.first_ranks) {
      require_range("a rank in first_ranks", rank, 0, kMaxRanks - 1);
      join.set_first_ranks(join.first_ranks() | only(rank));
    }
    platform =
        &platform_for(parameters.backend == Backend::kCuda ? v1::BACKEND_CUDA : v1::BACKEND_HOST);
    device = choose_device(*platform, options.device, join.rank());
  } catch (const Error& error) {
    join.set_problem(error.what());
    try {
      Lease(socket).exchange(as_request(join), Clock::now() + kDaemonTimeout);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the daemon only repeats the problem
    }
    fail(error.code(), "buffer {}: {}", quote(name()), error.what());
  }

  const auto deadline =
      Clock::now() + std::chrono::nanoseconds(parameters.checkpoint != nullptr
                                                  ? parameters.checkpoint->restore_timeout_ns
                                                  : settings.join_timeout_ns);
  join.mutable_spec()->set_launch(settings.launch);
  *join.mutable_device() = platform->devices().at(device);
  while (true) {
    try {
      if (try_to_join(*platform, device, deadline, parameters.checkpoint)) return;
    } catch (const DaemonAway&) {
      // The page says whether the others have begun. If so, the next daemon adopts this rank too.
      if (launcher &&
          memory->page.host().change.settle(membership.revision(), ChangeDecision::kAborted))
        return;
      if (Clock::now() >= deadline) throw;
    }
    launcher.reset();
    if (parameters.checkpoint != nullptr) parameters.checkpoint->memory->detach();
    memory.reset();
    lease.reset();
    std::this_thread::sleep_for(Interruption::kInterval);
    ClientOptions client = parameters.client;
    const std::chrono::duration<double> left = deadline - Clock::now();
    client.wait_s = std::clamp(left.count(), 0.0, client.wait_s.value_or(0));
    wait_for_daemon(client);
  }
}

bool Attachment::try_to_join(Platform& platform, int device, Clock::time_point deadline,
                             const Checkpoint* checkpoint) {
  using std::chrono::milliseconds;
  lease = open_lease(socket);
  join.set_join_timeout_ms(
      std::max(std::chrono::ceil<milliseconds>(deadline - Clock::now()), milliseconds(1)).count());
  join.set_age_ms(process_age_ms());
  const v1::AttachResponse::Grant grant =
      lease->exchange(as_request(join), deadline + kDaemonTimeout).grant();
  membership = grant.membership();

  v1::AttachRequest request;
  request.mutable_mapped();
  try {
    map_memory(platform, device, grant.token(), checkpoint);
  } catch (const Error& error) {
    *request.mutable_mapped()->mutable_problem() = to_problem(error);
  }
  try {
    lease->exchange(request, deadline + kDaemonTimeout);
  } catch (const Error& error) {
    // Every rank gets the same error, so all try again or none does.
    if (!grant.is_tentative() || error.code() != ErrorCode::kInternal || join.cannot_import())
      throw;
    if (request.mapped().has_problem()) log(name(), request.mapped().problem().message());
    join.set_cannot_import(true);
    return false;
  }
  if (memory->rank == std::countr_one(membership.layout().absent_ranks()) &&
      !grant.warning().empty())
    log(name(), grant.warning());
  return true;
}

void Attachment::map_memory(Platform& platform, int device, const std::string& token,
                            const Checkpoint* checkpoint) {
  require_same_layout(kLayoutVersion, membership.layout_version());
  if (checkpoint != nullptr) require_like_group(checkpoint->membership, membership);
  std::vector<UniqueFd> fds = redeem_token(socket, token);
  memory = checkpoint != nullptr
               ? checkpoint->memory
               : std::make_shared<RankMemory>(platform, device, join.rank(), membership);
  const Capacity capacity = Capacity::of(membership);
  if (const std::int64_t pinned_bytes = memory->arena->pinned_bytes();
      !capacity.suspended && pinned_bytes > capacity.arena_bytes) {
    fail(ErrorCode::kConflict, "it has tensors in the first {} of its arena, which now has only {}",
         human_bytes(pinned_bytes), human_bytes(capacity.arena_bytes));
  }
  memory->attach(membership, fds);
  PendingRemap(*memory, membership, std::span(fds).subspan(kFirstChunkFd), only(join.rank()), 0)
      .apply();
  store_sys(memory->own_status().timeout_ns, settings.timeout_ns);
  store_sys(memory->own_status().usable_bytes, memory->usable_bytes(capacity));
  launcher = make_launcher(*memory);
  starts_guarded = memory->live_graphs.furthest().bytes > memory->usable_bytes(capacity);
  if (starts_guarded) launcher->order_gate({GateOrder::kGuard});
}

Error Attachment::with_context(const Error& error) const {
  return {error.code(), fmt::format("buffer {}: {}", quote(name()), error.what())};
}

void Attachment::reattach() {
  v1::AttachRequest request = as_request(join);
  *request.mutable_join()->mutable_returning() = membership;
  request.mutable_join()->clear_restoring();
  // A timeout could only drop the lease, which a slow daemon would take for a death.
  const auto never = Clock::time_point::max();
  lease = open_lease(socket);
  const v1::AttachResponse offer = lease->exchange(request, never);
  redeem_token(socket, offer.handback().token(), memory->fds_to_hand_back());
  request.mutable_mapped();
  lease->exchange(request, never);
}

}  // namespace commd::client
