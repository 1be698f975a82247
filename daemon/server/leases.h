#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "daemon/server/service.h"

namespace commd::daemon {

/// Serves the Attach streams. A lease has a thread only while it joins or has something to say, so
/// idle workers cost none.
class Leases {
 public:
  /// `queue` is of a server that has started, and which must be shut down before this goes.
  Leases(Service& service, grpc::ServerCompletionQueue& queue, Admission& admission, Calls& calls);
  ~Leases();
  Leases(const Leases&) = delete;
  Leases& operator=(const Leases&) = delete;

 private:
  class Stream;

  void await_next();
  void count_streams(int more);

  Service& service_;
  grpc::ServerCompletionQueue& queue_;
  Admission& admission_;
  Calls& calls_;
  std::mutex mutex_;
  std::condition_variable counted_;
  int streams_ = 0;
  std::jthread thread_;
};

}  // namespace commd::daemon
