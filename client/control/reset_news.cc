#include "client/control/reset_news.h"

#include <fmt/format.h>

#include <thread>

#include "kernels/base/interruption.h"
#include "kernels/base/text.h"
#include "kernels/core/fault_report.h"

namespace commd::client {

ResetNews::ResetNews(std::string name, RankMemory& memory, std::uint64_t revision)
    : name_(std::move(name)), memory_(memory), revision_(revision) {
  if (!memory_.relay) read_records();
}

std::optional<Error> ResetNews::take_fault() {
  if (!memory_.status().stops(memory_.group.rank)) return std::nullopt;
  const Lock lock(mutex_);
  std::optional<Error> fault = read_stop(memory_.status(), memory_.group.rank, name_);
  has_thrown_ = has_thrown_ || fault;
  return fault;
}

std::optional<Error> ResetNews::refuse_call() {
  std::optional<Error> error = take_fault();
  if (!error && !may_be_behind_) return std::nullopt;
  Lock lock(mutex_);
  if (!error) {
    await_records(lock);
    if (!may_be_behind_) return std::nullopt;
    error = describe_reset();
  }
  ++failed_calls_;
  has_news_ = false;
  if (may_be_behind_) show_whether_behind();
  return error;
}

std::optional<Error> ResetNews::take_news() {
  if (!has_news_ || !has_news_.exchange(false)) return std::nullopt;
  const Lock lock(mutex_);
  return describe_reset();
}

Error ResetNews::describe_reset() const {
  return {
      ErrorCode::kAborted,
      fmt::format("buffer {}: an operator has reset it, and calls fail here until this rank has "
                  "made as many as its peers. The fault was: {}",
                  quote(name_), fault_)};
}

std::vector<Stop> ResetNews::stops() {
  Lock lock(mutex_);
  await_records(lock);
  return stops_;
}

void ResetNews::set_step(std::optional<std::int64_t> step) {
  const Lock lock(mutex_);
  step_ = step;
}

void ResetNews::record_stop(std::uint64_t revision, GateState gate_state) {
  OpHistory history{};
  memory_.platform.copy(memory_.device, &history, &memory_.group.gate->history, sizeof history);
  const std::optional<Error> cause = read_cause(memory_.status());
  const Lock lock(mutex_);
  fault_ = cause ? cause->what() : "none, but it has new ranks or new links";
  const bool was_poisoned = gate_state.begun() > history.last_completed();
  StopRecord& own = memory_.page.host().stops[memory_.rank];
  store_sys(own.completed, history.last_completed());
  store_sys(own.calls, static_cast<std::int64_t>(gate_state.begun()) + failed_calls_ +
                           load_sys(memory_.own_status().rejections));
  store_sys(own.step, step_.value_or(0));
  store_sys(own.has_step, step_ ? 1U : 0U);
  store_sys(own.missed_fault, has_thrown_ || was_poisoned ? 0U : 1U);
  store_sys(own.revision, revision);
}

void ResetNews::note_reset(std::uint64_t revision, bool by_operator) {
  const Lock lock(mutex_);
  revision_ = revision;
  by_operator_ = by_operator;
  has_news_ = !std::exchange(has_thrown_, false) && by_operator;
  has_records_ = false;
  failed_calls_ = 0;
  memory_.relay ? show_whether_behind() : read_records();
}

void ResetNews::await_records(Lock& lock) {
  while (!has_records_) {
    if (std::atomic_ref(memory_.page.host().traded_stops).load() == revision_)
      return read_records();
    lock.unlock();
    if (const std::optional<Error> fault = take_fault()) throw Error(*fault);
    Interruption::check();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
  }
}

void ResetNews::read_records() {
  const StopRecord* records = memory_.page.host().stops;
  stops_.clear();
  std::int64_t behind = 0;
  for (int rank = 0; rank < memory_.world_size; ++rank) {
    const StopRecord& record = records[rank];
    if (load_sys(record.revision) != revision_) continue;
    Stop& stop = stops_.emplace_back(Stop{rank, load_sys(record.completed)});
    if (load_sys(record.has_step) != 0) stop.step = load_sys(record.step);
    behind = std::max(behind, load_sys(record.calls) + load_sys(record.missed_fault) -
                                  load_sys(records[memory_.rank].calls));
  }
  if (by_operator_) failed_calls_ -= behind;
  has_records_ = true;
  show_whether_behind();
}

void ResetNews::show_whether_behind() {
  may_be_behind_ = by_operator_ && (!has_records_ || failed_calls_ < 0);
  store_sys(memory_.own_status().may_be_behind, may_be_behind_ ? 1U : 0U);
}

}  // namespace commd::client
