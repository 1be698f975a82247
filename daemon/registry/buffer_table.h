#pragma once

#include <map>

#include "daemon/buffer/managed_buffer.h"

namespace commd::daemon {

/// The daemon's buffers by name, within the limit on their number.
class BufferTable {
 public:
  explicit BufferTable(Services& services);

  /// Null if there is none.
  [[nodiscard]] BufferPtr find(const Key& key) const;
  /// Null also if the caller may not use it. The key may have an alias for its name.
  [[nodiscard]] BufferPtr find(Caller caller, const Key& key) const;
  /// Throws kNotFound instead.
  [[nodiscard]] BufferPtr get(Caller caller, const Key& key) const;
  /// A copy, so that buffers may come and go during a loop over it.
  [[nodiscard]] std::vector<BufferPtr> all() const;

  /// The record of a new buffer. Throws if `owner` may not have another.
  [[nodiscard]] v1::Record draft(const Key& key, uid_t owner, const v1::BufferSpec& spec) const;
  /// It has no memory yet.
  BufferPtr add(v1::Record record);
  /// Makes a persistent buffer, with its memory. A `lock` is released while that is allocated; if
  /// the name was taken meanwhile, this returns null.
  BufferPtr create(Lock* lock, Caller caller, const v1::CreateBufferRequest& request,
                   bool from_config);
  /// Notes what a drop-in's buffer serves, and gives it the first alias for that which no group
  /// has. Its first rank is on `device`.
  void set_purpose(ManagedBuffer& buffer, const v1::Purpose& purpose, const std::string& device);
  /// Puts a new buffer in place of an idle one. If that cannot be made, the old one stays.
  void replace(const BufferPtr& old, Caller caller, const v1::CreateBufferRequest& request);

 private:
  [[nodiscard]] BufferPtr find_alias(const Key& key) const;

  Services& services_;
  std::map<Key, BufferPtr> buffers_;
};

}  // namespace commd::daemon
