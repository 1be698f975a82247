// The ports on which NCCL listens. It closes some only if a communicator comes about.
#pragma once

#include <sys/types.h>

#include <set>
#include <vector>

#include "kernels/base/unique_fd.h"
#include "proto/platform/nccl.h"

namespace commd::daemon {

/// NCCL ids, whose ports close with this.
class Rendezvous {
 public:
  Rendezvous(const nccl::Library& library, int count);
  ~Rendezvous();
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;

  [[nodiscard]] const std::vector<nccl::UniqueId>& ids() const { return ids_; }
  /// The sockaddr of the first, on the interface that NCCL has chosen.
  [[nodiscard]] std::string address() const;

 private:
  [[nodiscard]] std::vector<UniqueFd> find_own() const;

  std::vector<nccl::UniqueId> ids_;
  std::vector<UniqueFd> listeners_;
};

/// Closes the TCP ports that the process has opened during its life, as a join that is given up
/// leaves them.
class PortSweep {
 public:
  PortSweep();
  ~PortSweep();
  PortSweep(const PortSweep&) = delete;
  PortSweep& operator=(const PortSweep&) = delete;

 private:
  std::set<ino_t> earlier_;
};

}  // namespace commd::daemon
