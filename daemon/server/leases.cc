#include "daemon/server/leases.h"

#include <deque>

#include "kernels/base/fail.h"

namespace commd::daemon {
namespace {

/// What the completion queue's thread runs when an operation is done. It must not block.
using Completion = std::function<void(bool ok)>;

/// gRPC orders a tag's making before its use, with locks that ThreadSanitizer cannot see. This it
/// can.
std::atomic<unsigned> tags_made = 0;

void* as_tag(Completion completion) {
  auto* tag = new Completion(std::move(completion));
  tags_made.fetch_add(1, std::memory_order_release);
  return tag;
}

}  // namespace

/// One worker's stream. The operations that are under way on it, and its thread, keep it alive.
class Leases::Stream : public std::enable_shared_from_this<Stream> {
 public:
  explicit Stream(Leases& owner) : counted_(&owner, [](Leases* all) { all->count_streams(-1); }) {
    owner.count_streams(1);
  }

  void await_call() {
    Leases& all = *counted_;
    all.service_.RequestAttach(&context_, &stream_, &all.queue_, &all.queue_,
                               as_tag([self = shared_from_this()](bool ok) {
                                 if (!ok) return;
                                 self->counted_->await_next();
                                 self->read();
                               }));
  }

 private:
  /// One is always under way or waiting to be taken, so the end of the stream is seen at once.
  void read() {
    stream_.Read(&incoming_, as_tag([self = shared_from_this()](bool ok) { self->on_read(ok); }));
  }

  void on_read(bool ok) {
    {
      const std::lock_guard lock(mutex_);
      has_incoming_ = ok;
      ended_ = !ok;
      arrived_.notify_all();
      if (std::exchange(working_, true)) return;
    }
    try {
      std::thread([self = shared_from_this()] { self->work(true); }).detach();
    } catch (const std::system_error&) {
      work(false);
    }
  }

  /// Empty if there is none yet and it may not `wait`. The next then gets a new thread.
  std::optional<v1::AttachRequest> take(bool wait) {
    std::unique_lock lock(mutex_);
    if (wait) arrived_.wait(lock, [&] { return has_incoming_ || ended_; });
    if (ended_) fail(ErrorCode::kAborted, "the worker went away");
    working_ = std::exchange(has_incoming_, false);
    if (!working_) return std::nullopt;
    v1::AttachRequest request = std::move(incoming_);
    read();
    return request;
  }

  void work(bool has_own_thread) {
    Admission& admission = counted_->admission_;
    bool cleanly = false;
    std::exception_ptr failure;
    try {
      if (!worker_) join(has_own_thread);
      while (!cleanly) {
        const std::optional<v1::AttachRequest> request = take(false);
        if (!request) return;
        cleanly = request->has_leave();
        if (!cleanly) admission.receive(*worker_, *request);
      }
    } catch (...) {
      failure = std::current_exception();
    }
    if (worker_) admission.depart(*worker_, cleanly);
    finish(failure);
  }

  void join(bool has_own_thread) {
    Leases& all = *counted_;
    const Connections::Peer peer = all.calls_.identify(context_);
    const v1::AttachRequest first = take(true).value_or(v1::AttachRequest());
    if (!first.has_join()) fail_invalid("an Attach stream must start with Join");
    if (!has_own_thread) fail(ErrorCode::kOutOfMemory, "the daemon cannot start another thread");
    const Allowance::Hold thread = all.calls_.hold_thread(peer);
    const std::weak_ptr weak = weak_from_this();
    worker_ = std::make_shared<Worker>(
        peer.caller, first.join(),
        [this, has_hung_up = peer.has_hung_up] { return ended_ || has_hung_up(); },
        [weak] {
          if (const auto self = weak.lock()) self->send({}, false);
        });
    send(all.admission_.join(worker_), false);
    const v1::AttachRequest second = take(true).value_or(v1::AttachRequest());
    if (!second.has_mapped()) fail_invalid("Mapped must come second");
    all.admission_.await_ready(worker_, second.mapped());
    v1::AttachResponse ready;
    ready.mutable_ready();
    send(ready, true);
  }

  /// Sends any `step` of the join. The member's outbox follows the one that `is_last`.
  void send(std::optional<v1::AttachResponse> step, bool is_last) {
    const std::lock_guard lock(mutex_);
    if (step) join_steps_.push_back(std::move(*step));
    has_joined_ = has_joined_ || is_last;
    write_next();
  }

  void finish(const std::exception_ptr& failure) {
    grpc::Status status;
    const std::lock_guard lock(mutex_);
    try {
      if (failure) std::rethrow_exception(failure);
    } catch (...) {
      status = counted_->calls_.refuse(context_, worker_ && worker_->may_try_again);
    }
    status_ = status;
    write_next();
  }

  /// gRPC takes one write at a time.
  void write_next() {
    if (writing_) return;
    std::optional<v1::AttachResponse> step;
    if (!join_steps_.empty()) {
      step = std::move(join_steps_.front());
      join_steps_.pop_front();
    } else if (has_joined_ && !status_) {
      step = worker_->outbox.pop({});
    }
    writing_ = step || status_;
    if (step) {
      stream_.Write(*step, as_tag([self = shared_from_this()](bool) {
        const std::lock_guard lock(self->mutex_);
        self->writing_ = false;
        self->write_next();
      }));
    } else if (status_) {
      stream_.Finish(*status_, as_tag([self = shared_from_this()](bool) {}));
    }
  }

  const std::shared_ptr<Leases> counted_;  // First, so that it counts until the call has gone.
  grpc::ServerContext context_;
  grpc::ServerAsyncReaderWriter<v1::AttachResponse, v1::AttachRequest> stream_{&context_};
  std::shared_ptr<Worker> worker_;

  std::mutex mutex_;
  std::condition_variable arrived_;
  v1::AttachRequest incoming_;
  bool has_incoming_ = false;
  std::atomic<bool> ended_ = false;
  bool working_ = false;  // It stays set once the lease is over.
  std::deque<v1::AttachResponse> join_steps_;
  bool has_joined_ = false;
  bool writing_ = false;  // Likewise.
  std::optional<grpc::Status> status_;
};

Leases::Leases(Service& service, grpc::ServerCompletionQueue& queue, Admission& admission,
               Calls& calls)
    : service_(service), queue_(queue), admission_(admission), calls_(calls) {
  await_next();
  thread_ = std::jthread([this] {
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
      std::ignore = tags_made.load(std::memory_order_acquire);
      (*std::unique_ptr<Completion>(static_cast<Completion*>(tag)))(ok);
    }
  });
}

Leases::~Leases() {
  std::unique_lock lock(mutex_);
  counted_.wait(lock, [&] { return streams_ == 0; });
  queue_.Shutdown();
}

void Leases::await_next() { std::make_shared<Stream>(*this)->await_call(); }

void Leases::count_streams(int more) {
  const std::lock_guard lock(mutex_);
  streams_ += more;
  counted_.notify_all();
}

}  // namespace commd::daemon
