#pragma once

#include <list>
#include <thread>

#include "daemon/relay/message_stream.h"
#include "daemon/relay/node_reports.h"
#include "proto/ipc/wakeup.h"

namespace commd::daemon {

/// For one join token, in the daemon that made it. It shows every node all nodes' reports, names a
/// node that is lost, and counts ballots. Its port closes once all nodes have joined.
class Coordinator {
 public:
  /// Listens at the token's address, and puts its port there.
  Coordinator(v1::JoinToken& token, Clock::duration patience);

 private:
  struct Node {
    std::optional<MessageStream> stream;
    Clock::time_point ballot_deadline;
  };

  void run(const std::stop_token& stop);
  void accept_visitor();
  /// True when there is no more to do for this visitor.
  bool admit(MessageStream& visitor);
  void hear(int node);
  void take_report(int node, v1::NodeReport report);
  void count_ballots();

  std::string secret_;
  Clock::duration patience_;
  UniqueFd listener_;
  Wakeup wakeup_;
  std::list<MessageStream> visitors_;
  std::vector<Node> nodes_;
  v1::NodesView view_;
  std::jthread thread_;
};

}  // namespace commd::daemon
