#include "daemon/span/span.h"

#include <spdlog/spdlog.h>

#include "kernels/core/fail.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/host_wait.h"
#include "kernels/core/text.h"

namespace commd::daemon {
namespace {

using namespace std::chrono_literals;

constexpr auto kHeartbeat = 100ms;

}  // namespace

Span::Span(Start start, LaunchOrder& order)
    : start_(std::move(start)),
      site_(start_.site),
      page_(start_.page->shared()),
      order_(order),
      round_(site_),
      posts_(site_.ranks()),
      thread_([this] { run(); }) {}

Span::~Span() { stop(); }

void Span::stop() {
  std::shared_ptr<const Lanes> lanes;
  const std::lock_guard lock(mutex_);
  if (std::exchange(stopped_, true)) return;
  last_fault_ = read_cause(page_.status);
  lanes = std::move(start_.lanes);
  counted_.notify_all();
}

bool Span::hand_over(std::shared_ptr<const Lanes> lanes, const std::function<bool()>& decide) {
  const std::lock_guard lock(mutex_);
  if (!decide()) return false;
  start_.lanes.swap(lanes);
  return true;
}

void Span::run() {
  ++order_.users;
  std::optional<int> closer;
  try {
    link_and_serve();
  } catch (const Closed& closed) {
    closer = closed.node;
  } catch (const std::exception& error) {
    fail_buffer({ErrorCode::kInternal, error.what()});
  }
  turn_.reset();
  --order_.users;
  start_.rendezvous.reset();
  // It takes a while to go, and a post must not wait for that.
  std::jthread cleaning([this] {
    network_.reset();
    in_use_.reset();
  });
  if (closer) outlive(*closer);
  cleaning.join();
  ended_ = true;
}

void Span::link_and_serve() {
  try {
    network_ = std::make_unique<Network>(site_, round_.node_bytes());
    network_->link(start_.terms, start_.deadline, [&] { require_sound(); });
    start_.rendezvous.reset();
    linked_ = rounds_next_ = true;
    serve();
  } catch (const Cut& cut) {
    spdlog::warn("buffer {}: {}", quote(start_.name), cut.what());
    inquire(std::nullopt, cut);
  } catch (const Error& error) {
    fail_buffer(error);
    if (!network_) return;
    Cut cut(error.what(), Clock::now() + (linked_ ? site_.patience : 0s));
    try {
      say_last(Standing::kFailed);
    } catch (const Cut& later) {
      cut = later;
    }
    inquire(Error(error.code(), fmt::format("node {} reports: {}", site_.node, error.what())), cut);
  } catch (const Closed&) {
    try {
      say_last(Standing::kClosing);
    } catch (const Cut&) {  // NOLINT(bugprone-empty-catch): there is nobody left to tell
    }
    throw;
  }
}

void Span::say_last(Standing::State state) {
  turn_.reset();
  if (!rounds_next_) return;
  network_->speak(round_.say({state}, {}));
  network_->listen();
}

void Span::inquire(const std::optional<Error>& known, const Cut& cut) {
  turn_.reset();
  network_->inquire(known, cut, [&](const Error& verdict) { fail_buffer(verdict); });
}

void Span::serve() {
  last_round_ = Clock::now();
  for (Clock::time_point active = last_round_;;) {
    require_sound();
    bool has_ballot = false;
    {
      const std::lock_guard lock(mutex_);
      has_ballot = ballot_ && !ballot_->cast;
      if (read_posts()) in_use_ = start_.lanes;
    }
    if (in_use_) {
      in_use_->spec.has_moe() ? relay_moe(*this) : relay_all_reduce(*this);
      in_use_.reset();
      active = Clock::now();
    } else if (has_ballot || Clock::now() - last_round_ >= kHeartbeat) {
      open_round(Standing::kWaiting);
      close_round();
    } else {
      relax(site_.platform, active);
    }
  }
}

/// True if every rank here has posted the same call.
bool Span::read_posts() {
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

void Span::require_sound() {
  const std::lock_guard lock(mutex_);
  if (const auto fault = stopped_ ? last_fault_ : read_cause(page_.status)) throw Error(*fault);
  if (stopped_) throw Closed(site_.node);
}

void Span::open_round(Standing::State state, std::span<const RankClaim> claims) {
  // A rank leaves or rejects a call only after its earlier posts, so those are read last.
  Standing own{.state = state,
               .departed = load_shared(page_.status.departed),
               .turn = turn_ ? turn_->time() : 0};
  for (int local = 0; local < site_.ranks(); ++local) {
    own.rejections[local] = load_shared(page_.status.ranks[local].rejections);
    Signature ignored{};
    if (page_.mailboxes[local].has_reached(operation_, ignored)) own.posted |= only(local);
  }
  {
    const std::lock_guard lock(mutex_);
    if (ballot_ && !ballot_->counted) {
      own.ballot = digest(ballot_->topic) | 1;
      ballot_->cast = true;
    }
  }
  rounds_next_ = false;
  network_->speak(round_.say(own, claims));
}

void Span::close_round() {
  const bool whole = round_.hear(network_->listen());
  last_round_ = Clock::now();
  if (!whole) throw Cut("a node broke off a round", last_round_);
  if (const auto node = round_.find(Standing::kFailed))
    throw Cut(fmt::format("it has failed on node {}", *node), last_round_);
  if (const auto node = round_.find(Standing::kClosing)) throw Closed(*node);
  rounds_next_ = true;
  if (round_.standings()[site_.node].ballot != 0) count_ballots();
}

/// Only this ends a ballot, so that no node counts one that another has taken back.
void Span::count_ballots() {
  const std::lock_guard lock(mutex_);
  if (!ballot_) return;
  const std::vector<Standing>& all = round_.standings();
  const std::uint64_t own = all[site_.node].ballot;
  const auto other = std::ranges::find_if(all, [&](const Standing& standing) {
    return standing.ballot != own && standing.ballot != 0;
  });
  const auto silent = std::ranges::find(all, 0, &Standing::ballot);
  if (other != all.end()) {
    ballot_->refusal.emplace(
        ErrorCode::kMismatch,
        fmt::format("this node was asked to {}, but node {} for another change", ballot_->topic,
                    other - all.begin()));
  } else if (silent != all.end()) {
    if (Clock::now() < ballot_->deadline) return;
    ballot_->refusal.emplace(
        ErrorCode::kTimeout,
        fmt::format("node {} was not asked to {} in time, or could not; every node must",
                    silent - all.begin(), ballot_->topic));
  }
  ballot_->counted = true;
  counted_.notify_all();
}

void Span::meet(const std::string& topic, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  ballot_ = Ballot{topic, deadline};
  while (ballot_ && !ballot_->counted && !stopped_ && !closed_by_ && !page_.status.aborted())
    counted_.wait_for(lock, kHeartbeat);
  const Ballot ballot = std::exchange(ballot_, std::nullopt).value_or(Ballot());
  if (ballot.refusal) throw Error(*ballot.refusal);
  if (!ballot.counted && closed_by_)
    fail(ErrorCode::kConflict, "node {} has left it, so reset it first", *closed_by_);
}

/// Its own workers may be about to close the buffer too, so only a further call fails it.
void Span::outlive(int node) {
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

void Span::write_note(const std::string& text) {
  const std::lock_guard lock(mutex_);
  if (!stopped_ && !page_.status.aborted()) commd::write_note(page_.status, text);
}

void Span::fail_buffer(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (stopped_) return;
  write_note(error.what());
  page_.status.report(Reporter::kDaemon, {.kind = FaultKind::kRelay,
                                          .other = {static_cast<std::uint64_t>(error.code()), 0}});
}

void Span::settle() {
  network_->await_queues();
  const std::lock_guard lock(mutex_);
  const StatusPage& found = in_use_->findings().status;
  if (const auto abort = static_cast<int>(load_shared(found.abort)); abort != 0 && !stopped_) {
    Fault fault;
    copy_fault(fault, found.faults[abort - 1]);
    fault.operation = operation_;
    page_.status.report(abort - 1, fault);
  }
  require_sound();
}

std::span<const RankClaim> Span::agree(std::span<const RankClaim> own) {
  const Clock::time_point since = Clock::now();
  bool noted = false;
  for (bool all_ready = false;; require_sound()) {
    // A proposal holds up the daemon's other spans, so with any it waits until all nodes are ready.
    shares_order_ = all_ready;
    if (all_ready || order_.users == 1) turn_.emplace(order_, site_.token.span_id());
    open_round(Standing::kReady, own);
    close_round();
    all_ready = round_.is_ready();
    if (all_ready && round_.agreed_turn() != 0) break;
    turn_.reset();
    if (all_ready) continue;
    write_note(round_.describe_missing(own.front().signature, operation_));
    noted = true;
    // A round's kernel spins until the last node comes, so a long wait is spent outside them.
    if (Clock::now() - since >= 1s) std::this_thread::sleep_until(last_round_ + kHeartbeat);
  }
  if (noted) write_note("");
  rounds_next_ = false;
  round_.compare_calls(operation_);
  if (turn_) turn_->fix(round_.agreed_turn());
  for (const Clock::time_point fixed = Clock::now(); turn_ && !turn_->has_come(); require_sound())
    relax(site_.platform, fixed);
  return round_.claims();
}

void Span::cross(const Calls& calls, Traffic traffic, bool last) {
  constexpr std::int64_t kSlowestBytesPerMs = 100'000;
  // Another buffer can keep its turn for two steps before it gives up on a node of its own.
  network_->launch(calls, (shares_order_ ? 2 : 0) * site_.patience +
                              1ms * ((traffic.sent + traffic.received) / kSlowestBytesPerMs));
  if (last) turn_.reset();
  network_->await_rails();
  sent_bytes_ += traffic.sent;
  crossed_ = true;
}

void Span::write_outputs(const std::function<void(int)>& write) {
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
void Span::deliver(const std::function<void(int)>& write) {
  const auto number = static_cast<std::uint32_t>(operation_);
  turn_.reset();
  rounds_next_ = true;
  require_sound();
  const bool confirms = std::exchange(crossed_, false);
  try {
    if (confirms) open_round(Standing::kWaiting);
    write_outputs(write);
    if (confirms) close_round();
    const std::lock_guard lock(mutex_);
    settle();
    for (int local = 0; local < site_.ranks(); ++local) {
      Mailbox& mailbox = page_.mailboxes[local];
      host::publish_change(mailbox.completed, number, mailbox.sleepers);
      if (posts_[local].wants_wake()) store_shared(mailbox.wake, 1U);
    }
  } catch (...) {
    // Nothing more is written, so the workers need not wait for that.
    const std::lock_guard lock(mutex_);
    if (!stopped_) store_shared(page_.started, number - 1);
    throw;
  }
  ++operation_;
}

}  // namespace commd::daemon
