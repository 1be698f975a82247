#include "daemon/relay/relayed_buffer.h"

#include <spdlog/spdlog.h>

#include <cstring>

#include "daemon/relay/ports.h"
#include "kernels/base/fail.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/host_wait.h"
#include "kernels/core/names.h"

namespace commd::daemon {

using namespace std::chrono_literals;

RelayedBuffer::RelayedBuffer(Start start)
    : start_(std::move(start)),
      site_(start_.site),
      page_(start_.page->shared()),
      link_(site_, start_.terms),
      round_(site_),
      posts_(site_.ranks()),
      thread_([this] { run(); }) {}

RelayedBuffer::~RelayedBuffer() { stop(); }

void RelayedBuffer::stop() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(stopped_, true)) return;
  last_fault_ = read_cause(page_.status);
  start_.lanes.reset();
}

bool RelayedBuffer::hand_over(std::shared_ptr<const Lanes> lanes,
                              const std::function<bool()>& decide) {
  const std::lock_guard lock(mutex_);
  if (!decide()) return false;
  start_.lanes.swap(lanes);
  return true;
}

void RelayedBuffer::run() {
  std::optional<int> closer;
  const auto give_up = [&](const Error& error) {
    fail_buffer(error);
    const Error told(error.code(), fmt::format("node {} reports: {}", site_.node, error.what()));
    link_.report(
        [&](v1::NodeReport& own) { *own.mutable_failure() = to_failure(told, operation_); });
  };
  try {
    link_and_serve();
  } catch (const Closed& closed) {
    closer = closed.node;
    if (closer == site_.node)
      link_.report([&](v1::NodeReport& own) { own.set_closed_at(operation_); });
  } catch (const Error& error) {
    give_up(error);
  } catch (const std::exception& error) {
    give_up({ErrorCode::kInternal, error.what()});
  }
  // It takes a while to go, and a post must not wait for that.
  std::jthread cleaning([this] {
    link_.leave();
    start_.coordinator.reset();
    network_.reset();
    room_.reset();
    in_use_.reset();
  });
  if (closer) outlive(*closer);
  cleaning.join();
  ended_ = true;
}

/// NCCL does not say who has failed it, so a Cut waits for the coordinator to.
void RelayedBuffer::link_and_serve() {
  try {
    link();
    serve();
  } catch (const Cut& cut) {
    spdlog::warn("buffer {}: {}", quote(start_.name), cut.what());
    network_->abort();
    const Clock::time_point now = Clock::now();
    const Clock::time_point until = std::clamp(cut.deadline, now, now + site_.patience) + 2s;
    for (; site_.nodes > 1 && Clock::now() < until; std::this_thread::sleep_for(2ms))
      require_sound();
    fail(cut.code(), "{}, though no daemon has gone; check the network, then reset the buffer",
         cut.what());
  }
}

void RelayedBuffer::link() {
  network_ = std::make_unique<Network>(site_, round_.node_bytes(site_.most_cargo_bytes()),
                                       [this] { keep_waiting(); });
  NodeLink::View view = await_all([](const v1::NodeReport& node) { return !node.terms().empty(); });
  for (const v1::NodeReport& node : view->nodes()) {
    if (node.terms() == view->nodes(0).terms()) continue;
    fail(ErrorCode::kMismatch, "node 0 has {}, but node {} has {}", plain(view->nodes(0).terms()),
         node.node(), plain(node.terms()));
  }
  const int lanes = site_.topology.lanes;
  const Rendezvous rendezvous(site_.nccl, site_.node == 0 ? lanes : 0);
  link_.report([&](v1::NodeReport& own) {
    for (const nccl::UniqueId& id : rendezvous.ids()) own.add_rail_ids(&id, sizeof id);
    own.set_stops(own_stops());
  });
  view =
      await_all([&](const auto& node) { return node.node() > 0 || node.rail_ids_size() == lanes; });
  std::vector<nccl::UniqueId> ids(lanes);
  for (int lane = 0; nccl::UniqueId& id : ids)
    view->nodes(0).rail_ids(lane++).copy(id.bytes.data(), id.bytes.size());
  network_->connect(ids, start_.has_moe);
  link_.report([](v1::NodeReport& own) { own.set_linked(true); });
  show_stops(*await_all(&v1::NodeReport::linked));
  linked_ = true;
}

