#include "client/api/buffer_impl.h"

#include "client/process/log.h"

namespace commd {

Buffer::Impl::Impl(const client::AttachParameters& parameters)
    : while_waiting_(parameters.options.while_waiting),
      open_(std::make_unique<client::Rank>(parameters)),
      last_spec_(parameters.spec),
      name(parameters.name),
      rank(parameters.options.rank),
      device(open_->device()),
      launch(open_->launch()),
      shares_gpu(open_->shares_gpu()) {}

void Buffer::Impl::require_usable() const {
  if (in_forked_child())
    fail(ErrorCode::kAborted, "buffer {} belongs to the process that this one was forked from",
         quote(name));
  if (client::InCall::of(this))
    fail(ErrorCode::kConflict, "buffer {} cannot be used while one of its calls is waiting",
         quote(name));
}

void Buffer::Impl::poll(int own_closers) const {
  if (open_) open_->note_long_wait();
  if (while_waiting_) while_waiting_();
  if (closers_ > own_closers || close_deferred_)
    fail(ErrorCode::kAborted, "buffer {} was closed while this call was waiting", quote(name));
}

v1::BufferSpec Buffer::Impl::spec() const {
  if (in_forked_child()) return last_spec_;
  if (client::InCall::of(this)) return open_ ? open_->spec() : last_spec_;
  const std::shared_lock lock(mutex_);
  return open_ ? open_->spec() : last_spec_;
}

bool Buffer::Impl::is_closed() const {
  require_usable();
  const std::shared_lock lock(mutex_);
  return !open_;
}

bool Buffer::Impl::close() const noexcept {
  // In a forked child the threads do not exist, and the lease is the parent's.
  if (in_forked_child()) return false;
  if (client::InCall::of(this)) {
    close_deferred_ = true;
    return false;
  }
  ++closers_;
  std::unique_lock lock(mutex_, std::defer_lock);
  // On the system clock, since ThreadSanitizer does not know the call that the steady one needs.
  while (!lock.try_lock_until(std::chrono::system_clock::now() + std::chrono::seconds(1))) {
    // A call that the driver blocks, as when the launch queue is full, ends only with the kernels.
    if (const std::shared_lock shared(mutex_, std::try_to_lock); shared && open_) open_->abandon();
  }
  close_deferred_ = false;
  const bool closed = !open_ || close_alone();
  --closers_;
  return closed;
}

bool Buffer::Impl::close_alone() const {
  const client::InCall marked(this);
  const Interruption interruption([this] { poll(1); });
  try {
    if (!open_->finish_calls()) {
      client::log(name, "it cannot be closed during graph capture, and stays open");
      return false;
    }
    last_spec_ = open_->spec();
    // Its threads are gone when it waits for the daemon, so a signal handler must not find it.
    std::exchange(open_, nullptr)->leave();
  } catch (const std::exception& error) {
    if (open_ && Interruption::has_happened()) {
      // That ends its kernels, but they may be using the memory until then.
      open_->abandon();
      return false;
    }
    client::log(name, error.what());
  }
  open_.reset();
  return true;
}

}  // namespace commd
