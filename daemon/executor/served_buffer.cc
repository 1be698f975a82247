#include "daemon/executor/served_buffer.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <set>

#include "daemon/memory/quota_tracker.h"
#include "kernels/core/wait_checks.h"

namespace commd::daemon {

// With more ranks on a GPU, persistent kernels take more from their matmuls than they save.
constexpr int kMostSharersThatLinger = 4;

ServedBuffer::ServedBuffer(Platform& platform, Runner& runner,
                           std::shared_ptr<const Storage> storage, std::string label,
                           GpuShare share, const Shape& shape, const ServedBuffer* earlier,
                           std::chrono::nanoseconds linger)
    : platform_(platform),
      runner_(runner),
      storage_(std::move(storage)),
      page_(storage_->page()->shared()),
      label_(std::move(label)),
      moe_(shape.moe),
      elastic_(shape.elastic),
      linger_(platform.backend() == v1::BACKEND_CUDA && !moe_ &&
                      share.ranks_per_gpu <= kMostSharersThatLinger
                  ? linger
                  : std::chrono::nanoseconds()),
      own_page_fd_(host_platform().allocate(0, SharedPage::kBytes)) {
  const std::vector<int>& devices = storage_->devices();
  const auto world_size = static_cast<int>(devices.size());
  std::set distinct(devices.begin(), devices.end());
  distinct.erase(kNoDevice);
  const std::vector all(distinct.begin(), distinct.end());
  slots_ = std::make_unique<Mapping>(platform, all, Group::slot_offset(world_size, 0));
  for_each_chunk(
      storage_->layout(), {.of_slots = first_ranks(world_size)}, [&](const ChunkPlace& place) {
        slots_->map(Group::slot_offset(place.rank, parity_of(place.region)) + place.offset,
                    storage_->chunk(place), place.bytes);
      });
  for (int index = 0; index < world_size; ++index) {
    if (devices[index] != kNoDevice) add_rank(index, share, all);
  }
  PeerArenas arenas;
  for (const Rank& rank : ranks_) {
    const OperandRegions& regions = rank.memory.regions();
    arenas.bases[rank.task.group.rank] = regions.staging.data();
    arenas.bytes = std::ssize(regions.staging) + std::ssize(regions.arena);
  }
  for (Rank& rank : ranks_) rank.task.arenas = arenas;
  if (shape.multicast) {
    multicast_ = earlier != nullptr ? earlier->multicast_
                                    : Multicast::make(platform, devices, ranks_.front().task.group);
    for (Rank& rank : ranks_) rank.task.group.multicast = multicast_.base.get();
  }
  store_sys(ranks_.front().task.status->mask_bits,
            RankMask::of(0, storage_->layout().absent_ranks()).bits);
}

void ServedBuffer::add_rank(int index, GpuShare share, std::vector<int> users) {
  // Every rank has posted before any starts, so only a daemon that has stalled can meet this.
  constexpr std::uint64_t kTimeoutNs = 600'000'000'000;
  const std::vector<int>& devices = storage_->devices();
  const v1::Layout& layout = storage_->layout();
  const int device = devices[index];
  const Pages& pages =
      pages_.try_emplace(device, platform_, device, storage_->page()->fd, own_page_fd_)
          .first->second;
  pages.own.host().status.ranks[index].timeout_ns = kTimeoutNs;

  Rank& rank = ranks_.emplace_back(Rank{{platform_, *storage_, index, std::move(users)}});
  Task& task = rank.task;
  task.group = {slots_->base(),
                nullptr,
                &pages.own.device()->status,
                size_bytes(layout.slot()),
                index,
                static_cast<int>(devices.size())};
  task.group.gate = &task.group.slot(index, 0).daemon_gate;
  task.group.masked_ranks = layout.absent_ranks();
  task.group.spoiled = &pages.shared.device()->status.ranks[index].spoiled;
  task.group.loads = find_loads(platform_, rank.memory.control(), page_);
  task.share = share;
  task.stream_slot = {
      device, static_cast<int>(std::count(devices.begin(), devices.begin() + index, device)),
      static_cast<int>(std::ranges::count(devices, device))};
  task.status = &pages.own.host().status;
  task.persistent_words = &pages.own.host().linger;
  task.mailbox = &page_.mailboxes[index];
  task.unlaunched = &unlaunched_;
  runner_.prepare(task.stream_slot);
}

void ServedBuffer::start() {
  const std::uint32_t started = load_sys(page_.started);
  earlier_operations_ = started;
  operation_ = earlier_operations_ + 1;
  // Nobody knows how far the kernels of a daemon that has died had come.
  if (load_sys(page_.lingers) != 0)
    page_.status.report(Reporter::kDaemon, {FaultKind::kDaemonLost});
  store_sys(page_.lingers, 0U);
  for (const Rank& rank : ranks_) {
    const Task& task = rank.task;
    for (const int parity : {0, 1}) {
      initialise_slot_chunk(platform_, task.stream_slot.device,
                            slots_->base() + Group::slot_offset(task.group.rank, parity), 0,
                            task.group.slot_bytes, 0);
    }
    if (!page_.status.has_masked(task.group.rank) && !has_finished(rank, started))
      page_.status.report(Reporter::kDaemon, {FaultKind::kDaemonLost});
  }
}

bool ServedBuffer::has_finished(const Rank& rank, std::uint32_t operation) const {
  if (operation == 0 || load_sys(rank.task.mailbox->completed) == operation) return true;
  GateState completed{};
  platform_.copy(rank.task.stream_slot.device, &completed,
                 &reinterpret_cast<const Gate*>(rank.memory.control())->completed,
                 sizeof completed);
  return completed.bits % GateState::kOperation == 0 &&
         static_cast<std::uint32_t>(completed.begun()) == operation;
}

void ServedBuffer::give_up(const Error& error) const {
  spdlog::error("{}: {}", label_, error.what());
  page_.status.report(Reporter::kDaemon, {FaultKind::kLaunchFailed});
}

void ServedBuffer::drain() {
  share_failure();
  for (const auto& [device, pages] : pages_) runner_.drain(device);
  end_lingering(true);
  share_failure();
}

/// Every operation runs whole, on those that were members when it started. A masked rank's last
/// kernel must end before the others go on to overwrite what it reads.
void ServedBuffer::follow_mask() {
  const RankSet masked_ranks =
      ranks_.front().task.group.masked_ranks | page_.status.rank_mask().masked_ranks();
  const auto is_out = [&](const Rank& rank) {
    return includes(masked_ranks, rank.task.group.rank);
  };
  if (std::ranges::none_of(ranks_, is_out) || std::ranges::all_of(ranks_, is_out)) return;
  drain();
  // Their memory stays mapped, since unmapping could wait for another buffer's kernels.
  for (Rank& rank : std::exchange(ranks_, {}))
    (is_out(rank) ? masked_ : ranks_).push_back(std::move(rank));
  for (Rank& rank : ranks_) rank.task.group.masked_ranks = masked_ranks;
  store_sys(ranks_.front().task.status->mask_bits, RankMask::of(0, masked_ranks).bits);
  posted_ = 0;
}

/// Tells the workers if the daemon's kernels have failed, and the kernels if the buffer has, so
/// that none of them holds up the shared streams. Only once, since a reset reuses the workers'
/// page.
bool ServedBuffer::share_failure() {
  if (failed_) return true;
  StatusPage& own = *ranks_.front().task.status;
  if (const auto abort = static_cast<int>(load_sys(own.abort)); abort != 0) {
    Fault fault;
    copy_fault(fault, own.faults[abort - 1]);
    fault.operation = std::max(earlier_operations_ + fault.operation, operation_ - 1);
    page_.status.report(abort - 1, fault);
    // The page takes no report from a rank that it has masked since.
    page_.status.report(Reporter::kDaemon, fault);
  } else if (page_.status.aborted()) {
    store_sys(ranks_.front().task.persistent_words->recalled, 1U);
    own.report(Reporter::kDaemon, {FaultKind::kLaunchFailed});
  } else {
    return false;
  }
  return failed_ = true;
}

bool ServedBuffer::poll() {
  if (is_launching()) return false;
  const bool lingers = !end_lingering(false);
  if (share_failure() || lingers) return false;
  if (elastic_) follow_mask();
  if (!read_posts()) return false;
  for (Rank& rank : ranks_) {
    if (!accept_post(rank)) return false;
  }
  offer_to_linger();
  if (!page_.try_start(static_cast<std::uint32_t>(operation_))) {
    store_sys(page_.lingers, 0U);
    return false;
  }
  const Task& first = ranks_.front().task;
  if (first.linger) persistent_.begin(*first.persistent_words, first.group.world_size);
  unlaunched_ = static_cast<int>(ranks_.size());
  for (const Rank& rank : ranks_) runner_.submit(rank.task);
  ++operation_;
  posted_ = 0;
  return true;
}

/// A worker's stream that waits for a wake has no MPS, and then a kernel that spins holds it up.
void ServedBuffer::offer_to_linger() {
  const auto suits = [](const Rank& rank) {
    const Task& task = rank.task;
    return !rank.post.wants_wake() &&
           can_linger(std::get<AllReduceOp>(task.work), task.group, task.share);
  };
  for (Rank& rank : ranks_) rank.task.linger.reset();
  if (linger_.count() == 0 || !std::ranges::all_of(ranks_, suits) || !persistent_.is_worth_trying())
    return;
  for (Rank& rank : ranks_) {
    Task& task = rank.task;
    PostTemplate& expected = task.linger.emplace(
        template_for(rank.post, std::get<AllReduceOp>(task.work), rank.memory.regions()));
    expected.posted = reinterpret_cast<const Gate*>(rank.memory.control())->posted;
    expected.operation = operation_;
    expected.idle_ns = linger_.count();
    expected.page = &pages_.at(task.stream_slot.device).own.device()->linger;
  }
  store_sys(page_.lingers, 1U);
}

/// Catches up with the kernels. False while they linger.
bool ServedBuffer::end_lingering(bool gone) {
  if (!persistent_.is_under_way()) return true;
  const std::optional<std::uint32_t> further = persistent_.try_end(gone);
  if (!further) return false;
  operation_ += *further;
  store_sys(page_.started, static_cast<std::uint32_t>(operation_ - 1));
  store_sys(page_.lingers, 0U);
  return true;
}

/// Works on private copies from here on, since a worker can rewrite its mailbox at any time.
bool ServedBuffer::read_posts() {
  for (; posted_ < ranks_.size(); ++posted_) {
    Rank& rank = ranks_[posted_];
    if (!rank.task.mailbox->read(operation_, rank.post)) return false;
  }
  return true;
}

/// Each kind leaves the slots in a state that the other cannot use, and refuses the other's posts.
void ServedBuffer::decode_post(Rank& rank) const {
  Task& task = rank.task;
  if (!moe_) {
    task.work = rank.post.decode(rank.memory.regions(), task.group.rank, task.group.world_size);
    return;
  }
  const MoeOp op =
      rank.post.decode_moe(rank.memory.regions(), task.group.rank, task.group.world_size);
  task.work = MoeWork{op, make_plan(op, task.group, task.share, task.arenas, false)};
}

bool ServedBuffer::accept_post(Rank& rank) {
  Task& task = rank.task;
  const int index = task.group.rank;
  const Waiter first{ranks_.front().task.group.rank, task.group.world_size, operation_,
                     ranks_.front().post.signature};
  if (!(rank.post.signature == first.signature)) {
    page_.status.report(Reporter::kernel(first.rank), first.mismatch(index, rank.post.signature));
    return false;
  }
  try {
    decode_post(rank);
  } catch (const Error& error) {
    spdlog::warn("{}: post #{} of rank {} is not valid: {}", label_, operation_, index,
                 error.what());
    page_.status.report(Reporter::kDaemon, first.fault(FaultKind::kBadPost, only(index)));
    return false;
  }

  const auto number = static_cast<std::uint32_t>(operation_);
  Mailbox& mailbox = pages_.at(task.stream_slot.device).shared.device()->mailboxes[index];
  auto* gate = reinterpret_cast<Gate*>(rank.memory.control());
  task.completion = {.number = number};
  if (rank.post.wants_wake()) {
    task.completion.answer = reinterpret_cast<std::uint64_t*>(&mailbox.completed);
  } else {
    task.completion.shares = &gate->completed;
  }
  return true;
}

}  // namespace commd::daemon
