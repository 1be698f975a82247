#include "daemon/relay/relay_manager.h"

#include "daemon/auth/random_id.h"
#include "kernels/base/fail.h"
#include "proto/ipc/relay.h"

namespace commd::daemon {
namespace {

constexpr std::chrono::minutes kTokenLife{10};
constexpr int kMaxUnusedTokens = 16;

/// It starts with the version of what daemons say to each other.
std::string terms_of(const v1::Membership& group) {
  return fmt::format("{}{}{} (protocol 2)", summarise(group.spec()),
                     group.spec().no_peer_access() ? ", without peer access" : "",
                     group.suspended() ? ", suspended" : "");
}

}  // namespace

RelayManager::RelayManager(Platform& platform, const Config& config, Executor& executor)
    : platform_(platform), config_(config), executor_(executor), daemon_id_(random_id()) {}

const nccl::Library& RelayManager::nccl() {
  if (nccl_) return *nccl_;
  const bool on_host = platform_.backend() == v1::BACKEND_HOST;
  std::unique_ptr<nccl::Library> library;
  try {
    if (!on_host || config_.nccl_library != nccl::kDefaultLibrary)
      library = std::make_unique<nccl::Library>(config_.nccl_library);
  } catch (const Error& error) {
    fail(error.code(), "{}; install it beside the daemon, or set nccl_library", error.what());
  }
  if (on_host && !(library && library->takes_host_memory())) {
    fail(ErrorCode::kUnavailable,
         "going over NCCL needs GPUs, and this daemon runs the host backend");
  }
  return *(nccl_ = std::move(library));
}

std::string RelayManager::make_token(uid_t uid, int nodes) {
  require_range("nodes", nodes, 2, kMaxIslands);
  if (std::ranges::count_if(issued_, [&](const auto& item) { return item.second.uid == uid; }) >=
      kMaxUnusedTokens) {
    fail(ErrorCode::kOutOfMemory,
         "uid {} has {} join tokens that are unused; each lasts {} minutes", uid, kMaxUnusedTokens,
         kTokenLife.count());
  }
  expect_ports();
  v1::JoinToken token;
  token.set_daemon_id(daemon_id_);
  token.set_nodes(nodes);
  token.set_address(Rendezvous(nccl(), 1).address());
  token.set_secret(fmt::format("{:x}{:x}", random_id(), random_id()));
  auto coordinator = std::make_unique<Coordinator>(token, config_.node_timeout);
  std::string text = encode_token(token);
  issued_.emplace(text, Issued{uid, Clock::now() + kTokenLife, std::move(coordinator)});
  return text;
}

void RelayManager::check_token(const std::string& text, uid_t uid, const v1::BufferSpec& spec,
                               int node) {
  if (is_relayed(spec)) nccl();
  if (count_nodes(spec) == 1) {
    if (!text.empty()) fail_invalid("it is on one node, and so takes no join token");
    return;
  }
  if (text.empty()) {
    fail_invalid("it spans {} nodes, and so needs a fresh join token from the daemon of node 0",
                 spec.nodes());
  }
  const v1::JoinToken token = decode_token(text);
  if (token.nodes() != spec.nodes())
    fail_invalid("the join token is for {} nodes, not {}", token.nodes(), spec.nodes());
  if (node == 0 && token.daemon_id() != daemon_id_) {
    fail_invalid(
        "the join token is stale or another daemon's; the daemon of node 0 must make a fresh one");
  }
  if (node != 0 && token.daemon_id() == daemon_id_)
    fail_invalid("this daemon made the join token, and so is node 0, not node {}", node);
  const auto issued = issued_.find(text);
  if (std::ranges::count(used_, text) > 0 || (node == 0 && issued == issued_.end())) {
    fail_invalid(
        "the join token is stale: each serves one try, within {} minutes; make a fresh one",
        kTokenLife.count());
  }
  if (node == 0 && issued->second.uid != uid && !config_.admin_uids.contains(issued->second.uid))
    fail(ErrorCode::kPermissionDenied, "the join token is another user's");
}

void RelayManager::withdraw_token(const std::string& text, uid_t uid) {
  if (const auto issued = issued_.find(text); issued != issued_.end() && issued->second.uid == uid)
    issued_.erase(issued);
}

/// NCCL loads its kernels with a device's first communicator. That may wait for those that run, so
/// it is done now, under the pause.
void RelayManager::prepare(int device) {
  const auto paused = executor_.pause_devices();
  const std::lock_guard loading(loading_);
  if (prepared_.contains(device) || platform_.backend() == v1::BACKEND_HOST) return;
  Queue queue(platform_, device);
  queue.select();
  const Rendezvous rendezvous(nccl(), 1);
  const nccl::Communicator alone(nccl(), rendezvous.ids().front(), 1, 0, queue.stream(),
                                 {.blocking = true});
  prepared_.emplace(device, std::move(queue));
}

std::shared_ptr<const Lanes> RelayManager::load(const std::shared_ptr<const Storage>& storage,
                                                const v1::Membership& group, GpuShare share) {
  executor_.open(storage->devices());
  for (const int device : storage->devices()) {
    prepare(device);
    // Other buffers' rounds get in between, or their nodes could give up on them.
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  if (group.suspended()) return nullptr;
  return executor_.make<Lanes>(platform_, storage, group.spec(), first_rank_of(group), share);
}

std::shared_ptr<RelayedBuffer> RelayManager::start(const std::string& name,
                                                   const v1::Membership& group,
                                                   const std::shared_ptr<const Storage>& storage,
                                                   std::shared_ptr<const Lanes> lanes,
                                                   const std::string& token,
                                                   Clock::time_point deadline) {
  constexpr std::size_t kMaxUsed = 1024;
  expect_ports();
  RelayedBuffer::Start start{
      {platform_, executor_, budget_, nccl(), token.empty() ? v1::JoinToken() : decode_token(token),
       group.node(), count_nodes(group.spec()), topology_of(group.spec()), storage->devices(),
       config_.node_timeout},
      name,
      terms_of(group),
      group.spec().has_moe(),
      storage->page(),
      std::move(lanes),
      deadline,
      group.revision()};
  if (auto issued = issued_.extract(token))
    start.coordinator = std::move(issued.mapped().coordinator);
  if (used_.size() == kMaxUsed) used_.pop_front();
  used_.push_back(token);
  const auto span = buffers_.emplace_back(std::make_shared<RelayedBuffer>(std::move(start)));
  return {span.get(), [span](RelayedBuffer* /*same*/) { span->stop(); }};
}

void RelayManager::expect_ports() {
  // NCCL's monitor, if it has been turned on, has ports that must stay.
  const char* monitor = std::getenv("NCCL_RAS_ENABLE");  // NOLINT(concurrency-mt-unsafe)
  if (!sweep_ && monitor != nullptr && std::string_view(monitor) == "0") sweep_.emplace();
}

void RelayManager::tick() {
  if (const std::unique_lock idle(loading_, std::try_to_lock); idle) {
    for (const auto& [device, queue] : prepared_) static_cast<void>(queue.is_idle());
  }
  std::erase_if(issued_,
                [now = Clock::now()](const auto& item) { return item.second.expires < now; });
  std::erase_if(buffers_,
                [](const std::shared_ptr<RelayedBuffer>& span) { return span->has_ended(); });
  if (issued_.empty() && buffers_.empty()) sweep_.reset();
}

}  // namespace commd::daemon
