#pragma once

#include <memory>
#include <vector>

#include "client/arena.h"
#include "commd/v1/buffer_service.pb.h"

namespace commd::client {

/// What one rank has mapped of a buffer, ready for its first operation.
struct RankMemory {
  RankMemory(Platform& platform, int device, int rank, const v1::AttachResponse::Grant& grant,
             std::vector<UniqueFd> fds);

  [[nodiscard]] bool is_inline() const { return slots != nullptr; }
  [[nodiscard]] StatusPage& status() const { return page.host().status; }
  [[nodiscard]] Mailbox& mailbox(int rank) const { return page.host().mailboxes[rank]; }

  int device;
  PageView page;
  UniqueFd doorbell;
  Mapping control;
  std::shared_ptr<Arena> arena;
  std::unique_ptr<Mapping> slots;  ///< Only for inline launch.
  Group group;
  GpuShare share;
  /// Whether operations wait with a stream memory operation, which has no deadline of its own.
  bool waits_on_stream;
};

}  // namespace commd::client
