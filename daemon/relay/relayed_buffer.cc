#include "daemon/relay/relayed_buffer.h"

#include <spdlog/spdlog.h>

#include "kernels/base/fail.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/host_wait.h"
#include "kernels/core/names.h"

namespace commd::daemon {
namespace {

using namespace std::chrono_literals;

constexpr auto kHeartbeat = 100ms;

}  // namespace

RelayedBuffer::RelayedBuffer(Start start, LaunchOrder& order)
    : start_(std::move(start)),
      site_(start_.site),
      page_(start_.page->shared()),
      seat_(std::make_unique<LaunchOrder::Seat>(order, site_.token.span_id())),
      round_(site_),
      posts_(site_.ranks()),
      thread_([this] { run(); }) {}

RelayedBuffer::~RelayedBuffer() { stop(); }

RelayedBuffer::Remains RelayedBuffer::stop() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(stopped_, true)) return {};
  last_fault_ = read_cause(page_.status);
  counted_.notify_all();
  return {weak_from_this().lock(), std::move(start_.lanes)};
}

bool RelayedBuffer::hand_over(std::shared_ptr<const Lanes> lanes,
                              const std::function<bool()>& decide) {
  const std::lock_guard lock(mutex_);
  if (!decide()) return false;
  start_.lanes.swap(lanes);
  has_new_lanes_ = true;
  return true;
}

void RelayedBuffer::run() {
  std::optional<int> closer;
  try {
    link_and_serve();
  } catch (const Closed& closed) {
    closer = closed.node;
  } catch (const std::exception& error) {
    fail_buffer({ErrorCode::kInternal, error.what()});
  }
  seat_.reset();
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

void RelayedBuffer::link_and_serve() {
  try {
    link();
    serve();
  } catch (const Cut& cut) {
    spdlog::warn("buffer {}: {}", quote(start_.name), cut.what());
    inquire(std::nullopt, cut);
  } catch (const Told& error) {
    fail_buffer(error);
  } catch (const Error& error) {
    fail_buffer(error);
    own_fault_.emplace(error.code(), fmt::format("node {} reports: {}", site_.node, error.what()));
    try {
      say_last(Standing::kFailed);
      if (network_)
        inquire(own_fault_, {error.what(), Clock::now() + (linked_ ? site_.patience : 0s)});
    } catch (const Cut& cut) {
      inquire(own_fault_, cut);
    } catch (const Told&) {  // NOLINT(bugprone-empty-catch): that was the aim
    }
  } catch (const Closed&) {
    try {
      say_last(Standing::kClosing);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): there is nobody left to tell
    }
    throw;
  }
}

/// Its last kernels and its aborts could hold up the first round, which has little timeout.
void RelayedBuffer::outwait_earlier() {
  const Remains earlier = std::move(start_.earlier);
  const Clock::time_point until = Clock::now() + (start_.deadline - Clock::now()) / 2;
  while (earlier.span && !earlier.span->has_ended() && Clock::now() < until)
    std::this_thread::sleep_for(2ms);
}

void RelayedBuffer::link() {
  outwait_earlier();
  network_ = std::make_unique<Network>(site_, round_.node_bytes(site_.most_cargo_bytes()));
  network_->gather_nodes(start_.deadline, [&] { require_sound(); });
  take_turn();
  seat_->hear(network_->greet(start_.terms, seat_->propose()), 0);
  end_turn();
  rounds_next_ = true;
  start_.rendezvous.reset();
  for (bool all_linked = false; !all_linked; std::this_thread::sleep_for(1ms)) {
    require_sound();
    const bool has_rails = network_->has_rails();
    if (!try_turn(has_rails || is_heartbeat_due())) continue;
    open_round(has_rails ? Standing::kWaiting : Standing::kLinking);
    close_round();
    end_turn();
    all_linked = !round_.find(Standing::kLinking);
  }
  network_->close_rendezvous();
  show_stops();
  linked_ = true;
}

/// Each daemon numbers its own revisions.
void RelayedBuffer::show_stops() {
  const std::lock_guard lock(mutex_);
  if (stopped_) return;
  for (int rank = 0; StopRecord stop : round_.stops()) {
    if (stop.revision != 0) stop.revision = start_.revision;
    if (rank / site_.ranks() != site_.node) page_.stops[rank] = stop;
    ++rank;
  }
  std::atomic_ref(page_.traded_stops).store(start_.revision);
}

/// If the other nodes will hear it, this throws as close_round() does.
void RelayedBuffer::say_last(Standing::State state) {
  if (!rounds_next_) return;
  take_turn();
  open_round(state);
  close_round();
}

void RelayedBuffer::inquire(const std::optional<Error>& known, const Cut& cut) {
  seat_.reset();
  network_->inquire(known, cut, [&](const Error& verdict) { fail_buffer(verdict); });
}

void RelayedBuffer::serve() {
  for (Clock::time_point active = Clock::now();;) {
    require_sound();
    bool has_ballot = false;
    {
      const std::lock_guard lock(mutex_);
      has_ballot = ballot_ && !ballot_->cast;
      if (read_posts()) in_use_ = start_.lanes;
      if (std::exchange(has_new_lanes_, false)) network_->forget_keys();
    }
    if (in_use_) {
      in_use_->spec.has_moe() ? relay_moe(*this) : relay_all_reduce(*this);
      in_use_.reset();
      active = Clock::now();
    } else if (const bool is_due = is_heartbeat_due(); try_turn(has_ballot || is_due)) {
      open_round(Standing::kWaiting);
      close_round();
      end_turn();
      // Another span has traffic, and will want this one out of its way again.
      if (Clock::now() - std::exchange(last_pass_, Clock::now()) < kHeartbeat / 4)
        active = last_pass_;
    } else {
      relax(site_.platform, active);
    }
  }
}

