// Which packets of which rows a thread works on.
#pragma once

#include <cstddef>
#include <type_traits>

#include "kernels/all_reduce/launch.cuh"
#include "kernels/core/access.cuh"

namespace commd::gpu {

/// A row of the call, and the packet of the slot at which it starts.
struct Row {
  int index;
  int place;
};

/// Waits for a packet in this rank's slot, and erases it.
__device__ __forceinline__ Packet take_packet(Collective& collective, Packet* inbox) {
  Packet packet;
  collective.wait([&] {
    packet = peek(inbox);
    return together(has_arrived(packet));
  });
  erase(inbox);
  return packet;
}

/// A team's share of the call. A thread walks a row in tiles of kPackets packets, a team's
/// width apart; a tile is named by the index of its first packet.
///
/// With kNarrow a row is one tile, and every loop over it compiles away. With kOneTile, that row is
/// also the whole share.
template <class FormatType, class AccessType, int kTilePackets, bool kIsOneTile,
          bool kIsNarrow = kIsOneTile>
class ThreadTiles {
 public:
  using Format = FormatType;
  using Access = AccessType;
  static constexpr int kPackets = kTilePackets;
  static constexpr bool kOneTile = kIsOneTile;
  static constexpr bool kNarrow = kIsNarrow;
  static constexpr bool kRagged = !std::is_same_v<typename Access::Reused, Aligned>;
  /// A ragged kernel stands in for those of either tile size.
  static constexpr bool kMaySplit = kOneTile && (kPackets == 1 || kRagged);

  struct Tile {
    Packet at[kPackets];
  };

  /// The shuffle tells the compiler that a warp is in one team, which saves it registers.
  __device__ explicit ThreadTiles(const Plan& plan)
      : plan_(plan), team_(kOneTile ? 0 : __shfl_sync(~0U, static_cast<int>(threadIdx.y), 0)) {}

  [[nodiscard]] __device__ int team() const { return team_; }
  [[nodiscard]] __device__ int channel() const { return channel_; }
  __device__ void move_to(int channel) { channel_ = channel; }
  [[nodiscard]] __device__ int first_row() const {
    return static_cast<int>(kOneTile ? blockIdx.x : channel_ * blockDim.y + team_);
  }
  /// The team's `turn`-th row. That of the last turn may be past the end.
  [[nodiscard]] __device__ Row row(int turn) const {
    const auto ring_turn = static_cast<int>(static_cast<unsigned>(turn) % kRingTurns);
    return {first_row() + turn * plan_.row_step,
            (first_row() + ring_turn * plan_.row_step) * plan_.slot_row_packets};
  }
  /// The same for the whole block.
  [[nodiscard]] __device__ int turns() const {
    return ceil_div(plan_.rows - static_cast<int>(channel_ * blockDim.y), plan_.row_step);
  }
  [[nodiscard]] __device__ bool has_row(int turn) const {
    return turn >= 0 && row(turn).index < plan_.rows;
  }
  [[nodiscard]] __device__ int first_tile() const {
    return begin() + static_cast<int>(threadIdx.x);
  }
  [[nodiscard]] __device__ int tile_step() const { return kPackets * plan_.threads; }
  /// The same for all threads of the block, some of which may have no packet left in the tile.
  [[nodiscard]] __device__ bool is_last(int tile) const {
    return kNarrow || tile - static_cast<int>(threadIdx.x) + tile_step() >= end();
  }
  [[nodiscard]] __device__ bool holds(int packet) const { return packet < end(); }
  [[nodiscard]] __device__ int packet(int tile, int i) const { return tile + i * plan_.threads; }

  /// Calls `visit(i, packet)` for each packet of the tile that is inside the row.
  template <class Visit>
  __device__ __forceinline__ void for_packets(int tile, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      if (holds(packet(tile, i))) visit(i, packet(tile, i));
    }
  }

