// The everyday upkeep of running groups, and of buffers in their grace time.
#include <spdlog/spdlog.h>

#include "daemon/registry/registry.h"
#include "proto/convert.h"

namespace commd::daemon {

/// For a running group that may have gained or lost a rank. If none is left, `lost` says how the
/// last one went.
void Registry::follow_group(Entry& entry, bool lost) {
  WorkerGroup& group = *entry.group;
  group.look_for_absent();
  follow_mask(entry);
  if (group.attached() == 0 && group.absent() == 0) {
    return end_group(entry, entry.key.with_context({ErrorCode::kAborted, "its last rank has gone"}),
                     lost ? "its last worker was lost" : "its last worker closed it", lost);
  }
  if (is_relayed(entry.record.spec())) {
    // Its communicators went with the last daemon.
    if (!entry.span && !entry.changing) group.abort(FaultKind::kDaemonLost);
  } else if (!entry.served && !entry.changing && group.state() == v1::BUFFER_STATE_READY &&
             group.membership.launch() == v1::LAUNCH_DAEMON) {
    try {
      // The slots were the last daemon's alone, and hold nothing between operations.
      v1::Layout layout = entry.storage->layout();
      for (const Region region : {Region::kStaging, Region::kArena}) {
        region_of(layout, region).set_kept(region_of(layout, region).chunk_bytes_size());
      }
      // Nobody has handed back the memory of ranks that were masked.
      layout.set_absent_ranks(first_ranks(group.world_size()) & ~group.enrolled());
      entry.record.set_absent_ranks(layout.absent_ranks());
      set_storage(entry, entry.storage->changed(devices_of(entry.record), layout, 0));
      serve(entry, choose_for(entry.record, v1::LAUNCH_DAEMON, group.joins()).share);
    } catch (const Error& error) {
      spdlog::error("{}: {}", entry.key.label(), error.what());
      group.abort(FaultKind::kLaunchFailed);
    }
  }
  publish(entry);
}

void Registry::tick() {
  const Lock lock(mutex_);
  if (stopping_) return;
  executor_.check_health();
  relays_.tick();
  const Clock::time_point now = Clock::now();
  for (auto next = entries_.begin(); next != entries_.end();) {
    const EntryPtr entry = (next++)->second;
    if (entry->group) {
      if (entry->group->is_running() && entry->group->has_news()) follow_group(*entry, true);
    } else if (entry->expires && now >= *entry->expires) {
      become_idle(*entry, entry->awaits_return());
      apply_config(entry->key);
    }
  }
}

void Registry::mend() {
  const Lock lock(mutex_);
  records_.mend();
  note_problem("records", records_.problem());
  if (stopping_) return;
  for (const Key& key : std::set(unapplied_)) apply_config(key);
}

void Registry::serve(Entry& entry, const GpuShare& share) {
  entry.served =
      executor_.load(entry.storage, entry.key.label(), share, shape_of(entry.record.spec()));
  executor_.hand_over(nullptr, entry.served.get(), [] { return true; });
}

}  // namespace commd::daemon
