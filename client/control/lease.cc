#include "client/control/lease.h"

#include "kernels/base/fail.h"
#include "kernels/base/interruption.h"
#include "kernels/base/text.h"

namespace commd::client {

Lease::Lease(const std::string& socket_path)
    : connection_(socket_path),
      stream_(connection_.stub().Attach(&context_)),
      reader_([this] { read(); }) {}

Lease::~Lease() { context_.TryCancel(); }

void Lease::read() {
  for (v1::AttachResponse answer; stream_->Read(&answer); news_.notify()) {
    const std::lock_guard lock(mutex_);
    answers_.push_back(answer);
  }
  const std::lock_guard lock(mutex_);
  status_ = stream_->Finish();
  news_.notify();
}

/// A write must not overlap Finish. It does not block: a lease sends only small answers to what the
/// daemon asks.
void Lease::send(const v1::AttachRequest& request) {
  const std::lock_guard lock(mutex_);
  if (!status_) stream_->Write(request);
}

/// gRPC hears of a hang-up through a single edge-triggered event. Should that be lost, the read
/// would never end. So this watches the socket too, and gives gRPC a moment for the last words.
std::optional<v1::AttachResponse> Lease::receive(Clock::time_point deadline,
                                                 const std::stop_token& stop) {
  using std::chrono::milliseconds;
  constexpr milliseconds kLastWords{250};
  while (true) {
    if (const std::lock_guard lock(mutex_); !answers_.empty()) {
      v1::AttachResponse answer = std::move(answers_.front());
      answers_.pop_front();
      return answer;
    }
    const Clock::time_point now = Clock::now();
    if (ended() || stop.stop_requested() || now >= deadline) return std::nullopt;
    if (last_words_until_ && now >= *last_words_until_) context_.TryCancel();
    const milliseconds nap = std::min<milliseconds>(
        std::chrono::ceil<milliseconds>(deadline - now),
        last_words_until_ ? kLastWords : milliseconds(std::chrono::hours(1)));
    const pollfd hang_up{last_words_until_ ? -1 : connection_.socket(), POLLRDHUP, 0};
    if (news_.wait({hang_up}, nap, stop)) last_words_until_ = Clock::now() + kLastWords;
  }
}

v1::AttachResponse Lease::exchange(const v1::AttachRequest& request, Clock::time_point deadline) {
  send(request);
  while (!ended()) {
    // Read first, so that time spent stopped does not count against an answer that has come.
    const bool overdue = Clock::now() > deadline;
    if (auto answer = receive(Clock::now() + Interruption::kInterval)) return std::move(*answer);
    if (overdue)
      fail(ErrorCode::kUnavailable, "the daemon at {} stopped answering",
           quote(connection_.socket_path()));
    Interruption::check();
  }
  connection_.check(status_.value_or(grpc::Status::CANCELLED), context_);
  throw DaemonAway("the daemon ended the lease");
}

void Lease::leave() {
  constexpr std::chrono::seconds kTimeout{5};
  v1::AttachRequest request;
  request.mutable_leave();
  send(request);
  const Clock::time_point deadline = Clock::now() + kTimeout;
  do {
    receive(Clock::now() + Interruption::kInterval);
  } while (!ended() && Clock::now() < deadline && !Interruption::is_requested());
}

bool Lease::ended() {
  const std::lock_guard lock(mutex_);
  return status_ && answers_.empty();
}

}  // namespace commd::client
