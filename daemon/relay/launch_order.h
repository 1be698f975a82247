#pragma once

#include <cstdint>
#include <list>
#include <mutex>
#include <optional>

namespace commd::daemon {

/// An NCCL kernel waits for its peers, and meanwhile can hold up any other launch: streams share
/// hardware queues, and freeing memory waits for the device. So a daemon's spans take turns, in an
/// order that every daemon which shares two of them has too. It is Skeen's: in each turn, every
/// daemon proposes a time for the span's next, and the latest counts. Thread-safe.
///
/// A new span has had no turn in which to agree on one. The others tell of it in theirs, and then
/// stand back on every daemon that has it, until it has had its first.
class LaunchOrder {
  struct Entry {
    std::uint64_t span_id;
    std::optional<std::uint64_t> time{};  ///< None until it has had its first turn.
    std::uint64_t next_time = 0;
    bool announced = false;
    bool wants_turn = false;
    std::uint64_t yields_to = 0;
  };

 public:
  /// One span's place.
  class Seat {
   public:
    Seat(LaunchOrder& order, std::uint64_t span_id);
    ~Seat();
    Seat(const Seat&) = delete;
    Seat& operator=(const Seat&) = delete;

    /// Takes the turn if it has come, and this span `wants` it or another wants a later one. A new
    /// span may want its first only when all of its nodes are known to have it.
    bool try_turn(bool wants);
    /// A span that is waiting for its first turn, or 0.
    [[nodiscard]] std::uint64_t newcomer() const;

    // In a turn.
    [[nodiscard]] std::uint64_t propose();
    /// For each node's proposal and newcomer, its own too.
    void hear(std::uint64_t time, std::uint64_t newcomer);
    void end_turn();

   private:
    LaunchOrder& order_;
    std::list<Entry>::iterator own_;
  };

 private:
  [[nodiscard]] bool is_new(std::uint64_t span_id) const;

  std::mutex mutex_;
  std::uint64_t clock_ = 0;
  std::list<Entry> entries_;
};

}  // namespace commd::daemon
