#include "daemon/relay/coordinator.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include "daemon/relay/join_token.h"
#include "kernels/base/fail.h"
#include "kernels/base/portable.h"

namespace commd::daemon {

Coordinator::Coordinator(v1::JoinToken& token, Clock::duration patience)
    : secret_(token.secret()), patience_(patience), nodes_(token.nodes()) {
  sockaddr_in6 address = address_of(token);
  address.sin6_port = 0;
  auto* any = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  listener_ = UniqueFd(socket(any->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!listener_ || bind(listener_.get(), any, length) != 0 ||
      listen(listener_.get(), SOMAXCONN) != 0 || getsockname(listener_.get(), any, &length) != 0)
    fail_errno("open a port for the other nodes");
  token.set_address(&address, sizeof address);
  for (int node = 0; node < token.nodes(); ++node) view_.add_nodes(), view_.add_counts();
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

void Coordinator::run(const std::stop_token& stop) {
  for (std::string shown; !stop.stop_requested();) {
    std::vector<pollfd> watched{{listener_.get(), POLLIN, 0}};
    for (const MessageStream& visitor : visitors_) watched.push_back(visitor.watched());
    for (const Node& node : nodes_) {
      if (node.stream) watched.push_back(node.stream->watched());
    }
    wakeup_.wait(std::move(watched), MessageStream::kHeartbeat, stop);

    if (listener_) accept_visitor();
    visitors_.remove_if([&](MessageStream& visitor) { return admit(visitor); });
    if (!find_absent(view_)) listener_ = {}, visitors_.clear();
    for (int node = 0; node < std::ssize(nodes_); ++node) hear(node);
    count_ballots();
    if (std::exchange(shown, view_.SerializeAsString()) == shown) continue;
    for (Node& node : nodes_) {
      if (node.stream) node.stream->send(shown);
    }
  }
}

void Coordinator::accept_visitor() {
  constexpr std::size_t kMostVisitors = kMaxIslands;
  constexpr std::size_t kMostReportBytes = 8 * kKiB;
  if (UniqueFd socket{accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}; socket) {
    if (visitors_.size() == kMostVisitors) visitors_.pop_front();
    visitors_.emplace_back(std::move(socket), kMostReportBytes, patience_);
  } else if (errno == EMFILE || errno == ENFILE) {
    std::this_thread::sleep_for(MessageStream::kHeartbeat);
  }
}

bool Coordinator::admit(MessageStream& visitor) {
  v1::NodeReport report;
  if (!visitor.exchange(report)) return visitor.trouble().has_value();
  const int node = report.node();
  if (report.secret() == secret_ && node >= 0 && node < view_.nodes_size() &&
      view_.nodes(node).terms().empty()) {
    nodes_[node].stream = std::move(visitor);
    take_report(node, std::move(report));
  }
  return true;
}

void Coordinator::hear(int node) {
  std::optional<MessageStream>& stream = nodes_[node].stream;
  if (!stream) return;
  v1::NodeReport report;
  if (stream->exchange(report)) take_report(node, report);
  const std::optional<std::string_view> trouble = stream->trouble();
  if (!trouble) return;
  v1::NodeReport& last = *view_.mutable_nodes(node);
  if (!last.ended() && !view_.has_failure())
    *view_.mutable_failure() = loss_of(node, std::clamp(last.ranks(), 1, kMaxRanks), *trouble);
  last.set_ended(true);
  stream->send(view_.SerializeAsString());  // For when it wakes.
  stream->exchange(report);
  stream.reset();
}

void Coordinator::take_report(int node, v1::NodeReport report) {
  if (report.has_failure() && !view_.has_failure()) *view_.mutable_failure() = report.failure();
  if (report.ballot().number() != view_.nodes(node).ballot().number())
    nodes_[node].ballot_deadline =
        Clock::now() + std::chrono::milliseconds(report.ballot().wait_ms());
  report.clear_secret();
  report.clear_failure();
  *view_.mutable_nodes(node) = std::move(report);
}

/// Only this ends a ballot, so that no node counts one that another has taken back.
void Coordinator::count_ballots() {
  std::vector<std::string> topics;  // Empty for a node that has no ballot.
  for (int node = 0; const v1::NodeReport& report : view_.nodes()) {
    const bool is_open = report.ballot().number() != view_.counts(node++).number();
    topics.push_back(is_open ? report.ballot().topic() : "");
  }
  const auto silent = std::ranges::find(topics, "");
  for (int node = 0; node < std::ssize(topics); ++node) {
    const std::string& own = topics[node];
    if (own.empty()) continue;
    const auto other = std::ranges::find_if(
        topics, [&](const std::string& topic) { return !topic.empty() && topic != own; });
    v1::NodesView::Count count;
    count.set_number(view_.nodes(node).ballot().number());
    if (other != topics.end()) {
      *count.mutable_refusal() =
          to_failure({ErrorCode::kMismatch,
                      fmt::format("this node was asked to {}, but node {} for another change", own,
                                  other - topics.begin())});
    } else if (silent != topics.end()) {
      if (Clock::now() < nodes_[node].ballot_deadline) continue;
      *count.mutable_refusal() = to_failure(
          {ErrorCode::kTimeout,
           fmt::format("node {} was not asked to {} in time, or could not; every node must",
                       silent - topics.begin(), own)});
    }
    *view_.mutable_counts(node) = count;
  }
}

}  // namespace commd::daemon
