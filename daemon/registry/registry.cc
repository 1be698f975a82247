#include "daemon/registry/registry.h"

#include <spdlog/spdlog.h>

#include "daemon/buffer/worker_request.h"
#include "daemon/registry/config_check.h"
#include "kernels/core/names.h"
#include "kernels/core/trace_range.h"

namespace commd::daemon {

Registry::Registry(Platform& platform, Config config, Tokens& tokens,
                   std::filesystem::path state_folder, bool may_have_orphans)
    : services_(platform, std::move(config), tokens, std::move(state_folder)),
      has_inherited_(recovery_.load_records() || may_have_orphans) {
  if (!has_inherited_) check_consistency(services_.config);
  config_.apply_all(!has_inherited_);
}

v1::Buffer Registry::create(Caller caller, const v1::CreateBufferRequest& request,
                            const Cancelled& cancelled) {
  const Key key = Key::from(request.key());
  Lock lock(services_.mutex);
  try {
    services_.require_serving();
    require_wanted(cancelled);
    validate(request);
    if (const BufferPtr made =
            buffers_.find(key) ? nullptr : buffers_.create(&lock, caller, request, false))
      return made->describe();
    const BufferPtr buffer = buffers_.find(key);
    const v1::Record& record = buffer->record();
    require_use(services_.config, caller, record);
    if (auto difference = find_difference(record, request.spec())) throw Error(*difference);
    if (!record.persistent()) fail(ErrorCode::kConflict, "workers have already created it");
    if (!request.device_uuids().empty() &&
        !std::ranges::equal(request.device_uuids(), record.device_uuids()))
      fail(ErrorCode::kMismatch, "it exists on other devices");
    return buffer->describe();
  } catch (const Error& error) {
    throw key.with_context(error);
  }
}

bool Registry::destroy(Caller caller, const Key& key, bool force, const Cancelled& cancelled) {
  const Lock lock(services_.mutex);
  services_.require_serving();
  require_wanted(cancelled);
  admission_.forget_refusals(caller.uid, key);
  const BufferPtr buffer = buffers_.find(caller, key);
  if (!buffer) return false;
  if (const WorkerGroup* group = buffer->group().get(); !force && buffer->is_in_use()) {
    fail(ErrorCode::kConflict, "{} is in use by {}; stop them, or force it to fail them",
         key.label(),
         group != nullptr ? name_ranks(group->attached() | group->absent(), group->first_rank())
                          : "workers of the last daemon");
  }
  buffer->destroy("destroyed by " + caller.label());
  return true;
}

Outcome Registry::change(Caller caller, const Key& key, const Change& change,
                         const Cancelled& cancelled) {
  const TraceRange range("change");
  Lock lock(services_.mutex);
  const BufferPtr buffer = buffers_.get(caller, key);
  try {
    const bool by_worker = change.options.has_participant();
    const auto timeout = by_worker
                             ? timeout_of("timeout_ms", change.options.participant().timeout_ms())
                             : kOperatorsTimeout;
    buffer->follow_mask();
    const ChangeRequest request{caller, change, cancelled, Clock::now() + timeout};
    return by_worker ? WorkerRequest(services_, lock, *buffer, request).run()
                     : Reconfiguration(services_, lock, *buffer, request).run();
  } catch (const Error& error) {
    services_.require_serving();  // If that is the cause, the caller may ask the next daemon.
    spdlog::warn("{}: refused {}: {}", key.label(), caller.label(), error.what());
    throw key.with_context(error);
  }
}

v1::Buffer Registry::mask(Caller caller, const Key& key, RankSet ranks,
                          const Cancelled& cancelled) {
  using State = ManagedBuffer::State;
  Lock lock(services_.mutex);
  const BufferPtr buffer = buffers_.get(caller, key);
  try {
    require_elastic(buffer->record().spec(), ranks);
    if (ranks == 0) fail_invalid("no rank was named");
    buffer->await_turn(lock, cancelled, true);
    services_.require_serving();
    if (buffer->is(State::kAwaitingWorkers))
      fail(ErrorCode::kUnavailable, "its workers are not back yet");
    if (!buffer->is(State::kRunning)) fail(ErrorCode::kConflict, "no group is running on it");
    if (!buffer->group()->page().status.mask(ranks, buffer->group()->world_size()))
      fail_invalid("masking {} would leave it with no rank; destroy it instead", name_ranks(ranks));
  } catch (const Error& error) {
    throw key.with_context(error);
  }
  spdlog::info("{}: {} asked to mask {}", key.label(), caller.label(), name_ranks(ranks));
  buffer->follow_group(lock, true);
  return buffer->describe();
}

std::string Registry::make_join_token(Caller caller, int nodes) {
  const Lock lock(services_.mutex);
  services_.require_serving();
  return services_.relays.make_token(caller.uid, nodes);
}

v1::Buffer Registry::get(Caller caller, const Key& key) {
  const Lock lock(services_.mutex);
  return buffers_.get(caller, key)->describe();
}

std::vector<v1::Buffer> Registry::list(Caller caller, const std::string& name_space) {
  const Lock lock(services_.mutex);
  std::vector<v1::Buffer> listed;
  for (const BufferPtr& buffer : buffers_.all()) {
    if ((name_space.empty() || buffer->key().name_space == name_space) &&
        may_use(services_.config, caller, buffer->record()))
      listed.push_back(buffer->describe());
  }
  return listed;
}

std::shared_ptr<Watcher> Registry::watch(Caller caller, const v1::WatchBuffersRequest& filter) {
  auto watcher = std::make_shared<Watcher>(caller, filter);
  const Lock lock(services_.mutex);
  for (const BufferPtr& buffer : buffers_.all())
    services_.events.introduce(*watcher, buffer->describe());
  services_.events.subscribe(watcher);
  return watcher;
}

std::vector<v1::Dump> Registry::dump(Caller caller, const Key& key, std::optional<int> whole) {
  constexpr std::size_t kMaxDumps = 4;
  const Lock lock(services_.mutex);
  std::vector<const v1::Dump*> all = services_.events.past_dumps(caller, key);
  v1::Dump current;
  if (const BufferPtr buffer = buffers_.find(caller, key); buffer && buffer->has_started()) {
    current = buffer->dump("", whole == 0 ? OpHistory::kLength : kShortTrail);
    all.insert(all.begin(), &current);
  }
  if (all.empty())
    fail(ErrorCode::kNotFound, "{} has had no workers that this daemon remembers", key.label());
  if (whole && (*whole < 0 || *whole >= std::ssize(all))) {
    fail(ErrorCode::kNotFound, "the daemon remembers {} generation(s) of {}, so none is {} back",
         all.size(), key.label(), *whole);
  }
  if (whole) return {*all[*whole]};
  std::vector<v1::Dump> dumps;
  for (const v1::Dump* one : std::span(all).first(std::min(all.size(), kMaxDumps)))
    dumps.push_back(shortened(*one));
  return dumps;
}

std::vector<v1::DeviceUse> Registry::device_uses() {
  const Lock lock(services_.mutex);
  return services_.quotas.uses();
}

MetricsSnapshot Registry::snapshot() {
  const Lock lock(services_.mutex);
  MetricsSnapshot snapshot{{}, services_.events.faults(), services_.quotas.user_uses()};
  for (const BufferPtr& buffer : buffers_.all()) {
    MetricsSnapshot::Buffer& shown = snapshot.buffers.emplace_back();
    shown.description = buffer->describe();
    if (!buffer->has_started()) continue;
    shown.latencies = buffer->group()->timings().latencies();
    shown.lingered = buffer->data_path()->lingered();
  }
  return snapshot;
}

std::int64_t Registry::count_in_use() {
  const Lock lock(services_.mutex);
  return std::ranges::count_if(buffers_.all(), &ManagedBuffer::is_in_use);
}

void Registry::reconfigure(const Config& config) {
  const Lock lock(services_.mutex);
  config_.reload(config);
}

void Registry::mend() {
  const Lock lock(services_.mutex);
  services_.records.mend();
  if (!services_.stopping) config_.retry();
}

void Registry::report_problem(const std::string& topic, const std::string& text) {
  const Lock lock(services_.mutex);
  services_.problems.note(topic, text);
}

std::map<std::string, std::string> Registry::problems() {
  const Lock lock(services_.mutex);
  return services_.problems.by_topic();
}

bool Registry::tick() {
  Lock lock(services_.mutex);
  if (services_.stopping) return false;
  services_.executor.check_health();
  services_.relays.tick();
  bool has_traffic = false;
  for (const BufferPtr& buffer : buffers_.all()) {
    if (!services_.stopping && buffer->tick(lock)) has_traffic = true;
  }
  return has_traffic;
}

void Registry::shut_down() {
  const Lock lock(services_.mutex);
  services_.stopping = true;
  for (const BufferPtr& buffer : buffers_.all()) buffer->shut_down();
  services_.changed.notify_all();
}

}  // namespace commd::daemon
