#include <fmt/chrono.h>

#include <cstdio>

#include "client/cli/call.h"
#include "client/cli/descriptions.h"
#include "kernels/core/fail.h"
#include "kernels/core/text.h"

namespace commd::cli {
namespace {

/// Rows are printed as they come, so the columns cannot fit themselves to them.
void print_event(const std::string& time, const Row& row, const std::string& note) {
  fmt::print("{:8}  {:10}  {:12}  {:10}  {:6}  {:8}  {:11}  {}{}\n", time, row.at(0), row.at(1),
             row.at(2), row.at(3), row.at(4), row.at(5), row.at(6), note);
}

std::string note_on(const v1::Buffer& buffer) {
  RankSet late = 0;
  RankSet waiting = 0;
  for (const v1::Rank& rank : buffer.ranks()) {
    late |= rank.late() ? only(rank.rank()) : 0;
    waiting |= rank.awaiting_reset() ? only(rank.rank()) : 0;
  }
  if (waiting != 0) return "; awaiting reset: " + name_ranks(waiting);
  if (!buffer.fault().empty()) return "; " + buffer.fault();
  return late == 0 ? "" : "; late: " + name_ranks(late);
}

}  // namespace

void watch_buffers(const Globals& globals, const std::string& name, bool all_namespaces) {
  v1::WatchBuffersRequest request;
  request.set_name(name);
  if (!all_namespaces) request.set_namespace_(globals.client.name_space);
  const Connection connection(globals.client.socket);
  grpc::ClientContext context;
  const auto stream = connection.stub().WatchBuffers(&context, request);
  stream->WaitForInitialMetadata();
  if (!globals.json) print_event("TIME", buffer_header(), "");
  for (v1::WatchBuffersResponse event; std::fflush(stdout) == 0 && stream->Read(&event);) {
    if (globals.json) {
      print_json(event, false);
      continue;
    }
    Row row = buffer_row(event.buffer());
    if (event.removed()) row.at(2) = "removed";
    print_event(fmt::format("{:%H:%M:%S}", fmt::localtime(std::time(nullptr))), row,
                note_on(event.buffer()));
  }
  if (std::ferror(stdout) != 0) fail_errno("write the output");
  connection.check(stream->Finish());
}

}  // namespace commd::cli
