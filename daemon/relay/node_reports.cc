#include "daemon/relay/node_reports.h"

#include "kernels/base/fail.h"
#include "kernels/core/names.h"

namespace commd::daemon {

v1::Failure to_failure(const Error& error, std::uint64_t operation) {
  v1::Failure failure;
  failure.set_code(static_cast<std::uint32_t>(error.code()));
  failure.set_text(std::string(error.what()).substr(0, StatusPage::kNoteBytes));
  failure.set_operation(operation);
  return failure;
}

Error from_failure(const v1::Failure& failure) {
  return {to_error_code(failure.code()), plain(failure.text())};
}

std::string name_node(int node, int ranks) {
  return fmt::format("node {} ({})", node, name_ranks(first_ranks(ranks), node * ranks));
}

v1::Failure loss_of(int node, int ranks, std::string_view trouble) {
  return to_failure(
      {ErrorCode::kUnavailable, fmt::format("{} {}; reset the buffer with a fresh join token",
                                            name_node(node, ranks), trouble)});
}

std::optional<int> find_absent(const v1::NodesView& view) {
  const auto absent = std::ranges::find(view.nodes(), "", &v1::NodeReport::terms);
  if (absent == view.nodes().end()) return std::nullopt;
  return absent - view.nodes().begin();
}

}  // namespace commd::daemon
