#pragma once

#include "daemon/registry/config_sync.h"

namespace commd::daemon {

/// Takes over an earlier daemon's buffers. The records say what there was and whose it is, and
/// workers that return bring the memory.
class Recovery {
 public:
  Recovery(Services& services, BufferTable& buffers, ConfigSync& config)
      : services_(services), buffers_(buffers), config_(config) {}

  /// True if a record has workers, or a buffer that the config file would not make again.
  bool load_records();
  /// Asks a returning worker for its descriptors. Throws if it may not come back.
  void offer_handback(Worker& worker);
  /// Once it has handed them back.
  void adopt(Lock& lock, const std::shared_ptr<Worker>& worker);

 private:
  /// Null if the name is free, as when the record was lost. Throws if the worker may not come back.
  [[nodiscard]] BufferPtr find_adoptable(const Worker& worker) const;
  /// For the first worker of its group to return. `buffer` may be null.
  BufferPtr adopt_group(BufferPtr buffer, const Worker& worker, std::span<UniqueFd> fds);

  Services& services_;
  BufferTable& buffers_;
  ConfigSync& config_;
};

}  // namespace commd::daemon
