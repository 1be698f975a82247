#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "daemon/relay/ends.h"
#include "daemon/relay/note.h"
#include "daemon/relay/queue.h"
#include "daemon/relay/site.h"

namespace commd::daemon {

/// Finds out which node is to blame, which a collective that fails does not say. The nodes form a
/// binary tree, with a communicator of two ranks for each edge. Those are idle until something goes
/// wrong. Then a node that cannot reach a neighbour says so, and the word spreads.
class Witness {
 public:
  explicit Witness(const Site& site);

  /// Never blocks, and launches nothing. True once every neighbour has joined, or cannot.
  bool is_linked();
  void note_that_all_came() { all_came_ = true; }
  [[nodiscard]] bool has_verdict() const { return verdict_.has_value(); }

  /// Calls `found` with the verdict as soon as there is one, and returns when the neighbours have
  /// it too. Every node that is sound has come here by `deadline`. The verdict is `known` if this
  /// node has one, and `guess` if no node does.
  void inquire(const std::optional<Error>& known, const Error& guess, Clock::time_point deadline,
               const std::function<void(const Error&)>& found);

 private:
  struct Link {
    Link(const Site& site, int peer);

    int peer;
    Queue queue;
    Pinned notes;  ///< The one that goes, and the one that comes.
    int end = 0;
    Clock::time_point since;  ///< The start of the trade.
    bool trading = false;
    bool joined = false;
    bool done = false;  ///< It has carried a verdict, or has failed.
  };

  void add_link(int peer);
  void advance(Link& link, bool trades);
  void give_up(Link& link, std::string_view what);

  const Site& site_;
  std::deque<Link> links_;
  Ends ends_;  // They go before the memory that their kernels use.
  bool all_came_ = false;
  std::optional<Error> verdict_;
};

}  // namespace commd::daemon
