#include "commd/commd.h"

#include <mutex>
#include <shared_mutex>

#include "client/attachment.h"
#include "client/fork_safety.h"
#include "client/operands.h"
#include "client/watchdog.h"
#include "kernels/core/fail.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/text.h"

namespace commd {

class AllReduceBuffer::Impl {
 public:
  explicit Impl(const client::AttachParameters& parameters)
      : attachment_(std::make_unique<client::Attachment>(parameters)),
        name(parameters.name),
        spec(parameters.spec),
        rank(parameters.options.rank),
        device(parameters.backend == Backend::kHost ? kHostDevice : attachment_->memory->device),
        launch(attachment_->memory->is_inline() ? Launch::kInline : Launch::kDaemon) {
    watchdog_ = std::make_unique<client::Watchdog>(name, *attachment_->memory, attachment_->lease,
                                                   attachment_->settings.on_fault,
                                                   [this] { return release_slots(); });
  }

  /// Calls `use(attachment)` unless the buffer is closed or has failed.
  template <class Use>
  auto with_attachment(Use use) const {
    if (in_forked_child())
      fail(ErrorCode::kAborted, "buffer {} belongs to the process that this one was forked from",
           quote(name));
    const std::shared_lock lock(attachment_mutex_);
    if (!attachment_) fail(ErrorCode::kAborted, "buffer {} is closed", quote(name));
    throw_any_fault();
    return use(*attachment_);
  }

  template <class... Operands>
  void call(const CallOptions& options, const Operands&... operands) {
    with_launcher([&](client::Launcher& launcher) {
      AllReduceOp op;
      try {
        op = client::make_op({spec.dtype, device}, operands..., options);
      } catch (const Error& error) {
        launcher.reject(options.stream);
        throw blame(error);
      }
      try {
        launcher.run(op, options.stream);
      } catch (const Error& error) {
        // Some of it may have been enqueued, so this rank no longer knows where its peers are.
        attachment_->memory->status().report(Reporter::client(rank), {FaultKind::kLaunchFailed});
        launcher.close_gate();
        throw blame(error);
      }
      // A host operation has finished by now. A GPU's failure shows at a later call.
      if (device == kHostDevice) throw_any_fault();
    });
  }

  template <class Use>
  void with_launcher(Use use) {
    with_attachment([&](client::Attachment& attachment) {
      const std::lock_guard lock(launch_mutex_);
      use(*attachment.launcher);
    });
  }

  /// If this returns false, the buffer is still open and must not be destroyed.
  bool close() noexcept {
    // In a forked child the threads do not exist, and the lease is the parent's.
    if (in_forked_child()) return false;
    const std::unique_lock lock(attachment_mutex_);
    if (!attachment_) return true;
    try {
      if (!attachment_->launcher->drain()) {
        client::log(fmt::format("buffer {} cannot be closed during graph capture, and stays open",
                                quote(name)));
        return false;
      }
      watchdog_.reset();
      attachment_->launcher.reset();
      attachment_->memory.reset();
      attachment_->lease.leave();
    } catch (const std::exception& error) {
      client::log(fmt::format("buffer {}: {}", quote(name), error.what()));
    }
    watchdog_.reset();
    attachment_.reset();
    return true;
  }

  [[nodiscard]] Error blame(const Error& error) const {
    return {error.code(), fmt::format("buffer {}: {}", quote(name), error.what())};
  }

 private:
  [[nodiscard]] bool in_forked_child() const { return client::fork_generation() != generation_; }

  void throw_any_fault() const {
    if (const auto fault = read_fault(attachment_->memory->status(), name)) throw Error(*fault);
  }

  /// Gives back a destroyed buffer's slots. The gate stays, for graphs that are still replayed, and
  /// so does the arena, whose tensors may be anywhere. The watchdog calls this, and must not wait
  /// for close(), which waits for it.
  bool release_slots() {
    const std::shared_lock attached(attachment_mutex_, std::try_to_lock);
    const std::unique_lock idle(launch_mutex_, std::try_to_lock);
    if (!attached || !idle) return false;
    const client::RankMemory& memory = *attachment_->memory;
    if (memory.is_inline() && attachment_->launcher->close_gate()) memory.slots->unmap_all();
    return true;
  }

  unsigned generation_ = client::fork_generation();
  mutable std::shared_mutex attachment_mutex_;
  std::mutex launch_mutex_;
  std::unique_ptr<client::Attachment> attachment_;
  std::unique_ptr<client::Watchdog> watchdog_;

 public:
  const std::string name;
  const AllReduceSpec spec;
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
  impl_->with_launcher([&](client::Launcher& launcher) { launcher.reject(stream); });
}

std::shared_ptr<std::byte> AllReduceBuffer::allocate(std::int64_t bytes) {
  return impl_->with_attachment([&](const client::Attachment& attachment) {
    try {
      return attachment.memory->arena->allocate(bytes);
    } catch (const Error& error) {
      throw impl_->blame(error);
    }
  });
}

void AllReduceBuffer::check() const {
  impl_->with_attachment([](const client::Attachment&) {});
}

void AllReduceBuffer::set_timeout(double timeout_s) {
  impl_->with_attachment([&](const client::Attachment& attachment) {
    store_shared(attachment.memory->status().ranks[rank()].timeout_ns,
                 client::to_nanoseconds("timeout", timeout_s));
  });
}

void AllReduceBuffer::close() noexcept {
  if (impl_) impl_->close();
}

const std::string& AllReduceBuffer::name() const { return impl_->name; }
const AllReduceSpec& AllReduceBuffer::spec() const { return impl_->spec; }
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

}  // namespace commd
