#pragma once

#include "daemon/buffer/data_path.h"
#include "daemon/group/worker_group.h"

namespace commd::daemon {

/// One buffer: its record, its memory and the quota for that, its workers and its data path.
/// Services::mutex guards it.
class ManagedBuffer : public std::enable_shared_from_this<ManagedBuffer> {
 public:
  enum class State : std::uint8_t {
    kIdle,
    kAwaitingWorkers,  ///< An earlier daemon had a group on it, and no worker is back yet.
    kForming,          ///< Some ranks have joined.
    kMapping,          ///< All have, and are mapping the memory.
    kRunning,
    kRemoved,
  };

  /// Memory that counts against the limits for as long as this is held.
  struct Reservation {
    std::shared_ptr<Storage> storage{};
    std::array<QuotaTracker::Charge, 2> charges{};
  };

  /// It has no memory yet. One whose record names a group waits briefly for that to return.
  ManagedBuffer(Services& services, v1::Record record);

  [[nodiscard]] const Key& key() const { return key_; }
  [[nodiscard]] const v1::Record& record() const { return record_; }
  /// Null until all ranks have joined, unless it is persistent; and if allocating failed.
  [[nodiscard]] const std::shared_ptr<Storage>& storage() const { return storage_; }
  /// Null unless it is forming, mapping or running.
  [[nodiscard]] const std::shared_ptr<WorkerGroup>& group() const { return group_; }
  /// Null unless has_started().
  [[nodiscard]] const std::shared_ptr<DataPath>& data_path() const { return path_; }

  [[nodiscard]] State state() const;
  [[nodiscard]] bool is(State wanted) const { return state() == wanted; }
  [[nodiscard]] bool is_in_use() const { return group_ || is(State::kAwaitingWorkers); }
  [[nodiscard]] bool has_started() const { return is(State::kMapping) || is(State::kRunning); }
  [[nodiscard]] v1::Buffer describe() const;
  /// Needs has_started(). It has each rank's `most` latest operations.
  [[nodiscard]] v1::Dump dump(const std::string& ending, int most = OpHistory::kLength) const;

  // Changes take turns, since each releases the lock while it allocates or waits for workers.

  /// Waits until no change is under way. One that `is_urgent` makes that change stop waiting for a
  /// slow newcomer.
  void await_turn(Lock& lock, const Cancelled& cancelled, bool is_urgent);
  /// The turn lasts until the result is dropped.
  [[nodiscard]] auto take_turn() {
    is_changing_ = true;
    return absl::Cleanup([self = shared_from_this()] {
      self->is_changing_ = false;
      self->services_.changed.notify_all();
    });
  }
  [[nodiscard]] bool is_changing() const { return is_changing_; }
  [[nodiscard]] bool has_urgent_requests() const { return urgent_requests_ > 0; }

  /// Throws kOutOfMemory unless the limits allow the memory that `layout` adds.
  void require_room(const v1::Record& next, const v1::Layout& layout) const;
  /// Allocates what `layout` does not keep, and all for the `renewed` ranks. If it is given a lock,
  /// it releases that meanwhile, and throws if the buffer or its group has ended by then.
  Reservation reserve(Lock* lock, const v1::Record& next, const v1::Layout& layout,
                      RankSet renewed = 0);
  /// For a buffer with no storage: all the memory that `next` asks for, with any padding that an
  /// `earlier` layout had.
  Reservation reserve_all(Lock* lock, const v1::Record& next, const v1::Layout& earlier = {});
  /// The only way to replace the record or the storage. The record is saved when it can be.
  void commit(v1::Record record, Reservation memory);
  void release_memory() { commit(record_, {}); }
  /// Throws if `group`, which it had before the lock was released, is no longer its own.
  void require_unchanged(const WorkerGroup* group) const;

  /// For a group that is forming, or that an earlier daemon started.
  void set_group(std::shared_ptr<WorkerGroup> group);
  /// For a group whose last rank has joined. Ranks share the GPUs as `share` says.
  void start_group(Lock& lock, v1::Record record, Reservation memory, v1::Membership membership,
                   GpuShare share);
  /// For a running group that may have gained or lost a rank. If none is left, it ends, and `lost`
  /// says whether the last one died.
  void follow_group(Lock& lock, bool lost);
  /// Lets go of the ranks that have been masked.
  void follow_mask();
  /// Workers that are still joining get `error`. `ending` goes into the dump.
  void end_group(const Error& error, const std::string& ending, bool lost);
  /// For a buffer with no group. If its workers were `lost`, it keeps its room for the grace time.
  void become_idle(bool lost);
  /// Notices faults and progress, and ends a grace time. True if it has traffic.
  bool tick(Lock& lock);

  /// Fails any workers, and removes it.
  void destroy(const std::string& ending);
  void remove();
  /// For an idle buffer whose name and record file another has taken.
  void mark_replaced() { is_removed_ = true; }
  /// Leaves the workers to the next daemon.
  void shut_down();

  /// Tells watchers, unless nothing but the counts of traffic has changed.
  void publish();
  /// Logs, counts and tells the workers of a fault, once in each generation.
  void note_fault();

 private:
  /// For a group that a restarted daemon has adopted.
  void restart_data_path(Lock& lock);
  /// Charges masked workers for what they still map, once the buffer no longer pays for `ranks`.
  void pin_masked(RankSet ranks);
  [[nodiscard]] std::int64_t growth_bytes(const v1::Layout& layout) const;
  /// The devices of the ranks that have no memory yet.
  [[nodiscard]] std::vector<int> of_new_ranks(std::vector<int> devices) const;

  Services& services_;
  const Key key_;
  v1::Record record_;
  std::shared_ptr<Storage> storage_;
  QuotaTracker::Charge charge_;
  Allowance::Hold descriptors_;
  std::shared_ptr<WorkerGroup> group_;
  std::shared_ptr<DataPath> path_;
  bool is_changing_ = false;
  int urgent_requests_ = 0;
  bool is_removed_ = false;
  std::optional<Clock::time_point> expires_;  // With no group: when to stop waiting for one.
  std::string published_;                     // What watchers were told last.
};

using BufferPtr = std::shared_ptr<ManagedBuffer>;

/// Charges `owner` for `bytes` that a worker maps, and no buffer pays for.
void pin(Services& services, Worker& worker, uid_t owner, std::int64_t bytes);
/// What a worker maps until it closes the buffer, whatever becomes of that.
std::int64_t lasting_bytes(const v1::Layout& layout);

}  // namespace commd::daemon
