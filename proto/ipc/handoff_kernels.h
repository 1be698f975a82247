#pragma once

#include "proto/ipc/handoff.h"

namespace commd::gpu {

struct HandoffArgs {
  Handoff handoff;
  Group group;
  SharedPage* page;
  std::uint64_t badge;
  int post_words;
  Half half;
  bool may_split;
  bool spin;           ///< The posting kernel waits; otherwise the stream does, after it.
  bool post_finishes;  ///< No finishing kernel follows.
};

void launch_stage_in(const HandoffArgs& args, std::int64_t bytes, Stream stream);
/// Does the work of launch_stage_in() too.
void launch_finalize_in(const HandoffArgs& args, Stream stream);
void launch_post(const HandoffArgs& args, Stream stream);
void launch_finish(const HandoffArgs& args, std::int64_t bytes, Stream stream);

}  // namespace commd::gpu
