#include "commd/commd.h"

#include <mutex>
#include <shared_mutex>

#include "client/fork_safety.h"
#include "client/rank.h"
#include "kernels/core/fail.h"
#include "kernels/core/text.h"

namespace commd {

using client::Rank;

namespace {

/// The buffer that this thread is inside. JoinOptions::while_waiting may try to use it again, as a
/// Python signal handler does, and would wait for its own locks.
thread_local const void* in_call = nullptr;

class InCall {
 public:
  explicit InCall(const void* buffer) : outer_(std::exchange(in_call, buffer)) {}
  ~InCall() { in_call = outer_; }
  InCall(const InCall&) = delete;
  InCall& operator=(const InCall&) = delete;

 private:
  const void* outer_;
};

}  // namespace

/// A Rank, until it is closed.
class AllReduceBuffer::Impl {
 public:
  explicit Impl(const client::AttachParameters& parameters)
      : open_(std::make_unique<Rank>(parameters)),
        last_spec_(parameters.spec),
        name(parameters.name),
        rank(parameters.options.rank),
        device(open_->device()),
        launch(open_->launch()) {}

  /// Calls `use(rank)` unless the buffer is closed.
  template <class Use>
  auto with_rank(Use use) const {
    if (in_forked_child())
      fail(ErrorCode::kAborted, "buffer {} belongs to the process that this one was forked from",
           quote(name));
    if (in_call == this)
      fail(ErrorCode::kConflict, "buffer {} cannot be used while one of its calls is waiting",
           quote(name));
    const std::shared_lock lock(mutex_);
    const InCall marked(this);
    if (!open_) fail(ErrorCode::kAborted, "buffer {} is closed", quote(name));
    return std::invoke(use, *open_);
  }

  template <class... Operands>
  void call(const CallOptions& options, const Operands&... operands) const {
    with_rank([&](Rank& open) {
      open.call(options.stream, [&](client::Expected expected) {
        return client::make_op(expected, operands..., options);
      });
    });
  }

  [[nodiscard]] AllReduceSpec spec() const {
    if (in_forked_child()) return last_spec_;
    if (in_call == this) return open_->spec();
    const std::shared_lock lock(mutex_);
    return open_ ? open_->spec() : last_spec_;
  }

  /// If this returns false, the buffer is still open and must not be destroyed.
  bool close() noexcept {
    // In a forked child the threads do not exist, and the lease is the parent's.
    if (in_forked_child()) return false;
    if (in_call == this) {
      client::log(name, "it cannot be closed while one of its calls is waiting, and stays open");
      return false;
    }
    const std::unique_lock lock(mutex_);
    if (!open_) return true;
    try {
      if (!open_->drain()) {
        client::log(name, "it cannot be closed during graph capture, and stays open");
        return false;
      }
      last_spec_ = open_->spec();
      open_->leave();
    } catch (const std::exception& error) {
      client::log(name, error.what());
    }
    open_.reset();
    return true;
  }

 private:
  [[nodiscard]] bool in_forked_child() const { return client::fork_generation() != generation_; }

  unsigned generation_ = client::fork_generation();
  mutable std::shared_mutex mutex_;
  std::unique_ptr<Rank> open_;
  AllReduceSpec last_spec_;

 public:
  const std::string name;
  const int rank;
  const int device;
  const Launch launch;
};

AllReduceBuffer::AllReduceBuffer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
AllReduceBuffer::AllReduceBuffer(AllReduceBuffer&& other) noexcept = default;

AllReduceBuffer& AllReduceBuffer::operator=(AllReduceBuffer&& other) noexcept {
  const AllReduceBuffer replaced(std::exchange(impl_, std::move(other.impl_)));
  return *this;
}

AllReduceBuffer::~AllReduceBuffer() {
  if (impl_ && !impl_->close()) [[maybe_unused]]
    const Impl* abandoned = impl_.release();
}

void AllReduceBuffer::all_reduce(const Tensor& input, const Tensor& out,
                                 const CallOptions& options) {
  impl_->call(options, input, out);
}

void AllReduceBuffer::all_reduce_rmsnorm(const RmsNormOperands& operands,
                                         const CallOptions& options) {
  impl_->call(options, operands);
}

void AllReduceBuffer::reject_call(void* stream) {
  impl_->with_rank([&](Rank& open) { open.reject_call(stream); });
}

std::shared_ptr<std::byte> AllReduceBuffer::allocate(std::int64_t bytes) {
  return impl_->with_rank([&](Rank& open) { return open.allocate(bytes); });
}

void AllReduceBuffer::check() const { impl_->with_rank(&Rank::check); }

void AllReduceBuffer::set_timeout(double timeout_s) {
  impl_->with_rank([&](const Rank& open) { open.set_timeout(timeout_s); });
}

void AllReduceBuffer::resize(const NewSizes& sizes) {
  impl_->with_rank([&](Rank& open) { open.resize(sizes); });
}

void AllReduceBuffer::suspend() { impl_->with_rank(&Rank::suspend); }
void AllReduceBuffer::resume() { impl_->with_rank(&Rank::resume); }
void AllReduceBuffer::reset() { impl_->with_rank(&Rank::reset); }

void AllReduceBuffer::close() noexcept {
  if (impl_) impl_->close();
}

const std::string& AllReduceBuffer::name() const { return impl_->name; }
AllReduceSpec AllReduceBuffer::spec() const { return impl_->spec(); }
int AllReduceBuffer::rank() const { return impl_->rank; }
int AllReduceBuffer::device() const { return impl_->device; }
Launch AllReduceBuffer::launch() const { return impl_->launch; }

Client::Client(ClientOptions options) : options_(client::with_defaults(std::move(options))) {
  const client::Connection connection(options_.socket);
  if (connection.call(&client::Connection::Stub::ListDevices).backend() == v1::BACKEND_CUDA)
    backend_ = Backend::kCuda;
}

AllReduceBuffer Client::all_reduce_buffer(const std::string& name, const AllReduceSpec& spec,
                                          const JoinOptions& options) const {
  const client::AttachParameters parameters{options_, backend_, name, spec, options};
  return AllReduceBuffer(std::make_unique<AllReduceBuffer::Impl>(parameters));
}

bool Client::destroy(const std::string& name, bool force) const {
  v1::DestroyBufferRequest request;
  request.mutable_key()->set_namespace_(options_.name_space);
  request.mutable_key()->set_name(name);
  request.set_force(force);
  return client::Connection(options_.socket)
      .call(&client::Connection::Stub::DestroyBuffer, request)
      .existed();
}

}  // namespace commd
