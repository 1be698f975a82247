#include "client/control/change_request.h"

#include <thread>

#include "client/control/connection.h"
#include "kernels/base/clock.h"
#include "kernels/base/fail.h"
#include "kernels/base/interruption.h"
#include "kernels/base/text.h"
#include "proto/convert.h"

namespace commd::client {
namespace {

using namespace std::chrono_literals;
using Stub = Connection::Stub;

template <class Request, class Response>
void ask(const Requester& requester,
         grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
         Request request = {}) {
  const Clock::time_point deadline = Clock::now() + requester.timeout;
  *request.mutable_key() = requester.key;
  v1::ChangeOptions::Participant participant = requester.participant;
  while (true) {
    requester.before_try();
    const auto left =
        std::max(std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()), 1ms);
    participant.set_timeout_ms(left.count());
    if constexpr (requires { request.options(); })
      *request.mutable_options()->mutable_participant() = participant;
    try {
      Connection(requester.socket).call(method, request, left + Connection::kTimeout<Request>);
      return;
    } catch (const Error& error) {
      // There is no daemon, or this rank is not back with it yet.
      const bool between_daemons =
          error.code() == ErrorCode::kUnavailable || error.code() == ErrorCode::kNotFound;
      if (!between_daemons || Clock::now() >= deadline) throw;
    }
    Interruption::check();
    std::this_thread::sleep_for(20ms);
  }
}

}  // namespace

void request_resize(const Requester& requester, const NewSizes& sizes, bool grow_only) {
  v1::ResizeBufferRequest request;
  if (sizes.max_tokens) request.set_max_tokens(*sizes.max_tokens);
  if (sizes.hidden) request.set_hidden(*sizes.hidden);
  if (sizes.dtype) request.set_dtype(to_proto(*sizes.dtype));
  if (sizes.arena_bytes) request.set_arena_bytes(*sizes.arena_bytes);
  if (sizes.num_experts) request.set_num_experts(*sizes.num_experts);
  if (sizes.top_k) request.set_top_k(*sizes.top_k);
  if (sizes.role) request.set_role(to_proto(*sizes.role));
  request.set_grow_only(grow_only);
  ask(requester, &Stub::ResizeBuffer, request);
}

void request_suspend(const Requester& requester) { ask(requester, &Stub::SuspendBuffer); }
void request_resume(const Requester& requester) { ask(requester, &Stub::ResumeBuffer); }

void request_reset(const Requester& requester, const ResetOptions& options) {
  v1::ResetBufferRequest request;
  request.set_join_token(options.join_token);
  request.set_group_token(plain(options.group_token));
  ask(requester, &Stub::ResetBuffer, request);
}

void request_members(const Requester& requester, std::span<const int> add,
                     std::span<const int> remove) {
  v1::ChangeMembersRequest request;
  request.mutable_add()->Add(add.begin(), add.end());
  request.mutable_remove()->Add(remove.begin(), remove.end());
  ask(requester, &Stub::ChangeMembers, request);
}

void request_mask(const Requester& requester, std::span<const int> ranks) {
  v1::MaskRanksRequest request;
  request.mutable_ranks()->Add(ranks.begin(), ranks.end());
  ask(requester, &Stub::MaskRanks, request);
}

}  // namespace commd::client
