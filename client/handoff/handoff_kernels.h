#pragma once

#include "client/handoff/handoff.h"

namespace commd::gpu {

/// Operands so small that the posting kernel copies them, which saves a launch each way.
struct SmallCopy {
  static constexpr int kThreads = 512;
  static constexpr int kTransfers = 4;
  static constexpr int kPackets = 2;
  static constexpr int kPassBytes = kThreads * kPackets * kPacketBytes;  ///< Of each transfer.
  static constexpr int kMostPasses = 3;  ///< Of a block. With more, two launches cost no more.

  int blocks = 1;  ///< Of the posting kernel, which take the passes in turn.
  int passes_in = 0;
  int passes_out = 0;
};

struct HandoffArgs {
  Handoff handoff;
  Group group;
  SharedPage* page;
  std::uint64_t launch_id;
  int post_words;
  Half half;
  bool may_split;
  bool spin;           ///< The posting kernel waits; otherwise the stream does, after it.
  bool post_finishes;  ///< No finishing kernel follows.
  SmallCopy small;
};

void launch_stage_in(const HandoffArgs& args, std::int64_t bytes, Stream stream);
/// Does the work of launch_stage_in() too.
void launch_finalize_in(const HandoffArgs& args, Stream stream);
void launch_post(const HandoffArgs& args, Stream stream);
void launch_finish(const HandoffArgs& args, std::int64_t bytes, Stream stream);

}  // namespace commd::gpu
