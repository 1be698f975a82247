#pragma once

#include <set>

#include "daemon/registry/buffer_table.h"

namespace commd::daemon {

/// Keeps the buffers as the config file has them.
class ConfigSync {
 public:
  ConfigSync(Services& services, BufferTable& buffers);

  /// Takes the config's buffers, limits, users and grace time.
  void reload(const Config& config);
  /// If it `must_succeed`, throws for a buffer that cannot be made.
  void apply_all(bool must_succeed);
  /// For the buffers that could not be made before.
  void retry();
  /// For a buffer of the config that has made way for returning workers.
  void apply_later(const Key& key);

 private:
  /// Does nothing while the buffer has workers, or if it is as it should be.
  void apply(const Key& key);

  Services& services_;
  BufferTable& buffers_;
  std::set<Key> unapplied_;
};

}  // namespace commd::daemon
