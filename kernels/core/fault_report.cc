#include "kernels/core/fault_report.h"

#include <fmt/core.h>

#include <array>
#include <bit>

#include "kernels/base/fail.h"
#include "kernels/core/names.h"
#include "kernels/core/wait_checks.h"

namespace commd {
namespace {

std::string read_note(const StatusPage& status) {
  std::string text;
  for (const char& letter : status.note) text += load_sys(letter);
  return plain(text.substr(0, text.find('\0')));
}

std::string describe_missing(RankSet missing, std::uint64_t operation, const StatusPage& status) {
  if (std::string note = read_note(status); missing == 0 && !note.empty()) return note;
  if (missing == 0)
    return "every rank began it, so a process, a GPU or the daemon has stalled or gone";
  return fmt::format("{} {} still at #{}", name_ranks(missing, &status),
                     std::popcount(missing) == 1 ? "is" : "are", operation - 1);
}

Error describe(const Fault& fault, int reporter, const StatusPage& status) {
  std::string call(name_of(fault.own.kind()));
  if (fault.own.kind() != OpKind::kCountTokens) call += fmt::format(" #{}", fault.operation);
  const std::string culprits = name_ranks(fault.culprits, &status);
  const auto first = static_cast<std::int64_t>(fault.other.shape);
  const auto second = static_cast<std::int64_t>(fault.other.call);
  const auto refused = [&](const std::string& why) -> Error {
    return {ErrorCode::kInvalidArgument, fmt::format("{} failed: {}", call, why)};
  };
  switch (fault.kind) {
    case FaultKind::kTimeout:
      return {ErrorCode::kTimeout,
              fmt::format("{} timed out after {:g} s; {}", call,
                          static_cast<double>(fault.timeout_ns) / 1e9,
                          describe_missing(fault.culprits, fault.operation, status))};
    case FaultKind::kMismatch: {
      const std::string own = name_ranks(only(reporter % kMaxRanks), &status);
      return {ErrorCode::kMismatch,
              fmt::format("ranks disagree at #{}: {}", fault.operation,
                          describe_mismatch(fault.own, fault.other, own, culprits))};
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
      return {ErrorCode::kUnavailable,
              "the daemon that launches its operations has gone, and its successor could not go on "
              "from there"};
    case FaultKind::kBadPost:
      return {
          ErrorCode::kInvalidArgument,
          fmt::format("{} posted a descriptor that is not valid; see the daemon's log", culprits)};
    case FaultKind::kLaunchFailed:
      return {ErrorCode::kInternal, "a launch failed; see the logs of the workers and the daemon"};
    case FaultKind::kSuspended:
      return {ErrorCode::kConflict,
              fault.culprits == 0
                  ? "it was shrunk or suspended by force in mid-traffic; reset it"
                  : fmt::format("{} replayed {} while it was suspended; resume and reset it",
                                culprits, call)};
    case FaultKind::kOutgrown:
      return {ErrorCode::kConflict,
              fmt::format("{} replayed {}, which was captured before the buffer shrank; grow it or "
                          "capture again, and reset it",
                          culprits, describe_call(fault.own))};
    case FaultKind::kReset:
      return {ErrorCode::kAborted, "a reset was called off, or met its operations; reset it again"};
    case FaultKind::kBadExpert:
      return refused(
          fmt::format("token {} of {} has expert id {}, which is out of range for {} experts, or "
                      "which a placement table does not map to one",
                      first, culprits, second, fault.own.routing().experts));
    case FaultKind::kOtherChoice:
      return refused(fmt::format(
          "topk_idx of {} has expert id {} for token {}, where its dispatch had another", culprits,
          second, first));
    case FaultKind::kTooManyTokens:
      return refused(fmt::format("{} sent {} tokens to a rank that called with max_tokens {}",
                                 culprits, first, second));
    case FaultKind::kTooManyRows:
      return refused(
          fmt::format("{} received {} rows, but its outputs have {}", culprits, first, second));
    case FaultKind::kStaleHandle:
      return refused(
          std::popcount(fault.culprits) > 1
              ? fmt::format("{} passed handles of different dispatches, so one is stale", culprits)
              : fmt::format("the handle of {} is stale: its dispatch failed or has not run, or its "
                            "memory was reused",
                            culprits));
    case FaultKind::kOtherPayload:
      return {
          ErrorCode::kMismatch,
          fmt::format("ranks disagree at #{}: {} and {} dispatched rows, scales or extras of "
                      "different widths or dtypes",
                      fault.operation, name_ranks(only(reporter % kMaxRanks), &status), culprits)};
    case FaultKind::kUnpairedHook:
      return {ErrorCode::kConflict, fmt::format("{} failed: the sends and hooks of {} did not "
                                                "alternate; capture a hook along with its call",
                                                call, culprits)};
    case FaultKind::kBadOffer:
      return {ErrorCode::kInternal,
              fmt::format("{} failed: the control words from {} were overwritten", call, culprits)};
    case FaultKind::kBadRow:
      return refused(fmt::format(
          "the row_map of {} gives token {} row {}, which is neither one of its expert rows nor -1",
          culprits, first, second));
    case FaultKind::kOtherCounts:
      return {ErrorCode::kMismatch,
              fmt::format("ranks disagree at #{}: {} and {} called {} with different counts",
                          fault.operation, name_ranks(only(reporter % kMaxRanks), &status),
                          culprits, describe_call(fault.own))};
    case FaultKind::kOtherWeights:
      return {
          ErrorCode::kMismatch,
          fmt::format("ranks disagree at #{}: the expert weights of {} and {} differ in size or "
                      "in their place in the arena; allocate them first, in one order",
                      fault.operation, name_ranks(only(reporter % kMaxRanks), &status), culprits)};
    case FaultKind::kInterrupted:
      return {ErrorCode::kAborted,
              fmt::format("{} gave up a call that was waiting for its peers", culprits)};
    case FaultKind::kRankResets:
      return {ErrorCode::kAborted,
              fmt::format("{} failed: {} called reset() instead; every rank must", call, culprits)};
    case FaultKind::kMayBeBehind:
      return {ErrorCode::kAborted,
              fmt::format("{} replayed {} after an operator's reset, and may be behind its peers; "
                          "start all ranks from one step, and reset it",
                          culprits, call)};
    case FaultKind::kTooManyRefusals:
      return {ErrorCode::kMismatch,
              fmt::format("{} had over {} more calls refused for bad arguments than {}",
                          name_ranks(only(reporter % kMaxRanks), &status), kMostRefusalsAhead,
                          culprits)};
    case FaultKind::kRelay:
      return {to_error_code(first), read_note(status)};
    case FaultKind::kNone:
    case FaultKind::kMasked:
      break;
  }
  return {ErrorCode::kInternal, "its status page was overwritten"};
}

Fault fault_of(const StatusPage& status, std::uint32_t abort) {
  Fault fault;
  if (abort != 0 && abort <= Reporter::kCount) copy_fault(fault, status.faults[abort - 1]);
  return fault.kind <= kLastFaultKind ? fault : Fault{};
}

}  // namespace

FaultKind fault_kind(const StatusPage& status) {
  return fault_of(status, load_sys(status.abort)).kind;
}

RankSet fault_culprits(const StatusPage& status) {
  return fault_of(status, load_sys(status.abort)).culprits;
}

std::string_view name_of(FaultKind kind) {
  constexpr std::array kNames{
      "overwritten",       "timeout",      "mismatch",      "rejected",
      "rank_left",         "rank_lost",    "overlap",       "destroyed",
      "daemon_lost",       "bad_post",     "launch_failed", "suspended",
      "outgrown",          "reset",        "bad_expert",    "too_many_tokens",
      "too_many_rows",     "stale_handle", "other_payload", "unpaired_hook",
      "bad_offer",         "bad_row",      "other_counts",  "other_choice",
      "other_weights",     "interrupted",  "rank_resets",   "untold",
      "too_many_refusals", "relay"};
  static_assert(kNames.size() == static_cast<std::size_t>(kLastFaultKind) + 1);
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string describe_call(Signature call) {
  if (call.kind() == OpKind::kBarrier || call.kind() == OpKind::kMoeBarrier) return "barrier";
  if (is_moe(call.kind())) {
    const Routing routing = call.routing();
    if (call.kind() == OpKind::kPrefetch)
      return fmt::format("prefetch of {} of {} experts", call.hidden(), routing.experts);
    if (call.kind() == OpKind::kBalance)
      return fmt::format("balance of top {} of {} experts, with {} slots", routing.top_k,
                         routing.experts, call.hidden());
    std::string text = fmt::format("{} {} of top {} of {} experts", name_of(routing.layout),
                                   name_of(call.kind()), routing.top_k, routing.experts);
    if (call.kind() != OpKind::kCountRows)
      text += fmt::format(", rows of {} {}", call.hidden(), name_of(call.dtype()));
    if (routing.quantisation != Quantisation::kNone)
      text += fmt::format(" as {}", name_of(routing.quantisation));
    if (routing.weighting != Weighting::kNone)
      text += routing.weighting == Weighting::kGiven ? ", with weights"
                                                     : ", with the dispatched weights";
    return text;
  }
  std::string text(name_of(call.kind()));
  text += fmt::format(" of {} x {} {}", call.tokens(), call.hidden(), name_of(call.dtype()));
  if (is_split(call.kind())) text += " in all";
  const Stages stages = call.stages();
  if (stages.finalize) text += ", from expert rows";
  if (stages.post_norm) text += ", with a post norm";
  if (stages.scaled) text += ", with scales";
  if (stages.next_norm) text += ", with a next norm";
  if (stages.quantisation != NormQuantisation::kNone)
    text += fmt::format(", to {}", name_of(stages.quantisation));
  return text;
}

std::string describe_mismatch(Signature own, Signature other, const std::string& reporter,
                              const std::string& culprit) {
  const auto ahead = static_cast<std::int8_t>(other.rejections() - own.rejections());
  if (ahead != 0) {
    return fmt::format("{} had an earlier call refused for bad arguments and {} did not",
                       ahead > 0 ? culprit : reporter, ahead > 0 ? reporter : culprit);
  }
  const std::string call = describe_call(own);
  if (call != describe_call(other))
    return fmt::format("{} called {} but {} called {}", reporter, call, culprit,
                       describe_call(other));
  const char* difference = "a different algorithm, SM budget or buffer size";
  if (is_split(own.kind())) difference = "different counts or SM budgets";
  if (is_moe(own.kind())) difference = "different payloads or SM budgets";
  return fmt::format("{} and {} called {} with {}", reporter, culprit, call, difference);
}

void write_note(StatusPage& status, std::string_view text) {
  for (std::size_t at = 0; at < sizeof status.note; ++at)
    store_sys(status.note[at], at < text.size() ? text[at] : '\0');
}

std::optional<Error> read_cause(const StatusPage& status) {
  const std::uint32_t abort = load_sys(status.abort);
  if (abort == 0) return std::nullopt;
  return describe(fault_of(status, abort), static_cast<int>((abort - 1) % Reporter::kCount),
                  status);
}

std::optional<Error> read_fault(const StatusPage& status, std::string_view buffer) {
  const std::optional<Error> cause = read_cause(status);
  if (!cause) return std::nullopt;
  return Error(cause->code(), fmt::format("buffer {}: {}", quote(buffer), cause->what()));
}

std::string describe_lateness(const StatusPage& status, std::string_view buffer,
                              std::uint64_t late) {
  const std::uint64_t operation = late >> 16;
  return fmt::format("buffer {}: operation #{} has waited {} s; {}", quote(buffer), operation,
                     kLateAfterNs / 1'000'000'000,
                     describe_missing(late & 0xFFFF, operation, status));
}

}  // namespace commd
