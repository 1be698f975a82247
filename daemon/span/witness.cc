#include "daemon/span/witness.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstring>

#include "kernels/core/text.h"

namespace commd::daemon {

using namespace std::chrono_literals;

/// The token's id at a child's number is that of the edge to its parent.
Witness::Link::Link(const Site& site, int peer)
    : peer(peer), queue(site.platform, site.devices.front(), true), notes(site, 2 * sizeof(Note)) {
  queue.select();
  end =
      std::make_unique<nccl::Communicator>(site.nccl, id_of(site.token, std::max(site.node, peer)),
                                           2, peer < site.node ? 1 : 0, queue.stream());
}

Witness::Witness(const Site& site) : site_(site) {
  if (site.node > 0) links_.emplace_back(site, (site.node - 1) / 2);
  for (const int child : {2 * site.node + 1, 2 * site.node + 2}) {
    if (child < site.nodes) links_.emplace_back(site, child);
  }
}

Witness::~Witness() {
  std::vector<std::unique_ptr<nccl::Communicator>> ends;
  for (Link& link : links_) ends.push_back(std::move(link.end));
  abort_all(std::move(ends));
}

void Witness::give_up(Link& link, std::string_view what) {
  link.done = true;
  if (verdict_) return;
  const std::string name = fmt::format(
      "node {} ({})", link.peer, name_ranks(first_ranks(site_.ranks()), link.peer * site_.ranks()));
  if (link.greeted) {
    verdict_.emplace(ErrorCode::kUnavailable,
                     fmt::format("{} {}; reset the buffer with a fresh join token", name, what));
  } else {
    verdict_.emplace(ErrorCode::kTimeout,
                     fmt::format("{} did not join in time, or the join token is stale", name));
  }
}

/// Both ends see both notes of a trade, and so stop after the same one.
void Witness::advance(Link& link, bool again) {
  if (link.done) return;
  auto* notes = reinterpret_cast<Note*>(link.notes.host());
  try {
    if (!link.end->is_ready() || !link.queue.is_idle() || !link.end->is_ready()) return;
    if (std::exchange(link.trading, false)) {
      link.greeted = true;
      link.done = notes[0].code != 0 || notes[1].code != 0;
      if (notes[1].code != 0 && !verdict_) {
        verdict_.emplace(to_error_code(notes[1].code - 1),
                         plain({notes[1].text, strnlen(notes[1].text, sizeof notes[1].text)}));
      }
      if (link.done) return;
    }
    if (link.greeted && !again) return;
    notes[0] = {};
    if (verdict_) {
      notes[0].code = static_cast<std::uint32_t>(verdict_->code()) + 1;
      std::string_view(verdict_->what()).copy(notes[0].text, sizeof notes[0].text);
    }
    link.trading = true;
    link.since = Clock::now();
    site_.nccl.group([&] {
      const int other = link.peer < site_.node ? 0 : 1;
      link.end->send(link.notes.device(), sizeof(Note), other);
      link.end->receive(link.notes.device() + sizeof(Note), sizeof(Note), other);
    });
  } catch (const Error& error) {
    spdlog::warn("the link to node {}: {}", link.peer, error.what());
    give_up(link, "has gone, or the link to it is cut");
  }
}

bool Witness::greet() {
  for (Link& link : links_) advance(link, false);
  return std::ranges::all_of(links_, [](const Link& link) { return link.greeted || link.done; });
}

void Witness::inquire(const std::optional<Error>& known, const Error& guess,
                      Clock::time_point deadline, const std::function<void(const Error&)>& found) {
  constexpr auto kAnswer = 2s;
  if (known) verdict_ = known;
  deadline = std::max(deadline, Clock::now());
  for (bool told = false;; std::this_thread::sleep_for(5ms)) {
    for (Link& link : links_) {
      advance(link, true);
      if (!link.done && !link.greeted && !link.trading) give_up(link, "");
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