/// Once a node has joined, its own steps have deadlines.
NodeLink::View RelayedBuffer::await_all(
    const std::function<bool(const v1::NodeReport&)>& has_come) {
  for (;; std::this_thread::sleep_for(1ms)) {
    NodeLink::View view = link_.view();
    if (std::ranges::all_of(view->nodes(), has_come)) return view;
    require_sound(*view);
    if (const auto absent = find_absent(*view); absent && Clock::now() >= start_.deadline)
      fail(ErrorCode::kTimeout, "{} did not join in time", name_node(*absent, site_.ranks()));
  }
}

std::string RelayedBuffer::own_stops() const {
  std::string bytes;
  for (int local = 0; local < site_.ranks(); ++local) {
    StopRecord stop = page_.stops[site_.first_rank() + local];
    if (stop.revision != start_.revision) stop = {};
    bytes.append(reinterpret_cast<const char*>(&stop), sizeof stop);
  }
  return bytes;
}

/// Each daemon numbers its own revisions.
void RelayedBuffer::show_stops(const v1::NodesView& view) {
  const std::lock_guard lock(mutex_);
  if (stopped_) return;
  for (int node = 0; node < site_.nodes; ++node) {
    std::vector<StopRecord> stops(node == site_.node ? 0 : site_.ranks());
    view.nodes(node).stops().copy(reinterpret_cast<char*>(stops.data()),
                                  std::span(stops).size_bytes());
    for (int rank = node * site_.ranks(); StopRecord stop : stops) {
      if (stop.revision != 0) stop.revision = start_.revision;
      page_.stops[rank++] = stop;
    }
  }
  std::atomic_ref(page_.traded_stops).store(start_.revision);
}

void RelayedBuffer::serve() {
  for (Clock::time_point active = Clock::now();;) {
    const NodeLink::View view = link_.view();
    require_sound(*view);
    if (const std::lock_guard lock(mutex_); read_posts()) in_use_ = start_.lanes;
    if (in_use_) {
      in_use_->spec.has_moe() ? relay_moe(*this) : relay_all_reduce(*this);
      in_use_.reset();
      room_.reset();
      active = Clock::now();
    } else if (is_awaited(*view)) {
      open_round({});
      close_round();
      room_.reset();
      is_late_ = true;
      cargo_bytes_ = 0;
    } else {
      if (is_late_) report_standing(false);
      relax(site_.platform, active);
    }
  }
}

/// True if every rank here has posted the same call.
bool RelayedBuffer::read_posts() {
  for (int local = 0; local < site_.ranks(); ++local) {
    if (!page_.mailboxes[local].read(operation_, posts_[local])) return false;
  }
  const Waiter first{0, site_.ranks(), operation_, posts_.front().signature};
  for (int local = 1; local < site_.ranks(); ++local) {
    if (posts_[local].signature == first.signature) continue;
    if (!stopped_)
      page_.status.report(Reporter::kernel(0), first.mismatch(local, posts_[local].signature));
    return false;
  }
  return true;
}

void RelayedBuffer::require_sound(const v1::NodesView& view) {
  const std::lock_guard lock(mutex_);
  if (const auto fault = stopped_ ? last_fault_ : read_cause(page_.status)) throw Error(*fault);
  if (stopped_) throw Closed(site_.node);
  if (view.has_failure() && view.failure().operation() <= operation_)
    throw from_failure(view.failure());
  for (const v1::NodeReport& node : view.nodes()) {
    if (node.closed_at() == 0 || node.closed_at() > operation_) continue;
    if (!linked_)
      fail(ErrorCode::kAborted, "node {} left while the nodes were joining", node.node());
    throw Closed(node.node());
  }
}

