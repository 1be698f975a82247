#include "daemon/entry.h"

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
  if (session) session->describe(buffer);
  return buffer;
}

v1::Dump Entry::dump(const std::string& ending) const {
  v1::Dump dump;
  *dump.mutable_buffer() = describe();
  session->progress().add_trails(dump);
  dump.set_ending(ending);
  return dump;
}

}  // namespace commd::daemon
