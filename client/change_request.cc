#include "client/change_request.h"

#include <future>
#include <thread>

#include "client/connection.h"
#include "kernels/core/fail.h"
#include "proto/convert.h"

namespace commd::client {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Stub = Connection::Stub;

template <class Request, class Response>
void ask(const Requester& requester,
         grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
         Request request = {}) {
  const Clock::time_point deadline = Clock::now() + requester.timeout;
  *request.mutable_key() = requester.key;
  v1::ChangeOptions::Participant participant;
  participant.set_group_id(requester.group_id);
  participant.set_rank(requester.rank);
  while (true) {
    requester.while_waiting();
    const auto left =
        std::max(std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()), 1ms);
    participant.set_timeout_ms(left.count());
    if constexpr (requires { request.options(); })
      *request.mutable_options()->mutable_participant() = participant;
    std::optional<Error> problem;
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + left + Connection::kPatience<Request>);
    std::future<void> answered = std::async(std::launch::async, [&] {
      try {
        const Connection connection(requester.socket);
        Response response;
        connection.check((connection.stub().*method)(&context, request, &response), context);
      } catch (const Error& error) {
        problem = error;
      }
    });
    try {
      while (answered.wait_for(100ms) != std::future_status::ready) requester.while_waiting();
    } catch (...) {
      context.TryCancel();
      throw;
    }
    if (!problem) return;
    // There is no daemon, or this rank is not back with it yet.
    const bool between_daemons =
        problem->code() == ErrorCode::kUnavailable || problem->code() == ErrorCode::kNotFound;
    if (!between_daemons || Clock::now() >= deadline) throw Error(*problem);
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

void request_reset(const Requester& requester, const std::string& join_token) {
  v1::ResetBufferRequest request;
  request.set_join_token(join_token);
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