void RelayedBuffer::report_standing(bool ready) {
  // A rank leaves or rejects a call only after its earlier posts, so those are read last.
  v1::NodeReport::Standing standing;
  standing.set_operation(operation_);
  standing.set_ready(ready);
  standing.set_departed(load_sys(page_.status.departed));
  for (int local = 0; local < site_.ranks(); ++local) {
    standing.add_rejections(load_sys(page_.status.ranks[local].rejections));
    if (Signature ignored{}; page_.mailboxes[local].has_reached(operation_, ignored))
      standing.set_posted(standing.posted() | only(local));
  }
  link_.report([&](v1::NodeReport& own) { *own.mutable_standing() = standing; });
}

void RelayedBuffer::await_late_nodes(Signature call) {
  const auto is_ready = [&](const v1::NodeReport& node) {
    return node.standing().operation() == operation_ && node.standing().ready();
  };
  room_.reset();
  report_standing(true);
  NodeLink::View noted;
  for (const Clock::time_point since = Clock::now();; relax(site_.platform, since)) {
    const NodeLink::View view = link_.view();
    if (std::ranges::all_of(view->nodes(), is_ready)) return write_note("");
    require_sound(*view);
    if (std::exchange(noted, view) != view)
      write_note(describe_missing(site_, *view, call, operation_));
  }
}

bool RelayedBuffer::is_awaited(const v1::NodesView& view) const {
  return std::ranges::count(view.nodes(), round_.number() + 1, &v1::NodeReport::waiting_round) > 0;
}

void RelayedBuffer::take_room() {
  for (; !room_; std::this_thread::sleep_for(100us)) {
    const bool is_wanted = is_awaited(*link_.view());
    if (is_wanted || !site_.executor.device_lock().should_yield())
      room_ = site_.budget.try_take(site_.devices, is_wanted);
    if (room_) return;
    require_sound();
  }
}

void RelayedBuffer::open_round(std::span<const RankClaim> claims) {
  take_room();
  network_->speak(round_.say(network_->own_words(), claims, cargo_bytes_));
  if (!claims.empty()) waiting_since_ = Clock::now();
}

void RelayedBuffer::close_round() {
  const bool whole = round_.hear(network_->listen());
  waiting_since_.reset();
  if (!whole) throw Cut("a node broke off a round", Clock::now());
}

/// Ranks are often a little late, and ending the round for that would only add to it.
void RelayedBuffer::keep_waiting() {
  const NodeLink::View view = link_.view();
  require_sound(*view);
  if (std::ranges::any_of(view->nodes(), &v1::NodeReport::paused)) network_->allow_for_pause();
  if (!waiting_since_) return;
  const bool is_in_the_way = site_.executor.device_lock().is_wanted() || site_.budget.is_wanted();
  if (Clock::now() - *waiting_since_ < (is_in_the_way ? 2ms : 100ms)) return;
  waiting_since_.reset();
  link_.report([&](v1::NodeReport& own) { own.set_waiting_round(round_.number()); });
}

void RelayedBuffer::meet(const std::string& topic, Clock::time_point deadline) {
  std::uint64_t number = 0;
  link_.report([&](v1::NodeReport& own) {
    v1::NodeReport::Ballot& ballot = *own.mutable_ballot();
    ballot.set_number(number = ballot.number() + 1);
    ballot.set_topic(topic);
    ballot.set_wait_ms(std::clamp<std::int64_t>((deadline - Clock::now()) / 1ms, 0, UINT32_MAX));
  });
  for (;; std::this_thread::sleep_for(1ms)) {
    const std::lock_guard lock(mutex_);
    const v1::NodesView::Count count = link_.view()->counts(site_.node);
    if (count.number() == number && count.has_refusal()) throw from_failure(count.refusal());
    if (count.number() == number || stopped_ || page_.status.aborted()) return;
    if (closed_by_)
      fail(ErrorCode::kConflict, "node {} has left it, so reset it first", *closed_by_);
  }
}

/// Its own workers may be about to close the buffer too, so only a further call fails it.
void RelayedBuffer::outlive(int node) {
  for (;; std::this_thread::sleep_for(5ms)) {
    const std::lock_guard lock(mutex_);
    if (stopped_ || page_.status.aborted()) return;
    closed_by_ = node;
    for (int local = 0; local < site_.ranks(); ++local) {
      if (Signature call{}; page_.mailboxes[local].has_reached(operation_, call)) {
        fail_buffer({ErrorCode::kAborted, fmt::format("{} #{} failed: node {} closed the buffer",
                                                      name_of(call.kind()), operation_, node)});
      }
    }
  }
}

