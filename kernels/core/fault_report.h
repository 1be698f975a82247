#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "commd/error.h"
#include "kernels/core/status_page.h"

namespace commd {

/// "all_reduce of 4 x 64 bfloat16"
std::string describe_call(Signature call);

/// How the call of the rank named `reporter` differs from that of `culprit`.
std::string describe_mismatch(Signature own, Signature other, const std::string& reporter,
                              const std::string& culprit);

/// Cuts it short if need be.
void write_note(StatusPage& status, std::string_view text);

/// The error that failed the buffer, if any has.
std::optional<Error> read_cause(const StatusPage& status);
/// The same, with the buffer's name.
std::optional<Error> read_fault(const StatusPage& status, std::string_view buffer);

/// That error's kind. kNone if there is none, or if the page holds garbage.
FaultKind fault_kind(const StatusPage& status);
RankSet fault_culprits(const StatusPage& status);
/// "rank_lost"
std::string_view name_of(FaultKind kind);

/// Words for a value of RankStatus::late.
std::string describe_lateness(const StatusPage& status, std::string_view buffer,
                              std::uint64_t late);

}  // namespace commd
