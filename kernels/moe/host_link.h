// What dispatch and combine share on the CPU. A rank is one block, and barriers pace the waves.
#pragma once

#include <array>
#include <bit>

#include "kernels/core/host_collective.h"
#include "kernels/moe/sources.h"

namespace commd::host {

struct Link {
  const MoeOp& op;
  const MoePlan& plan;
  const Group& group;
  const PeerArenas& arenas;
  Collective& collective;
  GivenHandle handle = GivenHandle::read(op, plan);
  std::array<Source, kMaxRanks> sources{};

  template <class T>
  [[nodiscard]] T* in_slot(int owner, std::int64_t offset) const {
    return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(&collective.slot(owner)) + offset);
  }

  /// Names a new handle, once the offers have been traded.
  [[nodiscard]] std::uint32_t new_stamp() const {
    return sources.at(std::countr_zero(collective.members())).new_stamp;
  }

  /// Sets `expert` to that of choice `index`, or to kNone. False if it has refused the id.
  bool read_expert(int index, int& expert) const;

  /// Meets the peers, and fills in `sources`. They may then read what this rank has written.
  bool trade_offers();

  /// For when wave 0 has been staged and all ranks have met since.
  template <class Stage, class Pull>
  bool stream(Stage stage, Pull pull) {
    int tokens = 0;
    for (const Source& source : sources) tokens = greater(tokens, source.tokens);
    for (int first = 0; first < tokens; first += plan.wave_tokens.value) {
      if (first > 0 && !collective.barrier()) return false;
      stage(first + plan.wave_tokens.value);
      pull(first);
      if (!collective.ok()) return false;
    }
    return true;
  }

  /// Where the wave from token `first` ends among `tokens`.
  [[nodiscard]] int wave_end(int first, int tokens) const {
    return lesser(first + plan.wave_tokens.value, tokens);
  }
};

void dispatch(Link& link);
void combine(Link& link);
void balance(Link& link);
void prefetch(Link& link);

}  // namespace commd::host
