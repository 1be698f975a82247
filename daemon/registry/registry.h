#pragma once

#include "daemon/buffer/change.h"
#include "daemon/registry/admission.h"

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

/// The way in to every buffer of the daemon. Thread-safe. A caller finds only the buffers that it
/// may use.
class Registry {
 public:
  /// Takes over the buffers in the records, then makes those of the config. If one of those cannot
  /// be made, it throws, unless it has_inherited().
  Registry(Platform& platform, Config config, Tokens& tokens, std::filesystem::path state_folder,
           bool may_have_orphans = false);

  /// For workers' leases.
  Admission& admission() { return admission_; }

  v1::Buffer create(Caller caller, const v1::CreateBufferRequest& request,
                    const Cancelled& cancelled = {});
  v1::Buffer get(Caller caller, const Key& key);
  std::vector<v1::Buffer> list(Caller caller, const std::string& name_space);
  /// True if it existed.
  bool destroy(Caller caller, const Key& key, bool force, const Cancelled& cancelled = {});
  Outcome change(Caller caller, const Key& key, const Change& change, const Cancelled& cancelled);
  v1::Buffer mask(Caller caller, const Key& key, RankSet ranks, const Cancelled& cancelled);
  std::string make_join_token(Caller caller, int nodes);
  [[nodiscard]] std::uint64_t daemon_id() const { return services_.relays.daemon_id(); }
  std::shared_ptr<Watcher> watch(Caller caller, const v1::WatchBuffersRequest& filter);
  /// As DumpBufferRequest describes.
  std::vector<v1::Dump> dump(Caller caller, const Key& key, std::optional<int> whole = {});
  std::vector<v1::DeviceUse> device_uses();
  MetricsSnapshot snapshot();
  /// The buffers that have workers, or may get them back from an earlier daemon.
  std::int64_t count_in_use();

  /// Whether it began with workers or buffers that need it to serve, whatever else is wrong.
  [[nodiscard]] bool has_inherited() const { return has_inherited_; }
  /// Takes the config's buffers, limits, users and grace time.
  void reconfigure(const Config& config);
  /// Tries again to write its records and to make the config's buffers.
  void mend();
  /// As Problems::note().
  void report_problem(const std::string& topic, const std::string& text);
  std::map<std::string, std::string> problems();
  Allowance& descriptors() { return services_.descriptors; }
  [[nodiscard]] bool is_stopping() const { return services_.stopping; }

  /// Notices faults and progress, and ends grace times. True if any buffer has traffic. Throws if
  /// the daemon must exit.
  bool tick();
  /// Finishes running operations and fails nothing, so that a successor can go on.
  void shut_down();

 private:
  Services services_;
  BufferTable buffers_{services_};
  ConfigSync config_{services_, buffers_};
  Recovery recovery_{services_, buffers_, config_};
  Admission admission_{services_, buffers_, recovery_};
  bool has_inherited_;
};

}  // namespace commd::daemon
