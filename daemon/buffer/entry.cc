#include "daemon/buffer/entry.h"

#include "daemon/relay/relayed_buffer.h"

namespace commd::daemon {

v1::Buffer Entry::describe() const {
  v1::Buffer buffer;
  *buffer.mutable_key() = record.key();
  *buffer.mutable_spec() = record.spec();
  buffer.set_persistent(record.persistent());
  buffer.set_owner_uid(record.owner_uid());
  buffer.set_suspended(record.suspended());
  buffer.set_state(record.suspended() ? v1::BUFFER_STATE_SUSPENDED : v1::BUFFER_STATE_IDLE);
  if (awaits_return()) buffer.set_state(v1::BUFFER_STATE_RECOVERING);
  if (storage) {
    *buffer.mutable_memory() = memory_use(storage->layout());
    buffer.set_total_bytes(storage->all_bytes());
  }
  for (int index = 0; index < record.spec().world_size(); ++index) {
    v1::Rank* rank = buffer.add_ranks();
    rank->set_rank(index);
    if (index < record.device_uuids_size()) rank->set_device_uuid(record.device_uuids(index));
  }
  if (group) group->describe(buffer);
  if (span) buffer.mutable_relay()->set_sent_bytes(span->sent_bytes());
  if (has_group()) buffer.set_multicast_obstacle(multicast_obstacle());
  return buffer;
}

std::string Entry::multicast_obstacle() const {
  if (!record.spec().all_reduce().multicast()) return "";
  if (served) return served->multicast().obstacle;
  if (is_relayed(record.spec())) return "its traffic goes over NCCL";
  return group->membership.launch() == v1::LAUNCH_INLINE ? "it needs daemon launch"
                                                         : "no operation can run";
}

v1::Dump Entry::dump(const std::string& ending) const {
  v1::Dump dump;
  *dump.mutable_buffer() = describe();
  group->progress().add_trails(dump);
  for (v1::Dump::Trail& trail : *dump.mutable_trails())
    trail.set_rank(group->first_rank() + trail.rank());
  dump.set_ending(ending);
  return dump;
}

}  // namespace commd::daemon
