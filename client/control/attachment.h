#pragma once

#include <memory>
#include <string>

#include "client/control/lease.h"
#include "client/launch/launcher.h"
#include "client/process/settings.h"

namespace commd::client {

struct AttachParameters {
  const ClientOptions& client;
  Backend backend;
  const std::string& name;
  const v1::BufferSpec& spec;
  const JoinOptions& options;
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
  std::unique_ptr<RankMemory> memory;
  std::unique_ptr<Launcher> launcher;

 private:
  /// False if the group is to form again, without mapping GPUs that it does not see.
  bool try_to_join(Platform& platform, int device, Clock::time_point deadline);
};

v1::Problem to_problem(const Error& error);

}  // namespace commd::client
