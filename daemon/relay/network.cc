#include "daemon/relay/network.h"

#include <algorithm>
#include <cstring>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd::daemon {
namespace {

constexpr std::chrono::seconds kConnecting{60};

/// What a node says in the first round.
struct Hello {
  std::array<char, 256> terms;
  std::uint64_t time;
  std::array<nccl::UniqueId, kMaxRanks> rails;  ///< Only the first node's count.

  [[nodiscard]] std::string read_terms() const {
    return plain({terms.data(), strnlen(terms.data(), terms.size())});
  }
};

}  // namespace

Network::Network(const Site& site, std::int64_t most_bytes)
    : site_(site),
      control_queue_(site.platform, site.devices.front(), true),
      most_bytes_(round_up<std::int64_t>(std::max<std::int64_t>(most_bytes, sizeof(Hello)), 256)),
      words_(site, (1 + site.nodes) * most_bytes_ + site.most_cargo_bytes()),
      ends_(site) {
  for (const int device : site.devices) queues_.emplace_back(site.platform, device, false);
  forget_keys();
}

Network::~Network() {
  // A kernel ends when its bytes are queued, so the last may not have left yet.
  if (site_.nodes > 1) std::this_thread::sleep_for(std::chrono::milliseconds(200));
  abort();
  witness_.reset();
}

void Network::abort() {
  // That ends the kernels at once, and then waits for the graphs to go.
  ends_.abort();
  control_replays_ = {};
  forget_keys();
}

void Network::attempt(const std::function<void()>& step) const {
  try {
    step();
  } catch (const Error& error) {
    throw Cut(error.what(), deadline_);
  }
}

void Network::await(const std::function<bool()>& done) const {
  const Clock::time_point since = Clock::now();
  attempt([&] {
    for (; !done(); relax(site_.platform, since)) {
      if (Clock::now() >= deadline_) throw Cut("NCCL did not finish in time", deadline_);
    }
  });
}

/// For a step that launches kernels.
void Network::set_deadline(Clock::duration patience) {
  deadline_ = Clock::now() + patience;
  attempt([&] { ends_.watch(deadline_); });
}

void Network::finish_step(const std::function<bool()>& done) {
  await(done);
  attempt([&] { ends_.watch(std::nullopt); });
}

void Network::gather_nodes(Clock::time_point deadline, const std::function<void()>& go_on) {
  if (site_.nodes == 1) return;
  Witness& witness = witness_.emplace(site_);
  control_ = ends_.add(id_of(site_.token, 0), site_.nodes, site_.node, control_queue_);
  for (bool linked = false; !linked; std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
    go_on();
    try {
      linked = witness.is_linked() && ends_.is_ready(control_);
    } catch (const Error& error) {
      throw Cut(error.what(), Clock::now());
    }
    if (witness.has_verdict() || (!linked && Clock::now() >= deadline))
      throw Cut("the nodes did not link up in time", Clock::now());
  }
  witness.note_that_all_came();
}

std::uint64_t Network::greet(const std::string& terms, std::uint64_t time) {
  const relay::Topology& topology = site_.topology;
  const Rendezvous& rendezvous =
      rendezvous_.emplace(site_.nccl, site_.node == 0 ? topology.lanes : 0);
  Hello own{.time = time};
  terms.copy(own.terms.data(), own.terms.size());
  std::ranges::copy(rendezvous.ids(), own.rails.begin());
  std::vector<Hello> hellos(site_.nodes);
  speak(std::as_bytes(std::span(&own, 1)));
  const std::span<const std::byte> heard = listen();
  std::memcpy(hellos.data(), heard.data(), heard.size());
  for (int node = 1; node < site_.nodes; ++node) {
    if (hellos[node].terms == hellos[0].terms) continue;
    fail(ErrorCode::kMismatch, "node 0 has {}, but node {} has {}", hellos[0].read_terms(), node,
         hellos[node].read_terms());
  }

  for (int local = 0; local < site_.ranks(); ++local) {
    const int rank = site_.first_rank() + local;
    rails_.push_back(ends_.add(hellos[0].rails.at(topology.lane_of(rank)), topology.islands,
                               topology.island_of(rank), queues_[local]));
  }
  rails_deadline_ = Clock::now() + kConnecting;
  return std::ranges::max(hellos, {}, &Hello::time).time;
}

bool Network::has_rails() const {
  bool ready = false;
  attempt([&] { ready = are_rails_ready(); });
  if (!ready && Clock::now() >= rails_deadline_)
    throw Cut("NCCL did not link the GPUs in time", rails_deadline_);
  return ready;
}

void Network::speak(std::span<const std::byte> own) {
  spoken_ = own;
  if (site_.nodes == 1) return;
  set_deadline(site_.patience);
  std::ranges::copy(own, words_.host());
  const auto gather = [&] {
    ends_.hold(control_).end.all_gather(words_.device(), words_.device() + most_bytes_,
                                        std::ssize(own));
  };
  attempt([&] {
    control_replays_.run(control_queue_, own.size(), gather,
                         [&] { await([&] { return ends_.is_ready(control_); }); });
  });
}

std::span<const std::byte> Network::listen() {
  if (site_.nodes == 1) return spoken_;
  // A failure also ends the kernel, so the last look is for that.
  finish_step([&] {
    return ends_.is_ready(control_) && control_queue_.is_idle() && ends_.is_ready(control_);
  });
  return {words_.host() + most_bytes_, site_.nodes * spoken_.size()};
}

bool Network::are_rails_ready() const {
  return std::ranges::count_if(rails_, [&](int rail) { return ends_.is_ready(rail); }) ==
         std::ssize(rails_);
}

void Network::launch(const std::function<void(int, const nccl::Communicator&)>& calls,
                     std::optional<std::uint64_t> key, Clock::duration allowance) {
  // NCCL connects to a peer when it first has something for it.
  if (!std::exchange(has_launched_, true)) allowance += kConnecting;
  set_deadline(site_.patience + allowance);
  // The ends of one communicator must be in one group. Those of several must not, or aborting one
  // could free what the group's job still uses.
  const int ends = site_.ranks() / site_.topology.lanes;
  const auto await_launch = [&] { await([&] { return are_rails_ready(); }); };
  for (int first = 0; first < site_.ranks(); first += ends) {
    // Each group is launched by a thread of its own, and rails that share a GPU need one order.
    const auto earlier = std::span(site_.devices).first(first);
    if (std::ranges::count(earlier, site_.devices[first]) > 0) await_launch();
    const auto enqueue = [&] {
      std::deque<Ends::Held> held;
      for (const int rail : std::span(rails_).subspan(first, ends))
        held.push_back(ends_.hold(rail));
      site_.nccl.group([&] {
        for (int local = first; const Ends::Held& rail : held) calls(local++, rail.end);
      });
    };
    attempt([&] {
      if (key && ends == 1) {
        rail_replays_[first].run(queues_[first], *key, enqueue, await_launch);
      } else {
        enqueue();
      }
    });
  }
  await_launch();
}

void Network::awaitrails() {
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

void Network::inquire(const std::optional<Error>& known, const Cut& cut,
                      const std::function<void(const Error&)>& found) {
  abort();
  const Error guess(cut.code(), fmt::format("{}, though no daemon has gone; check the network, "
                                            "then reset the buffer",
                                            cut.what()));
  if (!witness_) return found(known.value_or(guess));
  witness_->inquire(known, guess, cut.deadline, found);
}

}  // namespace commd::daemon
