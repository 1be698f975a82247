#pragma once

#include <deque>
#include <map>

#include "daemon/memory/operand_memory.h"
#include "daemon/relay/site.h"

namespace commd::daemon {

/// The memory of a node's ranks for relayed operations. Workers map none but their operands, so
/// NCCL can never write where one of them might read.
class Lanes {
 public:
  struct Lane {
    int rank;  ///< Among all nodes'.
    OperandMemory operands;
    std::unique_ptr<Mapping> relay;
    /// Of this rank alone, on which an all-reduce runs only its epilogue.
    std::unique_ptr<Mapping> slots;
    Group group;
    relay::Tally* tally;  ///< As the device addresses it.
    std::uint64_t* loads;
  };

  /// Where kernels report. A worker could make them wait for ever with its own page.
  struct Findings {
    StatusPage status;
    relay::Tally tallies[kMaxRanks];
  };

  Lanes(Platform& platform, std::shared_ptr<const Storage> storage, const v1::BufferSpec& spec,
        int first_rank, GpuShare share);

  [[nodiscard]] int size() const { return static_cast<int>(lanes_.size()); }
  [[nodiscard]] const Lane& operator[](int local) const { return lanes_.at(local); }
  /// The rank in `lane` of the island that `local` is in.
  [[nodiscard]] int beside(int local, int lane) const {
    return local - topology.lane_of(local) + lane;
  }
  [[nodiscard]] Findings& findings() const { return pages_.begin()->second.host(); }

  const v1::BufferSpec spec;
  const relay::Topology topology;
  const GpuShare share;

 private:
  std::shared_ptr<const Storage> storage_;
  UniqueFd findings_fd_;
  std::map<int, ExposedPage<Findings>> pages_;
  std::deque<Lane> lanes_;
};

}  // namespace commd::daemon
