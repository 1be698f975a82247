#pragma once

#include <string>
#include <vector>

#include "commd/v1/attach.pb.h"
#include "proto/ipc/nccl.h"
#include "proto/ipc/unique_fd.h"

namespace commd::daemon {

std::string encode_token(const v1::JoinToken& token);
/// Throws kInvalidArgument.
v1::JoinToken decode_token(const std::string& text);
nccl::UniqueId id_of(const v1::JoinToken& token, int index);

/// NCCL ids, whose ports close with this. NCCL closes one only when all of its ranks have come.
class Rendezvous {
 public:
  Rendezvous(const nccl::Library& library, int count);
  ~Rendezvous() { close(); }
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;

  [[nodiscard]] const std::vector<nccl::UniqueId>& ids() const { return ids_; }

 private:
  void find_ports();
  void close();

  std::vector<nccl::UniqueId> ids_;
  std::vector<UniqueFd> listeners_;
};

}  // namespace commd::daemon