  template <class Byte>
  [[nodiscard]] __device__ Byte* row_of(Byte* tensor, int row) const {
    return tensor + std::int64_t{row} * (plan_.row_elements * int{sizeof(typename Format::Bits)});
  }

  [[nodiscard]] __device__ Packet load_packet(const std::byte* row, int packet) const {
    return Access::template load<Format>(row, packet, plan_.row_elements);
  }

  /// For a vector that every row reads.
  template <class As = Format>
  [[nodiscard]] __device__ Packet load_common(const std::byte* vector, int packet) const {
    return Access::Reused::template load<As>(vector, packet, plan_.row_elements);
  }

  __device__ void store_packet(std::byte* row, int packet, const Packet& value) const {
    Access::template store<Format>(row, packet, plan_.row_elements, value);
  }

  [[nodiscard]] __device__ Tile load(const std::byte* tensor, int row, int tile) const {
    Tile values{};
    for_packets(tile, [&](int i, int at) { values.at[i] = load_packet(row_of(tensor, row), at); });
    return values;
  }

  /// For the first reading of the input.
  [[nodiscard]] __device__ Tile load_first(const std::byte* tensor, int row, int tile) const {
    if (!std::is_same_v<Access, StreamedTwice>) return load(tensor, row, tile);
    Tile values{};
    for_packets(tile, [&](int i, int at) { values.at[i] = load_common(row_of(tensor, row), at); });
    return values;
  }

  /// Without a tensor, what adds nothing.
  [[nodiscard]] __device__ Tile load_addend(const std::byte* tensor, int row, int tile) const {
    if (tensor != nullptr) return load(tensor, row, tile);
    Tile identity;
#pragma unroll
    for (Packet& packet : identity.at) packet = Packet::filled(Format::kNegativeZero);
    return identity;
  }

  __device__ void store(std::byte* tensor, int row, int tile, const Tile& values) const {
    for_packets(tile, [&](int i, int at) { store_packet(row_of(tensor, row), at, values.at[i]); });
  }

  /// Waits for a tile of the row that starts at `inbox` in this rank's slot, and erases it.
  [[nodiscard]] __device__ __forceinline__ Tile take(Collective& collective, Packet* inbox,
                                                     int tile) const {
    Tile values;
    collective.wait([&] {
      bool all = true;
      values = {};
      for_packets(tile, [&](int i, int at) { values.at[i] = peek(inbox + at); });
      for_packets(tile, [&](int i, int) { all &= has_arrived(values.at[i]); });
      return together(all);
    });
    for_packets(tile, [&](int, int at) { erase(inbox + at); });
    return values;
  }

  /// A barrier for those who hold tiles of this row, or of the block's others in the same turn.
  __device__ void sync_holders(int row) const {
    Collective::sync_some(plan_.threads * min(plan_.teams, plan_.rows - (row - team_)));
  }

  /// Calls `visit(row)` for each of the team's rows.
  template <class Visit>
  __device__ void for_rows(Visit visit) const {
#pragma unroll 1
    for (int row = first_row(); row < plan_.rows; row += plan_.row_step) visit(row);
  }

  /// Calls `visit(packet)` for each of the thread's packets in a row.
  template <class Visit>
  __device__ void for_row_packets(Visit visit) const {
#pragma unroll 1
    for (int at = first_tile(); at < end(); at += plan_.threads) visit(at);
  }

  __device__ void poison(std::byte* tensor, int row) const {
    for_row_packets(
        [&](int at) { store_packet(row_of(tensor, row), at, Packet::filled(kNanWord)); });
  }

 private:
  [[nodiscard]] __device__ int begin() const {
    return kMaySplit ? static_cast<int>(blockIdx.y) * plan_.part_packets : 0;
  }
  [[nodiscard]] __device__ int end() const {
    return kMaySplit ? min(begin() + plan_.part_packets, plan_.row_packets) : plan_.row_packets;
  }

  const Plan& plan_;
  const int team_;
  int channel_ = static_cast<int>(blockIdx.x);
};

}  // namespace commd::gpu
