#include "daemon/relay/node_link.h"

#include <sys/socket.h>

#include "daemon/relay/message_stream.h"

namespace commd::daemon {

NodeLink::NodeLink(const Site& site, const std::string& terms) : site_(site) {
  auto empty = std::make_shared<v1::NodesView>();
  for (int node = 0; node < site.nodes; ++node) empty->add_nodes(), empty->add_counts();
  view_ = empty;
  report([&](v1::NodeReport& own) {
    own.set_secret(site.token.secret());
    own.set_node(site.node);
    own.set_ranks(site.ranks());
    own.set_terms(terms);
  });
  if (site.nodes > 1) thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

void NodeLink::report(const std::function<void(v1::NodeReport&)>& change) {
  const std::lock_guard lock(mutex_);
  const std::string before = own_.SerializeAsString();
  change(own_);
  if (own_.SerializeAsString() == before) return;
  wakeup_.notify();
  if (site_.nodes > 1) return;
  auto alone = std::make_shared<v1::NodesView>(*view_);
  *alone->mutable_nodes(0) = own_;
  view_ = alone;
}

NodeLink::View NodeLink::view() const {
  const std::lock_guard lock(mutex_);
  return view_;
}

void NodeLink::leave() {
  report([](v1::NodeReport& own) { own.set_ended(true); });
  const auto have_ended = [this] {
    const View now = view();
    return now->nodes(site_.node).ended() &&
           std::ranges::all_of(
               now->nodes(), [](const auto& node) { return node.ended() || node.terms().empty(); });
  };
  for (const auto until = Clock::now() + std::chrono::seconds(2);
       !have_ended() && Clock::now() < until;)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  thread_ = {};
}

void NodeLink::run(const std::stop_token& stop) {
  const sockaddr_in6 address = address_of(site_.token);
  UniqueFd socket(::socket(address.sin6_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  // If this fails, so does the first read.
  std::ignore = connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address);
  MessageStream stream(std::move(socket), kMiB, site_.patience);
  for (std::string sent; !stop.stop_requested();) {
    auto heard = std::make_shared<v1::NodesView>();
    const bool has_news = stream.exchange(*heard) && heard->nodes_size() == site_.nodes &&
                          heard->counts_size() == site_.nodes;
    {
      const std::lock_guard lock(mutex_);
      if (has_news) view_ = heard;
      if (const auto trouble = stream.trouble()) {
        *heard = *view_;
        if (heard->nodes(site_.node).terms().empty()) {
          *heard->mutable_failure() = to_failure({ErrorCode::kUnavailable,
                                                  "the join token is stale, or the daemon of node "
                                                  "0 cannot be reached at its address"});
        } else if (!heard->has_failure() && !heard->nodes(0).ended()) {
          *heard->mutable_failure() = loss_of(0, site_.ranks(), *trouble);
        }
        for (v1::NodeReport& node : *heard->mutable_nodes()) node.set_ended(true);
        view_ = heard;
        return;
      }
      // The buffer's own thread cannot say this, since the driver may be holding it up.
      own_.set_paused(site_.executor.device_lock().is_held(DeviceLock::kDeviceWaits));
      if (std::exchange(sent, own_.SerializeAsString()) != sent) stream.send(sent);
    }
    wakeup_.wait({stream.watched()}, MessageStream::kHeartbeat, stop);
  }
}

}  // namespace commd::daemon
