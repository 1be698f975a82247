#include "client/lease.h"

#include "kernels/core/fail.h"
#include "kernels/core/text.h"

namespace commd::client {

Lease::Lease(const std::string& socket_path)
    : connection_(socket_path),
      stream_(connection_.stub().Attach(&context_)),
      reader_([this] { read(); }) {}

Lease::~Lease() { context_.TryCancel(); }

void Lease::read() {
  for (v1::AttachResponse answer; stream_->Read(&answer); changed_.notify_all()) {
    const std::lock_guard lock(mutex_);
    answers_.push_back(answer);
  }
  const std::lock_guard lock(mutex_);
  status_ = stream_->Finish();
  changed_.notify_all();
}

/// The caller holds the mutex, since a write must not overlap Finish. It does not block: all that a
/// lease ever sends fits in the socket's buffer.
void Lease::send(const v1::AttachRequest& request) {
  if (!status_) stream_->Write(request);
}

v1::AttachResponse Lease::exchange(const v1::AttachRequest& request, Clock::time_point deadline,
                                   const std::function<void()>& while_waiting) {
  constexpr std::chrono::milliseconds kInterval{100};
  std::unique_lock lock(mutex_);
  send(request);
  while (!changed_.wait_for(lock, kInterval, [&] { return !answers_.empty() || status_; })) {
    if (Clock::now() > deadline) {
      fail(ErrorCode::kUnavailable, "the daemon at {} stopped answering",
           quote(connection_.socket_path()));
    }
    lock.unlock();
    if (while_waiting) while_waiting();
    lock.lock();
  }
  if (answers_.empty()) {
    connection_.check(status_.value_or(grpc::Status::CANCELLED));
    fail(ErrorCode::kAborted, "the daemon ended the lease");
  }
  v1::AttachResponse answer = std::move(answers_.front());
  answers_.pop_front();
  return answer;
}

void Lease::leave() {
  constexpr std::chrono::seconds kPatience{5};
  v1::AttachRequest request;
  request.mutable_leave();
  std::unique_lock lock(mutex_);
  send(request);
  changed_.wait_for(lock, kPatience, [&] { return status_.has_value(); });
}

bool Lease::ended() {
  const std::lock_guard lock(mutex_);
  return status_.has_value();
}

}  // namespace commd::client
