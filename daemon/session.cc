#include "daemon/session.h"

#include <spdlog/spdlog.h>

#include "kernels/core/fail.h"
#include "kernels/core/fault_report.h"
#include "proto/convert.h"

namespace commd::daemon {

Session::Session(Key key, v1::BufferSpec spec)
    : key_(std::move(key)), spec_(std::move(spec)), joins_(spec_.world_size()) {}

void Session::admit(const Join& join) {
  require_same_spec(spec_, join.spec());
  const RankSet rank = RankSet{1} << join.rank();
  if ((joined_ & rank) != 0) {
    fail(ErrorCode::kConflict, "pid {} asked for rank {}, which pid {} already has", join.pid(),
         join.rank(), joins_.at(join.rank()).pid());
  }
  if (join.spec().launch() != v1::LAUNCH_UNSPECIFIED) spec_.set_launch(join.spec().launch());
  joins_.at(join.rank()) = join;
  joined_ |= rank;
}

std::vector<int> Session::devices(const Platform& platform) const {
  std::vector<int> devices;
  devices.reserve(joins_.size());
  for (const Join& join : joins_) devices.push_back(platform.find_device(join.device().uuid()));
  return devices;
}

void Session::start(Platform& platform, Executor& executor,
                    std::shared_ptr<const Storage> storage) {
  std::vector<v1::Device> devices;
  for (const Join& join : joins_) {
    const v1::Device& device =
        devices.emplace_back(platform.devices().at(storage->devices().at(join.rank())));
    if (device.uuid() != join.device().uuid()) {
      fail(ErrorCode::kMismatch, "rank {} has its memory on {}, but its worker uses {}",
           join.rank(), device.uuid(), join.device().uuid());
    }
    store_shared(storage->page().status.ranks[join.rank()].pid, join.pid());
  }
  choice_ = choose_launch(platform.backend(), spec_.launch(), joins_, devices);
  if (choice_.launch == v1::LAUNCH_DAEMON) {
    served_ = executor.serve(storage, key_.label(), from_proto(spec_.all_reduce().dtype()),
                             choice_.share);
  }
  storage_ = std::move(storage);
  spdlog::info("{}: {} joined; {} launch, because {}", key_.label(), summarise(spec_),
               name_of(choice_.launch), choice_.reason);
  if (!choice_.warning.empty()) spdlog::warn("{}: {}", key_.label(), choice_.warning);
}

void Session::depart(int rank, bool cleanly) {
  departed_ |= RankSet{1} << rank;
  if (cleanly) return store_shared(storage_->page().status.departed, departed_);
  spdlog::warn("{}: lost rank {} (pid {})", key_.label(), rank, joins_.at(rank).pid());
  abort(FaultKind::kRankLost, RankSet{1} << rank);
}

void Session::abort(FaultKind kind, RankSet culprits) {
  if (!storage_) return;
  StatusPage& status = storage_->page().status;
  status.report(Reporter::kDaemon, {kind, culprits});
  if (kind == FaultKind::kDestroyed) store_shared(status.destroyed, 1U);
}

void Session::end(Error verdict) {
  verdict_ = std::move(verdict);
  served_.reset();
  storage_.reset();
}

v1::BufferState Session::state() const {
  if (not_mapped() != 0) return v1::BUFFER_STATE_JOINING;
  if (!storage_ || storage_->page().status.aborted()) return v1::BUFFER_STATE_FAILED;
  return departed_ == 0 ? v1::BUFFER_STATE_READY : v1::BUFFER_STATE_CLOSING;
}

void Session::describe(v1::Buffer& buffer) const {
  buffer.set_state(state());
  buffer.set_launch(choice_.launch);
  buffer.set_launch_reason(choice_.reason);
  for (v1::Rank& rank : *buffer.mutable_ranks()) {
    if ((joined_ >> rank.rank() & 1) == 0) continue;
    const Join& join = joins_.at(rank.rank());
    rank.set_attached((attached() >> rank.rank() & 1) != 0);
    rank.set_pid(join.pid());
    if (rank.device_uuid().empty()) rank.set_device_uuid(join.device().uuid());
  }
  if (!storage_) return;
  if (const auto fault = read_fault(storage_->page().status, key_.name))
    buffer.set_fault(fault->what());
}

}  // namespace commd::daemon
