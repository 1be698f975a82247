// The commands that change a buffer in place.
#include <fmt/core.h>

#include "client/cli/call.h"
#include "client/cli/descriptions.h"
#include "client/control/buffer_control.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd::cli {
namespace {

void print_report(const v1::Buffer& buffer, const v1::ChangeReport& report, bool dry_run,
                  const char* done) {
  const std::string name = "buffer " + quote(buffer.key().name());
  if (!report.needed()) return fmt::print("{} needs no change\n", name);
  const char* tense = "";
  if (dry_run) tense = report.objections().empty() ? "would be " : "would not be ";
  fmt::print("{} {}{}: from {} to {} over all ranks\n", name, tense, done,
             human_bytes(report.bytes_before()), human_bytes(report.bytes_after()));
  for (const std::string& blocker : report.objections()) fmt::print("Refused: {}\n", blocker);
  if (dry_run && !report.workers().empty()) print_ranks(report.workers());
}

template <class Request, class Response>
void change(const Globals& globals,
            grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
            Request request, const ChangeFlags& flags, const char* done) {
  request.mutable_options()->set_force(flags.force);
  request.mutable_options()->set_dry_run(flags.dry_run);
  const Response response = call_and_print(
      globals, method, request,
      [&](const Response& reply) {
        print_report(reply.buffer(), reply.report(), flags.dry_run, done);
      },
      fmt::format("Waiting for buffer {} to be {}", quote(request.key().name()), done));
  if (!response.report().objections().empty()) fail(ErrorCode::kConflict, "it would be refused");
}

}  // namespace

void resize_buffer(const Globals& globals, const std::string& name, const NewSizes& sizes,
                   const ChangeFlags& flags) {
  v1::ResizeBufferRequest request = client::resize_request(sizes);
  if (request.ByteSizeLong() == 0) {
    fail_invalid(
        "give --max-tokens, --hidden, --dtype or --arena-bytes, or for MoE --num-experts, --top-k "
        "or --role");
  }
  request.MergeFrom(request_for<v1::ResizeBufferRequest>(globals, name));
  change(globals, &Stub::ResizeBuffer, request, flags, "resized");
}

void suspend_buffer(const Globals& globals, const std::string& name, const ChangeFlags& flags) {
  change(globals, &Stub::SuspendBuffer, request_for<v1::SuspendBufferRequest>(globals, name), flags,
         "suspended");
}

void resume_buffer(const Globals& globals, const std::string& name, const ChangeFlags& flags) {
  change(globals, &Stub::ResumeBuffer, request_for<v1::ResumeBufferRequest>(globals, name), flags,
         "resumed");
}

void admit_ranks(const Globals& globals, const std::string& name, const std::vector<int>& ranks,
                 const ChangeFlags& flags) {
  auto request = request_for<v1::ChangeMembersRequest>(globals, name);
  request.mutable_add()->Add(ranks.begin(), ranks.end());
  change(globals, &Stub::ChangeMembers, request, flags, "widened");
}

void mask_ranks(const Globals& globals, const std::string& name, const std::vector<int>& ranks) {
  auto request = request_for<v1::MaskRanksRequest>(globals, name);
  request.mutable_ranks()->Add(ranks.begin(), ranks.end());
  call_and_print(globals, &Stub::MaskRanks, request, [&](const v1::MaskRanksResponse& reply) {
    fmt::print("buffer {} goes on with {}\n", quote(name), members_of(reply.buffer()));
  });
}

void reset_buffer(const Globals& globals, const std::string& name, const std::string& token,
                  const ChangeFlags& flags) {
  auto request = request_for<v1::ResetBufferRequest>(globals, name);
  request.set_join_token(token);
  change(globals, &Stub::ResetBuffer, request, flags, "reset");
}

}  // namespace commd::cli