bool RelayedBuffer::is_heartbeat_due() const { return Clock::now() - last_round_ >= kHeartbeat; }

bool RelayedBuffer::try_turn(bool wants) { return in_turn_ = in_turn_ || seat_->try_turn(wants); }

/// The turns before it all have deadlines.
void RelayedBuffer::take_turn() {
  for (const Clock::time_point since = Clock::now(); !try_turn(true);) relax(site_.platform, since);
}

void RelayedBuffer::end_turn() {
  in_turn_ = false;
  seat_->end_turn();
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

void RelayedBuffer::require_sound() {
  const std::lock_guard lock(mutex_);
  if (const auto fault = stopped_ ? last_fault_ : read_cause(page_.status)) throw Error(*fault);
  if (stopped_) throw Closed(site_.node);
}

void RelayedBuffer::open_round(Standing::State state, std::span<const RankClaim> claims) {
  // A rank leaves or rejects a call only after its earlier posts, so those are read last.
  Standing own{.state = state,
               .departed = load_sys(page_.status.departed),
               .next_turn = seat_->propose(),
               .newcomer = seat_->newcomer()};
  for (int local = 0; local < site_.ranks(); ++local) {
    own.rejections[local] = load_sys(page_.status.ranks[local].rejections);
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
  std::vector<StopRecord> stops;
  for (int local = 0; !linked_ && local < site_.ranks(); ++local) {
    const StopRecord stop = page_.stops[site_.first_rank() + local];
    stops.push_back(stop.revision == start_.revision ? stop : StopRecord{});
  }
  network_->speak(round_.say(own, claims, network_->cargo_on_host().first(cargo_bytes_), stops));
}

void RelayedBuffer::close_round() {
  const bool whole = round_.hear(network_->listen());
  last_round_ = Clock::now();
  if (!whole) throw Cut("a node broke off a round", last_round_);
  for (const Standing& standing : round_.standings())
    seat_->hear(standing.next_turn, standing.newcomer);
  if (const auto node = round_.find(Standing::kFailed)) {
    Note note = Note::of(own_fault_);
    network_->speak(std::as_bytes(std::span(&note, 1)));
    const std::span heard = network_->listen().subspan(*node * sizeof note, sizeof note);
    std::memmove(&note, heard.data(), sizeof note);
    throw Told(note.read().value_or(Error(ErrorCode::kInternal, "it has failed on another node")));
  }
  if (const auto node = round_.find(Standing::kClosing)) throw Closed(*node);
  rounds_next_ = true;
  if (!round_.find(Standing::kReady)) cargo_bytes_ = 0;
  if (round_.standings()[site_.node].ballot != 0) count_ballots();
}

/// Only this ends a ballot, so that no node counts one that another has taken back.
void RelayedBuffer::count_ballots() {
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

void RelayedBuffer::meet(const std::string& topic, Clock::time_point deadline) {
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
  // In a turn, the other nodes' next step is a crossing.
  if (in_turn_) rounds_next_ = false;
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
  bool noted = false;
  for (const Clock::time_point since = Clock::now();; require_sound()) {
    // A round's kernel spins until the last node comes, so a long wait is spent outside them.
    if (!try_turn(Clock::now() - since < 1s || is_heartbeat_due())) {
      relax(site_.platform, since);
      continue;
    }
    open_round(Standing::kReady, own);
    close_round();
    if (round_.is_ready()) {
      round_.compare_calls(operation_);
      if (std::exchange(cargo_bytes_, cargo_bytes) == cargo_bytes || cargo_bytes == 0) break;
      continue;
    }
    end_turn();
    write_note(round_.describe_missing(own.front().signature, operation_));
    noted = true;
  }
  if (noted) write_note("");
  sent_bytes_ += cargo_bytes * (site_.nodes - 1);
  return round_.claims();
}

void RelayedBuffer::cross(const Calls& calls, Traffic traffic, std::optional<std::uint64_t> key) {
  constexpr std::int64_t kSlowestBytesPerMs = 100'000;
  rounds_next_ = false;
  network_->launch(calls, key, 1ms * ((traffic.sent + traffic.received) / kSlowestBytesPerMs));
  network_->awaitrails();
  sent_bytes_ += traffic.sent;
  crossed_ = true;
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
  const bool confirms = std::exchange(crossed_, false);
  if (!confirms) end_turn();
  rounds_next_ = true;
  require_sound();
  try {
    if (confirms) open_round(Standing::kWaiting);
    write_outputs(write);
    if (confirms) {
      close_round();
      end_turn();
    }
    const std::lock_guard lock(mutex_);
    pass_on_findings();
    for (int local = 0; local < site_.ranks(); ++local) {
      Mailbox& mailbox = page_.mailboxes[local];
      host::publish_change(mailbox.completed, number, mailbox.sleepers);
      if (posts_[local].wants_wake()) {
        store_sys(mailbox.wake, 1U);
      } else {
        queue(local).run(relay::Complete{reinterpret_cast<Gate*>(lanes()[local].operands.control()),
                                         operation_});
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
