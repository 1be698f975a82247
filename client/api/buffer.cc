#include "client/api/buffer_impl.h"

namespace commd {

using client::Rank;

Buffer::Buffer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Buffer::Buffer(Buffer&& other) noexcept = default;

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  const Buffer replaced(std::exchange(impl_, std::move(other.impl_)));
  return *this;
}

Buffer::~Buffer() {
  if (impl_ && !impl_->close()) [[maybe_unused]]
    const Impl* abandoned = impl_.release();
}

void Buffer::reject_call(void* stream) {
  impl_->with_rank([&](Rank& open) { open.reject_call(stream); });
}

std::shared_ptr<std::byte> Buffer::allocate(std::int64_t bytes) {
  return impl_->with_rank([&](Rank& open) { return open.allocate(bytes); });
}

void Buffer::check() const { impl_->with_rank(&Rank::check_steps); }

void Buffer::set_timeout(double timeout_s) {
  impl_->with_rank([&](const Rank& open) { open.set_timeout(timeout_s); });
}

void Buffer::resize(const NewSizes& sizes) {
  impl_->with_rank([&](Rank& open) { open.control().resize(sizes); });
}

void Buffer::suspend() {
  impl_->with_rank([](Rank& open) { open.control().suspend(); });
}
void Buffer::resume() {
  impl_->with_rank([](Rank& open) { open.control().resume(); });
}

std::vector<Stop> Buffer::reset(const ResetOptions& options) {
  return impl_->with_rank([&](Rank& open) { return open.control().reset(options); });
}

std::vector<Stop> Buffer::reset(const std::string& join_token) {
  return reset(ResetOptions{join_token});
}

std::vector<Stop> Buffer::stops() const { return impl_->with_rank(&Rank::stops); }

void Buffer::synchronize(void* stream) {
  // Leaving has waited for all of its work.
  if (impl_->is_open()) impl_->with_rank([&](Rank& open) { open.synchronize(stream); });
}

void Buffer::checkpoint_prepare() { impl_->checkpoint_prepare(); }
void Buffer::checkpoint_restore(const RestoreOptions& options) {
  impl_->checkpoint_restore(options);
}

void Buffer::close() noexcept {
  if (impl_) impl_->close();
}

const std::string& Buffer::name() const { return impl_->name; }
int Buffer::rank() const { return impl_->rank; }
int Buffer::device() const { return impl_->device; }
Launch Buffer::launch() const { return impl_->launch; }
bool Buffer::shares_gpu() const { return impl_->shares_gpu; }
double Buffer::join_timeout_s() const { return impl_->join_timeout_s; }

}  // namespace commd
