#include "daemon/registry/buffer_table.h"

#include <spdlog/spdlog.h>

#include "daemon/buffer/placement.h"
#include "proto/convert.h"

namespace commd::daemon {

BufferTable::BufferTable(Services& services) : services_(services) {
  services_.on_removed = [this](const Key& key) { buffers_.erase(key); };
}

BufferPtr BufferTable::find(const Key& key) const {
  const auto found = buffers_.find(key);
  return found == buffers_.end() ? nullptr : found->second;
}

BufferPtr BufferTable::find(Caller caller, const Key& key) const {
  const bool is_alias = key.name.find(kAliasSeparator) != std::string::npos;
  const BufferPtr buffer = is_alias ? find_alias(key) : find(key);
  return buffer && may_use(services_.config, caller, buffer->record()) ? buffer : nullptr;
}

BufferPtr BufferTable::find_alias(const Key& key) const {
  const auto found = std::ranges::find_if(buffers_, [&](const auto& item) {
    return item.first.name_space == key.name_space && item.second->record().alias() == key.name;
  });
  return found == buffers_.end() ? nullptr : found->second;
}

BufferPtr BufferTable::get(Caller caller, const Key& key) const {
  BufferPtr buffer = find(caller, key);
  if (!buffer) fail(ErrorCode::kNotFound, "{} does not exist", key.label());
  return buffer;
}

std::vector<BufferPtr> BufferTable::all() const {
  std::vector<BufferPtr> buffers;
  buffers.reserve(buffers_.size());
  for (const auto& [key, buffer] : buffers_) buffers.push_back(buffer);
  return buffers;
}

v1::Record BufferTable::draft(const Key& key, uid_t owner, const v1::BufferSpec& spec) const {
  const std::int64_t limit = services_.config.limits.buffers;
  if (std::ssize(buffers_) >= limit) {
    fail(ErrorCode::kOutOfMemory,
         "the daemon has {} buffers, and its limit is {}; destroy one, or raise limits.buffers",
         buffers_.size(), limit);
  }
  const auto is_owners = [&](const auto& item) {
    return item.second->record().owner_uid() == owner;
  };
  if (std::ssize(buffers_) >= share_of(limit) && !services_.config.admin_uids.contains(owner) &&
      std::ranges::count_if(buffers_, is_owners) >= share_of(limit)) {
    fail(ErrorCode::kOutOfMemory,
         "uid {} has {} buffers, which is one user's share; destroy one, or raise limits.buffers",
         owner, share_of(limit));
  }
  v1::Record record;
  *record.mutable_key() = key.to_proto();
  *record.mutable_spec() = spec;
  record.mutable_spec()->DiscardUnknownFields();
  *record.mutable_first_spec() = record.spec();
  record.set_owner_uid(owner);
  return record;
}

BufferPtr BufferTable::add(v1::Record record) {
  const auto buffer = std::make_shared<ManagedBuffer>(services_, std::move(record));
  return buffers_[buffer->key()] = buffer;
}

BufferPtr BufferTable::create(Lock* lock, Caller caller, const v1::CreateBufferRequest& request,
                              bool from_config) {
  const Key key = Key::from(request.key());
  v1::Record record = draft(key, caller.uid, request.spec());
  record.set_persistent(true);
  record.set_from_config(from_config);
  place_ranks(services_, request, record);
  decide_relay(services_, record);
  ManagedBuffer::Reservation memory = ManagedBuffer(services_, record).reserve_all(lock, record);
  if (find(key)) return nullptr;
  std::ignore = draft(key, caller.uid, request.spec());  // Others may have come meanwhile.
  // The config file would make its own again.
  if (!from_config) services_.records.save(record);
  BufferPtr buffer = add(record);
  buffer->commit(record, std::move(memory));
  spdlog::info("{}: {} created it for {}", key.label(), caller.label(), summarise(request.spec()));
  buffer->publish();
  return buffer;
}

void BufferTable::set_purpose(ManagedBuffer& buffer, const v1::Purpose& purpose,
                              const std::string& device) {
  if (buffer.record().persistent() || buffer.record().has_purpose()) return;
  std::string stem = fmt::format("{1}{0}{2}{0}{3}", kAliasSeparator, purpose.engine(),
                                 purpose.group(), purpose.drop_in());
  if (services_.platform.backend() == v1::BACKEND_CUDA)
    stem += fmt::format("{}gpu{}", kAliasSeparator, services_.platform.find_device(device));
  Key alias{buffer.key().name_space, stem};
  for (int number = 2; const BufferPtr other = find_alias(alias); ++number) {
    // It has kept its memory for this very job to start again.
    if (!other->is_in_use() && !other->is_changing() &&
        other->record().owner_uid() == buffer.record().owner_uid()) {
      other->remove();
      break;
    }
    alias.name = fmt::format("{}{}{}", stem, kAliasSeparator, number);
  }
  v1::Record record = buffer.record();
  *record.mutable_purpose() = purpose;
  record.mutable_purpose()->DiscardUnknownFields();
  record.set_alias(alias.name);
  buffer.commit(std::move(record), {buffer.storage()});
}

void BufferTable::replace(const BufferPtr& old, Caller caller,
                          const v1::CreateBufferRequest& request) {
  old->release_memory();
  buffers_.erase(old->key());
  try {
    create(nullptr, caller, request, old->record().from_config());
    old->mark_replaced();
  } catch (const Error&) {
    buffers_.emplace(old->key(), old);
    old->become_idle(false);
    throw;
  }
}

}  // namespace commd::daemon