void RelayedBuffer::write_note(const std::string& text) {
  const std::lock_guard lock(mutex_);
  if (!stopped_ && !page_.status.aborted()) commd::write_note(page_.status, text);
}

void RelayedBuffer::fail_buffer(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (stopped_) return;
  write_note(error.what());
  page_.status.report(Reporter::kDaemon, {.kind = FaultKind::kRelay,
                                          .other = {static_cast<std::uint64_t>(error.code()), 0}});
}

void RelayedBuffer::settle() {
  network_->await_queues();
  pass_on_findings();
}

void RelayedBuffer::pass_on_findings() {
  const std::lock_guard lock(mutex_);
  const StatusPage& found = in_use_->findings().status;
  if (const auto abort = static_cast<int>(load_sys(found.abort)); abort != 0 && !stopped_) {
    Fault fault;
    copy_fault(fault, found.faults[abort - 1]);
    fault.operation = operation_;
    page_.status.report(abort - 1, fault);
  }
  require_sound();
}

std::span<const RankClaim> RelayedBuffer::agree(std::span<const RankClaim> own,
                                                std::int64_t cargo_bytes) {
  std::vector claims(own.begin(), own.end());
  for (int local = 0; RankClaim& claim : claims)
    claim.rejections = load_sys(page_.status.ranks[local++].rejections);
  // A round has room for the cargo of the last operation, so one of another size takes two.
  for (bool has_crossed = false; !has_crossed;) {
    if (is_late_) await_late_nodes(own.front().signature);
    open_round(claims);
    close_round();
    is_late_ = !round_.is_ready();
    if (!is_late_) round_.compare_calls(operation_);
    const std::int64_t room = std::exchange(cargo_bytes_, is_late_ ? 0 : cargo_bytes);
    has_crossed = !is_late_ && (room == cargo_bytes || cargo_bytes == 0);
  }
  sent_bytes_ += cargo_bytes * (site_.nodes - 1);
  return round_.claims();
}

void RelayedBuffer::cross(const Calls& calls, Traffic traffic) {
  constexpr std::int64_t kSlowestBytesPerMs = 100'000;
  network_->cross(calls, 1ms * ((traffic.sent + traffic.received) / kSlowestBytesPerMs));
  sent_bytes_ += traffic.sent;
  crossed_ = true;
}

Completion RelayedBuffer::early_completion(int local) const {
  if (crossed_ || posts_[local].wants_wake()) return {};
  return {&gate_of(local)->completed};
}

void RelayedBuffer::write_outputs(const std::function<void(int)>& write) {
  const std::lock_guard lock(mutex_);
  if (stopped_ || !page_.try_start(static_cast<std::uint32_t>(operation_))) return;
  try {
    for (int local = 0; local < site_.ranks(); ++local) write(local);
  } catch (const Error& error) {
    fail_buffer(error);
  }
  network_->await_queues();
}

/// A kernel that another node has aborted may have passed on anything, with no error here. So the
/// results count only after a further round, which runs while they are written.
void RelayedBuffer::deliver(const std::function<void(int)>& write) {
  const auto number = static_cast<std::uint32_t>(operation_);
  require_sound();
  try {
    if (crossed_) open_round({});
    write_outputs(write);
    if (std::exchange(crossed_, false)) close_round();
    const std::lock_guard lock(mutex_);
    pass_on_findings();
    for (int local = 0; local < site_.ranks(); ++local) {
      Mailbox& mailbox = page_.mailboxes[local];
      host::publish_change(mailbox.completed, number, mailbox.sleepers);
      if (posts_[local].wants_wake()) {
        store_sys(mailbox.wake, 1U);
      } else {
        queue(local).run(relay::Complete{gate_of(local), operation_});
      }
    }
    network_->await_queues();
  } catch (...) {
    // Nothing more is written, so the workers need not wait for that.
    const std::lock_guard lock(mutex_);
    if (!stopped_) store_sys(page_.started, number - 1);
    throw;
  }
  ++operation_;
}

}  // namespace commd::daemon
