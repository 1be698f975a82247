#pragma once

#include <cstdint>

#include "kernels/core/signature.h"

namespace commd {

/// A rank's latest operations, for traces, the metrics and the account that a reset gives. No
/// result depends on it, so it is written without fences, and a reader may find an entry that is
/// half new.
struct OpHistory {
  /// Several decode steps, and more than an engine makes between two looks of the daemon's.
  static constexpr int kLength = 1024;

  struct Entry {
    std::uint64_t operation;
    Signature signature;
    std::uint64_t begin_ns;  ///< On a clock of the rank's own device.
    std::uint64_t end_ns;    ///< 0 unless it has succeeded.
  };

  std::uint64_t input_bytes;  ///< Of every operation so far.
  /// The first operation in which a block failed, or 0. Another block may have ended its entry.
  std::uint64_t first_failed;
  Entry entries[kLength];

  COMMD_HOST_DEVICE void begin(std::uint64_t operation, Signature signature, std::int64_t bytes,
                               std::uint64_t now_ns) {
    Entry& entry = entries[operation % kLength];
    store_sys(entry.end_ns, std::uint64_t{0});
    store_sys(entry.begin_ns, now_ns);
    store_sys(entry.signature.shape, signature.shape);
    store_sys(entry.signature.call, signature.call);
    store_sys(entry.operation, operation);
    fetch_add(input_bytes, static_cast<std::uint64_t>(bytes));
  }

  /// For the receive of a call that is split. Its caller's work since the send was no wait.
  COMMD_HOST_DEVICE void begin_again(std::uint64_t operation, std::uint64_t now_ns) {
    store_sys(entries[operation % kLength].begin_ns, now_ns);
  }

  COMMD_HOST_DEVICE void end(std::uint64_t operation, std::uint64_t now_ns) {
    store_sys(entries[operation % kLength].end_ns, now_ns);
  }

  COMMD_HOST_DEVICE void fail(std::uint64_t operation) {
    if (load_sys(first_failed) == 0) store_sys(first_failed, operation);
  }

  /// The last operation whose outputs are whole. None may be running.
  [[nodiscard]] std::uint64_t last_completed() const {
    std::uint64_t last = 0;
    for (const Entry& entry : entries) {
      if (entry.end_ns != 0) last = greater(last, entry.operation);
    }
    return first_failed == 0 ? last : lesser(last, first_failed - 1);
  }

  COMMD_HOST_DEVICE void clear() {
    store_sys(first_failed, std::uint64_t{0});
    store_sys(input_bytes, std::uint64_t{0});
    COMMD_NO_UNROLL
    for (Entry& entry : entries) store_sys(entry.operation, std::uint64_t{0});
  }
};

}  // namespace commd
