#include "client/control/mask_watch.h"

#include <fmt/core.h>
#include <sys/eventfd.h>

#include "client/process/log.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/names.h"

namespace commd::client {

void MaskWatch::look() {
  const std::lock_guard lock(mutex_);
  const RankMask rank_mask = memory_.status().rank_mask();
  const RankSet gone = rank_mask.masked_ranks() & ~std::exchange(known_, rank_mask.masked_ranks());
  if (gone == 0 || includes(known_, memory_.group.rank)) return;
  // The daemon may be asleep, with the others' posts before it.
  if (!memory_.is_inline()) eventfd_write(memory_.doorbell.fd().get(), 1);
  const RankSet unexpected = gone & ~expected_;
  unreported_ |= unexpected;
  if (unexpected != 0)
    log(name_, fmt::format("rank {} goes on without {}", memory_.group.rank,
                           name_ranks(unexpected, &memory_.status())));
}

void MaskWatch::expect(RankSet ranks) {
  look();
  const std::lock_guard lock(mutex_);
  expected_ = ranks;
}

std::optional<Error> MaskWatch::take_report() {
  look();
  const std::uint64_t spoiled = std::atomic_ref(memory_.own_status().spoiled).exchange(0);
  const std::lock_guard lock(mutex_);
  const RankSet gone = std::exchange(unreported_, 0);
  if (gone == 0 && spoiled == 0) return std::nullopt;
  const std::string cause =
      gone == 0 ? "a rank dropped out" : name_ranks(gone, &memory_.status()) + " dropped out";
  const std::string effect =
      spoiled == 0 ? "steps since the last check may lack its experts"
                   : fmt::format("that spoiled operation #{}, whose outputs are NaN", spoiled);
  return Error(ErrorCode::kSpoiled,
               fmt::format("buffer {}: {}; {}; it goes on with {}", quote(name_), cause, effect,
                           name_ranks(first_ranks(memory_.group.world_size) & ~known_)));
}

std::optional<Error> read_stop(const StatusPage& status, int rank, std::string_view buffer) {
  if (!status.has_masked(rank)) return read_fault(status, buffer);
  return Error(
      ErrorCode::kAborted,
      fmt::format("buffer {}: rank {} is no longer a member; to come back, call readmit() with "
                  "the members, or close it and join again",
                  quote(buffer), rank));
}

}  // namespace commd::client
