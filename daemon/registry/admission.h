#pragma once

#include "daemon/registry/recovery.h"

namespace commd::daemon {

/// Takes workers through the steps of their leases. A group starts with all of its ranks or with
/// none. After join() has been called, depart() must be, whatever was thrown. Thread-safe.
class Admission {
 public:
  Admission(Services& services, BufferTable& buffers, Recovery& recovery)
      : services_(services), buffers_(buffers), recovery_(recovery) {}

  /// Creates the buffer if need be. Waits for the Grant or Handback to send.
  v1::AttachResponse join(const std::shared_ptr<Worker>& worker);
  /// Waits until the worker may begin.
  void await_ready(const std::shared_ptr<Worker>& worker, const v1::AttachRequest::Mapped& mapped);
  /// Takes the answer to a step from the worker's outbox.
  void receive(Worker& worker, const v1::AttachRequest& answer);
  void depart(Worker& worker, bool cleanly);

  /// For a name that its user has destroyed. The caller holds the lock.
  void forget_refusals(uid_t uid, const Key& key);

 private:
  /// A user, a buffer, and a job's token or else its name.
  using Applicant = std::tuple<uid_t, Key, std::string>;

  /// A join that failed, kept for the ranks that had not arrived to hear it.
  struct Refusal {
    Error error;
    RankSet told;
    Clock::time_point time;
  };

  static Applicant applicant_of(const Worker& worker);
  void drop_stale_refusals(const Worker& worker);
  [[nodiscard]] const Refusal* find_refusal(const Worker& worker) const;
  void refuse(const Worker& worker, const Error& error);

  /// Adds the worker to the group that is forming, or starts one.
  BufferPtr admit(const std::shared_ptr<Worker>& worker);
  void check_node(const WorkerGroup& group, const Worker& worker);
  /// Once every rank has joined: allocates, and offers each its memory.
  void grant_memory(Lock& lock, ManagedBuffer& buffer);
  /// Once all ranks have mapped the memory, and any other nodes are there.
  void begin_running(ManagedBuffer& buffer);
  void await_others(Lock& lock, const Worker& worker, const std::function<bool()>& done);

  Services& services_;
  BufferTable& buffers_;
  Recovery& recovery_;
  std::map<Applicant, Refusal> refusals_;
};

}  // namespace commd::daemon
