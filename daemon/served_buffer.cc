#include "daemon/served_buffer.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <set>

#include "kernels/core/fail.h"
#include "kernels/core/text.h"
#include "kernels/core/verdict.h"

namespace commd::daemon {

ServedBuffer::ServedBuffer(Platform& platform, Runner& runner,
                           std::shared_ptr<const Storage> storage, std::string label, DType dtype,
                           GpuShare share)
    : runner_(runner), storage_(std::move(storage)), label_(std::move(label)), dtype_(dtype) {
  const std::vector<int>& devices = storage_->devices();
  const Sizes& sizes = storage_->sizes();
  const std::set distinct(devices.begin(), devices.end());
  slots_ =
      map_slots(platform, {distinct.begin(), distinct.end()}, storage_->slots(), sizes.slot_bytes);

  const auto world_size = static_cast<int>(devices.size());
  for (int index = 0; index < world_size; ++index) {
    const int device = devices[index];
    const PageView& page =
        pages_.try_emplace(device, platform, device, storage_->page_fd()).first->second;
    Rank& rank = ranks_.emplace_back();
    rank.control =
        std::make_unique<Mapping>(platform, device, sizes.control_bytes, storage_->control(index));
    rank.arena = std::make_unique<Mapping>(platform, device, sizes.arena_chunk_bytes(),
                                           storage_->arena(index));

    Task& task = rank.task;
    task.group = {slots_->base(),   nullptr, &page.device()->status,
                  sizes.slot_bytes, index,   world_size};
    task.group.gate = &task.group.slot(index, 0).daemon_gate;
    task.share = share;
    task.seat = {device,
                 static_cast<int>(std::count(devices.begin(), devices.begin() + index, device)),
                 static_cast<int>(std::ranges::count(devices, device))};
    task.status = &storage_->page().status;
    task.mailbox = &storage_->page().mailboxes[index];
    task.unlaunched = &unlaunched_;
    initialise_slots(platform, device, task.group);
    runner_.prepare(task.seat, dtype);
  }
}

ServedBuffer::~ServedBuffer() {
  for (const auto& [device, page] : pages_) runner_.drain(device);
}

bool ServedBuffer::poll() {
  if (is_launching() || !read_posts() || storage_->page().status.aborted()) return false;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (!accept_post(rank)) return false;
  }
  if (!storage_->page().try_start(static_cast<std::uint32_t>(operation_))) return false;
  unlaunched_ = static_cast<int>(ranks_.size());
  for (const Rank& rank : ranks_) runner_.submit(rank.task);
  ++operation_;
  posted_ = 0;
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

bool ServedBuffer::accept_post(int index) {
  Rank& rank = ranks_[index];
  Task& task = rank.task;
  const Waiter first{0, task.group.world_size, operation_, ranks_.front().post.signature};
  if (!(rank.post.signature == first.signature)) {
    task.status->report(Reporter::kDaemon, first.mismatch(index, rank.post.signature));
    return false;
  }
  try {
    task.op = rank.post.decode(rank.arena->base(), rank.arena->bytes());
    if (task.op.dtype != dtype_)
      fail(ErrorCode::kInvalidArgument, "it is for {}", name_of(task.op.dtype));
  } catch (const Error& error) {
    spdlog::warn("{}: post #{} of rank {} is not valid: {}", label_, operation_, index,
                 error.what());
    task.status->report(Reporter::kDaemon, first.fault(FaultKind::kBadPost, RankSet{1} << index));
    return false;
  }

  const auto number = static_cast<std::uint32_t>(operation_);
  Mailbox& mailbox = pages_.at(task.seat.device).device()->mailboxes[index];
  auto* gate = reinterpret_cast<Gate*>(rank.control->base());
  task.completion = rank.post.wants_wake() ? Completion{&mailbox.completed, &mailbox.wake, number}
                                           : Completion{&gate->completed, nullptr, number};
  return true;
}

}  // namespace commd::daemon
