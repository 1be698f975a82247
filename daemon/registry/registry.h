#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "daemon/buffer/change.h"
#include "daemon/buffer/feed.h"
#include "daemon/buffer/records.h"
#include "daemon/executor/executor.h"
#include "daemon/relay/relay_manager.h"
#include "daemon/spec/launch_choice.h"

namespace commd::daemon {

/// All that the metrics show.
struct MetricsSnapshot {
  struct Buffer {
    v1::Buffer description;
    std::optional<Latencies> latencies;     ///< Empty without a group.
    std::optional<std::uint64_t> lingered;  ///< Empty unless the daemon launches.
  };

  std::vector<Buffer> buffers;
  std::map<FaultKind, std::uint64_t> faults;
  std::vector<QuotaTracker::UserUse> users;
};

/// Every buffer of the daemon. Thread-safe. A caller finds only the buffers that it may use.
class Registry {
 public:
  /// Takes over the buffers in the records, then makes those of the config. If one of those cannot
  /// be made, it throws, unless it has_inherited().
  Registry(Platform& platform, Config config, Tokens& tokens, Records records,
           bool may_have_orphans = false);

  v1::Buffer create(Caller caller, const v1::CreateBufferRequest& request,
                    const Cancelled& cancelled = {});
  v1::Buffer get(Caller caller, const Key& key);
  std::vector<v1::Buffer> list(Caller caller, const std::string& name_space);
  /// True if it existed.
  bool destroy(Caller caller, const Key& key, bool force, const Cancelled& cancelled = {});
  Outcome change(Caller caller, const Key& key, const Change& change, const Cancelled& cancelled);
  v1::Buffer mask(Caller caller, const Key& key, RankSet ranks, const Cancelled& cancelled);
  std::string make_join_token(Caller caller, int nodes);
  [[nodiscard]] std::uint64_t daemon_id() const { return relays_.daemon_id(); }
  std::shared_ptr<Watcher> watch(Caller caller, const v1::WatchBuffersRequest& filter);
  std::vector<v1::Dump> dump(Caller caller, const Key& key);
  std::vector<v1::DeviceUse> device_uses();
  MetricsSnapshot snapshot();
  /// The buffers that have workers, or may get them back from an earlier daemon.
  std::int64_t count_in_use();

  // The steps of a lease. After join() has been called, depart() must be, whatever was thrown.

  /// Creates the buffer if need be. Waits for the Grant or Handback to send.
  v1::AttachResponse join(const std::shared_ptr<Worker>& worker);
  /// Waits until the member may begin.
  void await_ready(const std::shared_ptr<Worker>& worker, const v1::AttachRequest::Mapped& mapped);
  /// Takes the answer to a step from the member's outbox.
  void receive(Worker& worker, const v1::AttachRequest& answer);
  void depart(Worker& worker, bool cleanly);

  /// Whether it began with workers or buffers that need it to serve, whatever else is wrong.
  [[nodiscard]] bool has_inherited() const { return has_inherited_; }
  /// Takes the config's buffers, limits, users and grace time.
  void reconfigure(const Config& config);
  /// Tries again what it serves without: its records and the config's buffers.
  void mend();
  /// Logs `text`, and shows it until the topic's next. An empty one says that all is well.
  void report_problem(const std::string& topic, const std::string& text);
  std::vector<std::string> problems();
  Allowance& descriptors() { return descriptors_; }
  [[nodiscard]] bool is_stopping() const { return stopping_; }

  /// Notices faults and progress, and ends grace times. Throws if the daemon must exit.
  void tick();
  /// Finishes running operations and fails nothing, so that a successor can go on.
  void shut_down();

 private:
  using Lock = std::unique_lock<std::mutex>;
  using EntryPtr = std::shared_ptr<Entry>;

  /// A user, a buffer, and a job's token or else its name.
  using Applicant = std::tuple<uid_t, Key, std::string>;
  static Applicant applicant_of(const Worker& worker);

  /// A join that failed, kept for the ranks that had not arrived to hear it.
  struct Refusal {
    Error error;
    RankSet told;
    Clock::time_point time;
  };

  struct Request {
    Caller caller;
    const Change& change;
    const Cancelled& cancelled;
    Clock::time_point deadline;  // For ranks that are late or away.
  };

  /// A generation that is over.
  struct Past {
    v1::Dump dump;
    std::uint64_t ended_group_id;  // 0 if the group went on.
  };

  // registry.cc: entries and their memory.
  [[nodiscard]] EntryPtr find(const Key& key) const;
  [[nodiscard]] EntryPtr find_visible(Caller caller, const Key& key) const;
  [[nodiscard]] EntryPtr draft(const Key& key, uid_t owner, const v1::BufferSpec& spec) const;
  [[nodiscard]] std::vector<int> devices_of(const v1::Record& record) const;
  EntryPtr create_entry(Caller caller, const v1::CreateBufferRequest& request, bool from_config);
  void place_ranks(Entry& entry, const v1::CreateBufferRequest& request) const;
  void allocate(Entry& entry);
  void set_storage(Entry& entry, std::shared_ptr<Storage> storage);
  void pin(Worker& worker, uid_t owner, std::int64_t bytes);
  /// What a worker maps until it closes the buffer, whatever becomes of that.
  static std::int64_t lasting_bytes(const v1::Layout& layout);
  void try_save(const Entry& entry);
  void remove(Entry& entry);
  void require_serving() const;
  static void require_wanted(const Cancelled& cancelled);

