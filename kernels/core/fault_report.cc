#include "kernels/core/fault_report.h"

#include <fmt/core.h>

#include <bit>

#include "kernels/core/text.h"

namespace commd {
namespace {

std::string describe_call(Signature call) {
  return fmt::format("{} of {} x {} {}", name_of(call.kind()), call.tokens(), call.hidden(),
                     name_of(call.dtype()));
}

std::string describe_mismatch(const Fault& fault, const std::string& reporter,
                              const std::string& culprit) {
  const auto ahead = static_cast<std::int8_t>(fault.other.rejections() - fault.own.rejections());
  if (ahead != 0) {
    return fmt::format("{} had an earlier call refused for bad arguments and {} did not",
                       ahead > 0 ? culprit : reporter, ahead > 0 ? reporter : culprit);
  }
  const std::string own = describe_call(fault.own);
  const std::string other = describe_call(fault.other);
  if (own != other)
    return fmt::format("{} called {} but {} called {}", reporter, own, culprit, other);
  return fmt::format("{} and {} called {} with a different algorithm or SM budget", reporter,
                     culprit, own);
}

std::string describe_missing(RankSet missing, std::uint64_t operation, const StatusPage& status) {
  if (missing == 0) return "every rank began it, so a process, a GPU or the daemon has stalled";
  return fmt::format("{} {} still at #{}", name_ranks(missing, &status),
                     std::popcount(missing) == 1 ? "is" : "are", operation - 1);
}

Error describe(const Fault& fault, int reporter, const StatusPage& status) {
  const std::string call = fmt::format("{} #{}", name_of(fault.own.kind()), fault.operation);
  const std::string culprits = name_ranks(fault.culprits, &status);
  switch (fault.kind) {
    case FaultKind::kTimeout:
      return {ErrorCode::kTimeout,
              fmt::format("{} timed out after {:g} s; {}", call,
                          static_cast<double>(fault.timeout_ns) / 1e9,
                          describe_missing(fault.culprits, fault.operation, status))};
    case FaultKind::kMismatch: {
      // The daemon compares every rank with rank 0, and its index maps to 0.
      const std::string own = name_ranks(RankSet{1} << (reporter % kMaxRanks), &status);
      return {ErrorCode::kMismatch, fmt::format("ranks disagree at #{}: {}", fault.operation,
                                                describe_mismatch(fault, own, culprits))};
    }
    case FaultKind::kRejected:
      return {
          ErrorCode::kMismatch,
          fmt::format("{} failed: the call of {} was refused for bad arguments", call, culprits)};
    case FaultKind::kRankLeft:
      return {ErrorCode::kAborted, fmt::format("{} failed: {} closed the buffer", call, culprits)};
    case FaultKind::kRankLost:
      return {ErrorCode::kAborted, fmt::format("{} went away without closing it", culprits)};
    case FaultKind::kConcurrentUse:
      return {ErrorCode::kConflict,
              fmt::format("{} overlapped another operation of {}; order the streams or graphs "
                          "that use one buffer, or give each a buffer",
                          call, culprits)};
    case FaultKind::kDestroyed:
      return {ErrorCode::kAborted, "it was destroyed while in use"};
    case FaultKind::kDaemonLost:
      return {ErrorCode::kUnavailable, "the daemon that launches its operations has gone"};
    case FaultKind::kBadPost:
      return {
          ErrorCode::kInvalidArgument,
          fmt::format("{} posted a descriptor that is not valid; see the daemon's log", culprits)};
    case FaultKind::kLaunchFailed:
      return {ErrorCode::kInternal, "a launch failed; see the logs of the workers and the daemon"};
    case FaultKind::kNone:
      break;
  }
  return {ErrorCode::kInternal, "its status page was overwritten"};
}

}  // namespace

std::optional<Error> read_fault(const StatusPage& status, std::string_view buffer) {
  const std::uint32_t abort = load_shared(status.abort);
  if (abort == 0) return std::nullopt;
  const bool known = abort <= Reporter::kCount;
  const int reporter = known ? static_cast<int>(abort) - 1 : 0;
  const Error error = describe(known ? status.faults[reporter] : Fault{}, reporter, status);
  return Error(error.code(), fmt::format("buffer {}: {}", quote(buffer), error.what()));
}

std::string describe_lateness(const StatusPage& status, std::string_view buffer,
                              std::uint64_t late) {
  const std::uint64_t operation = late >> 16;
  return fmt::format("buffer {}: operation #{} has waited {} s; {}", quote(buffer), operation,
                     kLateAfterNs / 1'000'000'000,
                     describe_missing(late & 0xFFFF, operation, status));
}

}  // namespace commd
