#include "daemon/relay/network.h"

#include <algorithm>
#include <ranges>

namespace commd::daemon {

constexpr std::chrono::seconds kConnecting{60};
constexpr int kMostExtraTimeouts = 5;

Network::Network(const Site& site, std::int64_t most_bytes, std::function<void()> go_on)
    : site_(site),
      go_on_(std::move(go_on)),
      round_queue_(site.platform, site.devices.front()),
      most_bytes_(round_up<std::int64_t>(most_bytes, 256)),
      words_(site.executor.make<Pinned>(site.platform, site.devices.front(),
                                        (1 + site.nodes) * most_bytes_)),
      ends_(site) {
  for (const int device : site.devices) queues_.emplace_back(site.platform, device);
}

void Network::attempt(const std::function<void()>& step) const {
  try {
    step();
  } catch (const Error& error) {
    throw Cut(error.what(), deadline_);
  }
}

void Network::await(const std::function<bool()>& done) const {
  for (const Clock::time_point since = Clock::now();; relax(site_.platform, since)) {
    bool is_done = false;
    attempt([&] { is_done = done(); });
    if (is_done) return;
    go_on_();
    if (Clock::now() >= deadline_) throw Cut("NCCL did not finish in time", deadline_);
  }
}

void Network::begin_step(Clock::duration patience) {
  attempt([&] { deadline_ = ends_.begin_kernels(patience); });
  latest_deadline_ = deadline_ + kMostExtraTimeouts * site_.patience;
}

void Network::allow_for_pause() {
  deadline_ = std::max(deadline_, std::min(Clock::now() + site_.patience, latest_deadline_));
  ends_.postpone(deadline_);
}

void Network::finish_step(const std::function<bool()>& done) {
  await(done);
  attempt([&] { ends_.end_kernels(); });
}

bool Network::are_rails_ready() const {
  const auto is_ready = [&](int local) { return ends_.is_ready(first_rail_ + local); };
  return std::ranges::count_if(std::views::iota(0, site_.ranks()), is_ready) == site_.ranks();
}

/// A communicator that does not block starts a thread for each call, which is slow. One that blocks
/// cannot be aborted while it connects. So it must be split from another, and can have no sends,
/// for which NCCL connects at the first.
void Network::connect(std::span<const nccl::UniqueId> ids, bool sends) {
  const relay::Topology& topology = site_.topology;
  const bool splits_rails = !sends && topology.islands == site_.nodes;
  const auto split = [&](int local, bool joins, nccl::Mode mode) {
    queues_[local].select();
    attempt([&] { ends_.hold(local).end.split(joins, mode); });
  };
  deadline_ = Clock::now() + kConnecting;
  for (int rank = site_.first_rank(); const Queue& queue : queues_) {
    ends_.add(ids[topology.lane_of(rank)], topology.islands, topology.island_of(rank), queue,
              {.is_small = splits_rails});
    ++rank;
  }
  await([&] { return are_rails_ready(); });
  if (site_.nodes == 1) return;
  for (int local = 0; local < site_.ranks(); local += topology.lanes)
    split(local, local == 0, {.blocking = true, .is_small = true});
  await([&] { return are_rails_ready() && ends_.try_add_child(0, round_queue_); });
  if (!splits_rails) return;
  for (int local = 0; local < site_.ranks(); ++local) split(local, true, {.blocking = true});
  for (int local = 0; local < site_.ranks(); ++local)
    await([&] { return ends_.is_ready(local) && ends_.try_add_child(local, queues_[local]); });
  first_rail_ = site_.ranks() + 1;
}

void Network::speak(std::int64_t bytes) {
  spoken_bytes_ = bytes;
  if (site_.nodes == 1) return;
  begin_step(site_.patience);
  attempt([&] {
    round_queue_.select();
    ends_.hold(site_.ranks())
        .end.all_gather(words_->device(), words_->device() + most_bytes_, bytes);
  });
}

std::span<const std::byte> Network::listen() {
  if (site_.nodes == 1) return {own_words(), spoken_bytes_};
  // A failure also ends the kernel, so the last look is for that.
  const auto is_ready = [&] { return ends_.is_ready(site_.ranks()); };
  finish_step([&] { return is_ready() && round_queue_.is_idle() && is_ready(); });
  return {words_->host() + most_bytes_, site_.nodes * spoken_bytes_};
}

void Network::cross(const std::function<void(int, const nccl::Communicator&)>& calls,
                    Clock::duration allowance) {
  // NCCL connects for sends to a peer when it first has one.
  if (!std::exchange(has_crossed_, true)) allowance += kConnecting;
  begin_step(site_.patience + allowance);
  // The ends of one communicator must be in one group. Those of several must not, or aborting one
  // could free what the group's job still uses.
  const int ends = site_.ranks() / site_.topology.lanes;
  for (int first = 0; first < site_.ranks(); first += ends) {
    // Each group is launched by a thread of its own, and rails that share a GPU need one order.
    const auto earlier = std::span(site_.devices).first(first);
    if (std::ranges::count(earlier, site_.devices[first]) > 0)
      await([&] { return are_rails_ready(); });
    attempt([&] {
      queues_[first].select();
      std::deque<Ends::Held> held;
      for (int local = first; local < first + ends; ++local)
        held.push_back(ends_.hold(first_rail_ + local));
      site_.nccl.group([&] {
        for (int local = first; const Ends::Held& rail : held) calls(local++, rail.end);
      });
    });
  }
  finish_step([&] {
    return are_rails_ready() && std::ranges::all_of(queues_, &Queue::is_idle) && are_rails_ready();
  });
}

void Network::await_queues() const {
  const Clock::time_point since = Clock::now();
  for (const Queue& queue : queues_) {
    while (!queue.is_idle()) relax(site_.platform, since);
  }
}

}  // namespace commd::daemon
