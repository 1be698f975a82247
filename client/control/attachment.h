#pragma once

#include <memory>
#include <string>

#include "client/control/lease.h"
#include "client/launch/launcher.h"
#include "client/process/settings.h"

namespace commd::client {

/// What a rank keeps while it is away for a checkpoint.
struct Checkpoint {
  std::shared_ptr<RankMemory> memory;  ///< Detached.
  v1::Membership membership;
  RankSet members;
  std::string socket;
  Settings settings;
  std::uint64_t restore_timeout_ns = settings.join_timeout_ns;
};

struct AttachParameters {
  const ClientOptions& client;
  Backend backend;
  const std::string& name;
  const v1::BufferSpec& spec;
  const JoinOptions& options;
  /// Optional. The rank then gets its old addresses. If that throws, detach them again.
  const Checkpoint* checkpoint = nullptr;
};

/// A rank's hold on a buffer. Building one goes through the first steps of Attach, and starts
/// again if the daemon restarts meanwhile.
struct Attachment {
  explicit Attachment(const AttachParameters& parameters);

  /// Finds a new daemon and hands it the buffer. `membership` must be current.
  void reattach();

  [[nodiscard]] const std::string& name() const { return join.key().name(); }
  /// The same error, with the buffer's name in front.
  [[nodiscard]] Error with_context(const Error& error) const;

  const std::string socket;
  v1::AttachRequest::Join join;
  std::unique_ptr<Lease> lease;
  Settings settings;
  v1::Membership membership;
  std::shared_ptr<RankMemory> memory;
  std::unique_ptr<Launcher> launcher;
  /// Whether a graph from before a checkpoint needs more memory than there is.
  bool starts_guarded = false;

 private:
  /// False if the group is to form again, without mapping GPUs that it does not see.
  bool try_to_join(Platform& platform, int device, Clock::time_point deadline,
                   const Checkpoint* checkpoint);
  void map_memory(Platform& platform, int device, const std::string& token,
                  const Checkpoint* checkpoint);
};

v1::Problem to_problem(const Error& error);

}  // namespace commd::client
