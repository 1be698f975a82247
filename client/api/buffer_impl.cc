#include "client/api/buffer_impl.h"

#include "client/control/wait_for_daemon.h"
#include "client/process/log.h"

namespace commd {

Buffer::Impl::Impl(const client::AttachParameters& parameters)
    : client_(parameters.client),
      backend_(parameters.backend),
      first_spec_(parameters.spec),
      options_(parameters.options),
      open_(std::make_unique<client::Rank>(parameters)),
      last_spec_(parameters.spec),
      name(parameters.name),
      rank(parameters.options.rank),
      device(open_->device()),
      launch(open_->launch()),
      shares_gpu(open_->shares_gpu()),
      join_timeout_s(static_cast<double>(open_->settings().join_timeout_ns) / 1e9) {}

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
  ask_caller(own_closers);
}

void Buffer::Impl::ask_caller(int own_closers) const {
  if (options_.while_waiting) options_.while_waiting();
  if (closers_ > own_closers || close_deferred_)
    fail(ErrorCode::kAborted, "buffer {} was closed while this call was waiting", quote(name));
}

v1::BufferSpec Buffer::Impl::spec() const {
  if (in_forked_child()) return last_spec_;
  if (client::InCall::of(this)) return open_ ? open_->spec() : last_spec_;
  const std::shared_lock lock(mutex_);
  return open_ ? open_->spec() : last_spec_;
}

bool Buffer::Impl::is_open() const {
  require_usable();
  const std::shared_lock lock(mutex_);
  return open_ != nullptr;
}

bool Buffer::Impl::is_detached() const {
  require_usable();
  const std::shared_lock lock(mutex_);
  return checkpoint_.has_value();
}

void Buffer::Impl::fail_without_rank() const {
  if (!checkpoint_) fail(ErrorCode::kAborted, "buffer {} is closed", quote(name));
  fail(ErrorCode::kConflict,
       "buffer {} has left its group for a checkpoint; call checkpoint_restore()", quote(name));
}

template <class Change>
void Buffer::Impl::change_life(Change change) const {
  require_usable();
  const DeferredClose deferred{*this};
  const client::InCall marked(this);
  const Interruption interruption([this] { ask_caller(0); });
  const std::unique_lock life = lock_interruptibly(life_mutex_);
  if (!open_ && !checkpoint_) fail_without_rank();
  try {
    change();
  } catch (const Error&) {
    Interruption::rethrow();
    throw;
  }
  Interruption::rethrow();
}

void Buffer::Impl::checkpoint_prepare() const {
  change_life([&] {
    if (checkpoint_) return;
    const std::unique_lock lock = lock_interruptibly(mutex_);
    if (!open_->finish_calls())
      fail(ErrorCode::kConflict, "buffer {}: cannot prepare for a checkpoint during graph capture",
           quote(name));
    last_spec_ = open_->spec();
    checkpoint_ = std::exchange(open_, nullptr)->leave_for_checkpoint();
  });
}

void Buffer::Impl::checkpoint_restore(const RestoreOptions& restore) const {
  change_life([&] {
    if (!checkpoint_) return;
    client::Checkpoint checkpoint = *checkpoint_;
    if (restore.timeout_s)
      checkpoint.restore_timeout_ns = client::to_nanoseconds("timeout", *restore.timeout_s);
    ClientOptions daemon = client_;
    daemon.socket = checkpoint.socket;
    daemon.wait_s = static_cast<double>(checkpoint.restore_timeout_ns) / 1e9;
    daemon.while_waiting = [this] { ask_caller(0); };
    JoinOptions options = options_;
    options.device = device;
    options.first_ranks.clear();
    options.join_token = restore.join_token;
    options.group_token = restore.group_token.empty() ? checkpoint.membership.job().group_token()
                                                      : restore.group_token;
    if (checkpoint.memory->was_used_while_detached())
      client::log(name, "a graph was replayed before it was restored, and gave NaN");
    std::unique_ptr<client::Rank> restored;
    try {
      client::wait_for_daemon(daemon);
      restored = std::make_unique<client::Rank>(
          client::AttachParameters{daemon, backend_, name, first_spec_, options, &checkpoint});
    } catch (...) {
      checkpoint.memory->detach();
      throw;
    }
    const std::unique_lock lock(mutex_);
    open_ = std::move(restored);
    checkpoint_.reset();
  });
}

bool Buffer::Impl::close() const noexcept {
  // In a forked child the threads do not exist, and the lease is the parent's.
  if (in_forked_child()) return false;
  if (client::InCall::of(this)) {
    close_deferred_ = true;
    return false;
  }
  ++closers_;
  const std::lock_guard life(life_mutex_);
  std::unique_lock lock(mutex_, std::defer_lock);
  // On the system clock, since ThreadSanitizer does not know the call that the steady one needs.
  while (!lock.try_lock_until(std::chrono::system_clock::now() + std::chrono::seconds(1))) {
    // A call that the driver blocks, as when the launch queue is full, ends only with the kernels.
    if (const std::shared_lock shared(mutex_, std::try_to_lock); shared && open_) open_->abandon();
  }
  close_deferred_ = false;
  if (checkpoint_) client::release(std::move(checkpoint_->memory));
  checkpoint_.reset();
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
