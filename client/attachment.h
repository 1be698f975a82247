#pragma once

#include <memory>
#include <string>

#include "client/launcher.h"
#include "client/lease.h"
#include "client/settings.h"

namespace commd::client {

struct AttachParameters {
  const ClientOptions& client;
  Backend backend;
  const std::string& name;
  const AllReduceSpec& spec;
  const JoinOptions& options;
};

/// A rank's hold on a buffer. Building one goes through the whole Attach exchange.
struct Attachment {
  explicit Attachment(const AttachParameters& parameters);

  Lease lease;
  Settings settings;
  std::unique_ptr<RankMemory> memory;
  std::unique_ptr<Launcher> launcher;
};

}  // namespace commd::client