  // registry_config.cc
  void follow_config(bool must_succeed);
  void apply_config(const Key& key);
  void make_as_configured(const StartupBuffer& wanted, const EntryPtr& old);

  // registry_report.cc: what operators see.
  void publish(Entry& entry);
  void note_fault(const Entry& entry);
  void remember(Past past);
  void note_problem(const std::string& topic, const std::string& text);

  // registry_join.cc: how workers come and go.
  void drop_stale_refusals(const Worker& worker);
  void refuse(const Worker& worker, const Error& error);
  [[nodiscard]] const Refusal* find_refusal(const Worker& worker) const;
  void admit(const std::shared_ptr<Worker>& worker);
  void start_group(Entry& entry);
  void begin_running(Entry& entry);
  void await_others(Lock& lock, const Worker& worker, const std::function<bool()>& done);
  void end_group(Entry& entry, const Error& verdict, const std::string& ending, bool lost);
  void become_idle(Entry& entry, bool lost);

  // registry_members.cc: workers that enter a running group, and ranks that drop out of one.
  void await_place(Lock& lock, const std::shared_ptr<Worker>& worker);
  std::optional<std::string> find_obstacle(Entry& entry, const std::shared_ptr<Worker>& worker);
  void queue(Entry& entry, const std::shared_ptr<Worker>& worker);
  void require_replaceable(const Entry& entry, const Worker& worker) const;
  void follow_mask(Entry& entry);
  void pin_masked(const Entry& entry, RankSet ranks);

  // registry_recover.cc: taking over from an earlier daemon.
  void restore();
  void offer_handback(Worker& worker);
  [[nodiscard]] EntryPtr find_adoptable(const Worker& worker) const;
  void adopt(const std::shared_ptr<Worker>& worker);

  // registry_upkeep.cc
  void follow_group(Entry& entry, bool lost);
  void serve(Entry& entry, const GpuShare& share);

  // registry_gather.cc: changes that workers ask for.
  Outcome take_request(Lock& lock, Entry& entry, const Request& request);
  Outcome grow(Lock& lock, Entry& entry, const Request& request);
  Outcome gather(Lock& lock, Entry& entry, const Request& request);
  void advance(Lock& lock, Entry& entry, WorkerGroup& group, const Request& request,
               CollectiveRequest& pending);

  // registry_change.cc
  void await_turn(Lock& lock, Entry& entry, const Cancelled& cancelled, bool is_urgent);
  Outcome carry_out(Lock& lock, Entry& entry, const Request& request);
  Blockers attempt(Lock& lock, Entry& entry, const Request& request, const ChangePlan& plan);
  void change_idle(Entry& entry, const ChangePlan& plan);
  Blockers change_group(Lock& lock, Entry& entry, const Request& request, const ChangePlan& plan);

  // registry_relay.cc: buffers whose traffic goes over NCCL.
  [[nodiscard]] std::string choose_path(v1::Record& record);
  void check_node(const WorkerGroup& group, const Worker& worker);
  void start_span(Entry& entry, std::shared_ptr<const Lanes> lanes);
  static void meet_nodes(Lock& lock, const Entry& entry, const std::string& topic,
                         Clock::time_point deadline);
  void rejoin(Lock& lock, Entry& entry, const Request& request, const std::function<void()>& finish,
              std::shared_ptr<const Lanes> lanes, RelayedBuffer::Remains earlier);

  [[nodiscard]] std::vector<v1::Device> describe_devices(const v1::Record& record) const;
  [[nodiscard]] LaunchChoice choose_for(const v1::Record& record, v1::Launch launch,
                                        std::span<const Join> joins) const;

  Platform& platform_;
  Config config_;  // The mutex guards what reconfigure() takes.
  Tokens& tokens_;
  Records records_;
  Executor executor_;
  RelayManager relays_;
  std::mutex mutex_;
  std::condition_variable changed_;
  QuotaTracker quotas_;
  Allowance descriptors_{"file descriptors", "close or destroy buffers, or raise its `ulimit -n`",
                         descriptors_for_clients};
  Feed feed_;
  std::map<Key, EntryPtr> entries_;
  std::map<Applicant, Refusal> refusals_;
  std::set<Key> unapplied_;  // Buffers that are not yet as the config has them.
  std::map<std::string, std::string> problems_;
  bool has_inherited_;
  std::deque<Past> history_;
  std::map<FaultKind, std::uint64_t> faults_;
  std::atomic<bool> stopping_ = false;
};

}  // namespace commd::daemon
