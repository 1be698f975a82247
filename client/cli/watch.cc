#include <fmt/core.h>

#include <cstdio>

#include "client/cli/call.h"
#include "client/cli/descriptions.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "proto/convert.h"

namespace commd::cli {
namespace {

/// Rows are printed as they come, so the columns fit the buffers that there are now, and any state.
std::vector<std::size_t> first_widths(const Connection& connection,
                                      const v1::WatchBuffersRequest& filter, bool all_namespaces) {
  v1::ListBuffersRequest request;
  request.set_namespace_(filter.namespace_());
  v1::ListBuffersResponse listing = connection.call(&Stub::ListBuffers, request);
  v1::Buffer& next = *listing.add_buffers();
  next.mutable_key()->set_name(filter.name().empty() ? "a typical name" : filter.name());
  *next.mutable_spec() = to_proto(1, Shape{}, std::nullopt);
  next.set_state(v1::BUFFER_STATE_RECOVERING);
  std::vector<std::size_t> widths;
  for (const v1::Buffer& buffer : listing.buffers()) {
    if (filter.name().empty() || buffer.key().name() == filter.name())
      format_row(buffer_row(buffer, all_namespaces), widths);
  }
  return widths;
}

std::string note_on(const v1::Buffer& buffer) {
  const std::string late = name_ranks_where(buffer, &v1::Rank::late);
  const std::string waiting = name_ranks_where(buffer, &v1::Rank::awaiting_reset);
  if (!waiting.empty()) return "; awaiting reset: " + waiting;
  if (!buffer.fault().empty()) return "; " + buffer.fault();
  return late.empty() ? "" : "; late: " + late;
}

}  // namespace

void watch_buffers(const Globals& globals, const std::string& name, bool all_namespaces) {
  v1::WatchBuffersRequest request;
  request.set_name(name);
  if (!all_namespaces) request.set_namespace_(globals.client.name_space);
  const Connection connection(globals.client.socket);
  std::vector<std::size_t> widths = first_widths(connection, request, all_namespaces);
  const auto print_event = [&](const std::string& time, const Row& row) {
    fmt::print("{:8}  {}", time, format_row(row, widths));
  };
  grpc::ClientContext context;
  const auto stream = connection.stub().WatchBuffers(&context, request);
  stream->WaitForInitialMetadata();
  if (!globals.json) print_event("TIME", buffer_header(all_namespaces));
  for (v1::WatchBuffersResponse event; std::fflush(stdout) == 0 && stream->Read(&event);) {
    if (globals.json) {
      print_json(event, false);
      continue;
    }
    Row row = buffer_row(event.buffer(), all_namespaces, event.removed());
    row.back() += note_on(event.buffer());
    print_event(time_of_day(), row);
  }
  if (std::ferror(stdout) != 0) fail_errno("write the output");
  connection.check(stream->Finish(), context);
}

}  // namespace commd::cli
