#include "daemon/relay/witness.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "kernels/core/names.h"

namespace commd::daemon {

using namespace std::chrono_literals;

Witness::Link::Link(const Site& site, int peer)
    : peer(peer), queue(site.platform, site.devices.front(), true), notes(site, 2 * sizeof(Note)) {}

Witness::Witness(const Site& site) : site_(site), ends_(site) {
  if (site.node > 0) add_link((site.node - 1) / 2);
  for (const int child : {2 * site.node + 1, 2 * site.node + 2}) {
    if (child < site.nodes) add_link(child);
  }
}

/// The token's id at a child's number is that of the edge to its parent.
void Witness::add_link(int peer) {
  Link& link = links_.emplace_back(site_, peer);
  link.end = ends_.add(id_of(site_.token, std::max(site_.node, peer)), 2, peer < site_.node ? 1 : 0,
                       link.queue);
}

void Witness::give_up(Link& link, std::string_view what) {
  link.done = true;
  if (verdict_) return;
  const std::string name = fmt::format(
      "node {} ({})", link.peer, name_ranks(first_ranks(site_.ranks()), link.peer * site_.ranks()));
  if (all_came_) {
    verdict_.emplace(ErrorCode::kUnavailable,
                     fmt::format("{} {}; reset the buffer with a fresh join token", name, what));
  } else {
    verdict_.emplace(ErrorCode::kTimeout,
                     fmt::format("{} did not join in time, or the join token is stale", name));
  }
}

/// Both ends see both notes of a trade, and so stop after the same one. NCCL connects for the first
/// on the CPU, so no kernel is left waiting for a node that is silent.
void Witness::advance(Link& link, bool trades) {
  if (link.done) return;
  auto* notes = reinterpret_cast<Note*>(link.notes.host());
  try {
    if (!ends_.is_ready(link.end) || !link.queue.is_idle() || !ends_.is_ready(link.end)) return;
    link.joined = true;
    if (std::exchange(link.trading, false)) {
      link.done = notes[0].code != 0 || notes[1].code != 0;
      if (!verdict_) verdict_ = notes[1].read();
    }
    if (link.done || !trades) return;
    notes[0] = Note::of(verdict_);
    link.trading = true;
    link.since = Clock::now();
    const Ends::Held held = ends_.hold(link.end);
    site_.nccl.group([&] {
      const int other = link.peer < site_.node ? 0 : 1;
      held.end.send(link.notes.device(), sizeof(Note), other);
      held.end.receive(link.notes.device() + sizeof(Note), sizeof(Note), other);
    });
  } catch (const Error& error) {
    spdlog::warn("the link to node {}: {}", link.peer, error.what());
    give_up(link, "has gone, or the link to it is cut");
  }
}

bool Witness::is_linked() {
  for (Link& link : links_) advance(link, false);
  return std::ranges::all_of(links_, [](const Link& link) { return link.joined || link.done; });
}

void Witness::inquire(const std::optional<Error>& known, const Error& guess,
                      Clock::time_point deadline, const std::function<void(const Error&)>& found) {
  constexpr auto kAnswer = 2s;
  if (known) verdict_ = known;
  deadline = std::max(deadline, Clock::now());
  ends_.watch(deadline + 3 * kAnswer);
  for (bool told = false;; std::this_thread::sleep_for(5ms)) {
    for (Link& link : links_) {
      advance(link, true);
      if (!link.done && !link.joined) give_up(link, "");
    }
    const Clock::time_point now = Clock::now();
    const bool over = now >= deadline + 3 * kAnswer ||
                      std::ranges::all_of(links_, [](const Link& link) { return link.done; });
    for (Link& link : links_) {
      if (link.done || !link.trading) continue;
      if (now >= std::max(deadline, link.since) + kAnswer)
        give_up(link, "does not answer, so it has stalled or the link to it is cut");
    }
    if (!verdict_ && (over || now >= deadline + 2 * kAnswer)) verdict_ = guess;
    if (verdict_ && !std::exchange(told, true)) found(*verdict_);
    if (over) return;
  }
}

}  // namespace commd::daemon
