#include "daemon/relay/launch_order.h"

#include <algorithm>
#include <utility>

namespace commd::daemon {

LaunchOrder::Seat::Seat(LaunchOrder& order, std::uint64_t span_id) : order_(order) {
  const std::lock_guard lock(order_.mutex_);
  own_ = order_.entries_.insert(order_.entries_.end(), {span_id});
}

LaunchOrder::Seat::~Seat() {
  const std::lock_guard lock(order_.mutex_);
  order_.entries_.erase(own_);
}

bool LaunchOrder::is_new(std::uint64_t span_id) const {
  return std::ranges::any_of(
      entries_, [&](const Entry& entry) { return entry.span_id == span_id && !entry.time; });
}

bool LaunchOrder::Seat::try_turn(bool wants) {
  const std::lock_guard lock(order_.mutex_);
  own_->wants_turn = wants;
  own_->announced = own_->announced || wants;
  const Entry* first = nullptr;
  bool is_wanted = false;
  for (const Entry& entry : order_.entries_) {
    is_wanted = is_wanted || entry.wants_turn;
    if (entry.time && (first == nullptr || std::pair(entry.time, entry.span_id) <
                                               std::pair(first->time, first->span_id)))
      first = &entry;
  }
  const bool stands_back =
      first == nullptr || (order_.is_new(first->yields_to) && first->next_time == 0);
  const bool has_come =
      own_->time ? first == &*own_ && !stands_back && is_wanted : wants && stands_back;
  if (!has_come) return false;
  own_->wants_turn = false;
  own_->yields_to = 0;
  return true;
}

std::uint64_t LaunchOrder::Seat::newcomer() const {
  const std::lock_guard lock(order_.mutex_);
  const auto found = std::ranges::find_if(
      order_.entries_, [](const Entry& entry) { return entry.announced && !entry.time; });
  return found == order_.entries_.end() ? 0 : found->span_id;
}

std::uint64_t LaunchOrder::Seat::propose() {
  const std::lock_guard lock(order_.mutex_);
  return ++order_.clock_;
}

void LaunchOrder::Seat::hear(std::uint64_t time, std::uint64_t newcomer) {
  const std::lock_guard lock(order_.mutex_);
  own_->next_time = std::max(own_->next_time, time);
  order_.clock_ = std::max(order_.clock_, time);
  for (Entry& entry : order_.entries_) {
    if (entry.span_id != newcomer || entry.time) continue;
    entry.announced = true;
    own_->yields_to = newcomer;
  }
}

void LaunchOrder::Seat::end_turn() {
  const std::lock_guard lock(order_.mutex_);
  own_->time = std::exchange(own_->next_time, 0);
}

}  // namespace commd::daemon
