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

/// A write must not overlap Finish. It does not block: a lease sends only small answers to what the
/// daemon asks.
void Lease::send(const v1::AttachRequest& request) {
  const std::lock_guard lock(mutex_);
  if (!status_) stream_->Write(request);
}

std::optional<v1::AttachResponse> Lease::receive(Clock::time_point deadline,
                                                 const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kLookInterval{250};
  const auto has_news = [&] { return !answers_.empty() || status_; };
  std::unique_lock lock(mutex_);
  while (!changed_.wait_until(lock, stop, std::min(deadline, Clock::now() + kLookInterval),
                              has_news)) {
    // gRPC hears of a hang-up through a single edge-triggered event. Should that be lost, the read
    // would never end. It gets one interval in which to deliver the daemon's last words.
    if (std::exchange(hung_up_, connection_.has_hung_up())) context_.TryCancel();
    if (stop.stop_requested() || Clock::now() >= deadline) break;
  }
  if (answers_.empty()) return std::nullopt;
  v1::AttachResponse answer = std::move(answers_.front());
  answers_.pop_front();
  return answer;
}

v1::AttachResponse Lease::exchange(const v1::AttachRequest& request, Clock::time_point deadline,
                                   const std::function<void()>& while_waiting) {
  constexpr std::chrono::milliseconds kInterval{100};
  send(request);
  while (!ended()) {
    // Read first, so that time spent stopped does not count against an answer that has come.
    const bool overdue = Clock::now() > deadline;
    if (auto answer = receive(Clock::now() + kInterval)) return std::move(*answer);
    if (overdue)
      fail(ErrorCode::kUnavailable, "the daemon at {} stopped answering",
           quote(connection_.socket_path()));
    if (while_waiting) while_waiting();
  }
  connection_.check(status_.value_or(grpc::Status::CANCELLED), context_);
  fail(ErrorCode::kUnavailable, "the daemon ended the lease");
}

void Lease::leave() {
  constexpr std::chrono::seconds kPatience{5};
  v1::AttachRequest request;
  request.mutable_leave();
  send(request);
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kPatience, [&] { return status_.has_value(); });
}

bool Lease::ended() {
  const std::lock_guard lock(mutex_);
  return status_ && answers_.empty();
}

}  // namespace commd::client
