// What every kind of buffer has. Include commd/commd.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "commd/error.h"
#include "commd/types.h"

namespace commd {

/// The device of tensors in CPU memory. GPUs go by their CUDA ordinal in this process.
inline constexpr int kHostDevice = -1;

enum class Backend : std::uint8_t { kHost, kCuda };

/// Which process launches a buffer's kernels.
enum class Launch : std::uint8_t { kAuto, kDaemon, kInline };

enum class OnFault : std::uint8_t {
  kRaise,  ///< The next call throws.
  kExit,   ///< The process ends with the message, for engines that only replay graphs. After a
           ///< peer's death it does so only once an operation of its own has failed.
};

/// A contiguous [tokens, hidden] array that the caller owns. A vector has one row.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kBFloat16;
  std::int64_t tokens = 0;
  std::int64_t hidden = 0;
  int device = kHostDevice;
  /// For DType::kByte: any number below 128 that tells the real element type from others. The ranks
  /// of a dispatch must give the same, or one would read another's bytes as its own type.
  std::uint8_t byte_type = 0;
};

/// Where a rank that survived a reset had stopped.
struct Stop {
  int rank = 0;
  /// Its last operation whose outputs were whole. They count from 1 after each reset.
  std::uint64_t completed = 0;
  std::optional<std::int64_t> step{};  ///< What it gave to reset().
};

struct ResetOptions {
  /// For a buffer that spans nodes: a fresh one, the same on every rank.
  std::string join_token{};
  /// Lets in the workers that join with this JoinOptions::group_token. The same on every rank.
  std::string group_token{};
  /// The caller's own count of where it is, for the other ranks to see.
  std::optional<std::int64_t> step{};
};

struct RestoreOptions {
  /// For a buffer that spans nodes: a fresh one, the same on every rank.
  std::string join_token{};
  /// In place of the one that its ranks had. The same on every rank.
  std::string group_token{};
  /// How long to wait for the daemon, and then for the other ranks. By default the join timeout.
  std::optional<double> timeout_s{};
};

/// What is unset stays as it is.
struct NewSizes {
  std::optional<std::int64_t> max_tokens{};
  std::optional<std::int64_t> hidden{};
  std::optional<DType> dtype{};
  std::optional<std::int64_t> arena_bytes{};
  // Only for MoE.
  std::optional<int> num_experts{};
  std::optional<int> top_k{};
  std::optional<Role> role{};
};

/// What a buffer is for, as `commctl describe` and the metrics show it. Each part but the version
/// has 1 to 32 letters, digits, dots, dashes and underscores.
struct Purpose {
  std::string engine;
  std::string engine_version;
  std::string group;
  std::string drop_in;
};

/// What is unset comes from the environment variable beside it, or else has the default shown.
struct JoinOptions {
  int rank = 0;
  /// By default the calling thread's current GPU. If it has none, a node's ranks take the GPUs in
  /// turn.
  std::optional<int> device{};
  std::optional<Launch> launch{};          ///< COMMD_LAUNCH: auto.
  std::optional<double> timeout_s{};       ///< COMMD_TIMEOUT: 600. For each operation.
  std::optional<double> join_timeout_s{};  ///< COMMD_JOIN_TIMEOUT: 600.
  std::optional<OnFault> on_fault{};       ///< COMMD_ON_FAULT: raise.
  /// Called now and then while a call is blocked. It may throw to give up. An operation that is
  /// given up fails the buffer.
  std::function<void()> while_waiting{};
  /// Lets an all-reduce have any of the three dtypes. The buffer's then only sizes its memory.
  bool any_dtype = false;
  /// For an elastic buffer: the ranks with which it starts, if no group has it yet; by default all.
  /// Any other waits for MoeBuffer::change_members().
  std::vector<int> first_ranks{};
  /// For a buffer that spans nodes: from Client::make_join_token(), the same on every rank.
  std::string join_token{};
  /// Lets each MoE call have its own number of experts, and as many tokens as the memory holds.
  /// Under inline launch a call then needs no more memory than the buffer had at joining, but for a
  /// third of it that bounds the tokens. Ranks may also differ between kFlat and kGrouped. All
  /// ranks must give the same.
  bool any_shape = false;
  /// Ranks form a group only with those of their own job, and only those may replace them.
  /// COMMD_JOB, or else what the launcher's variables say.
  std::optional<std::string> job{};
  /// A fresh text that the ranks have passed among themselves. It stands in for `job`.
  std::string group_token{};
  /// If false, the join fails where NCCL would have to carry the traffic.
  bool may_relay = true;
  /// For a caller that reads the mask after each step. A kBatched dispatch or combine that a mask
  /// would spoil gives the remaining ranks' results, and being masked does not end the process.
  bool shrinks = false;
  /// Gives the buffer an alias that lasts, for a caller whose names differ from run to run.
  std::optional<Purpose> purpose{};
};

/// One rank's handle on a buffer. Every rank makes the same calls in the same order. On a GPU a
/// call only enqueues work, and can be captured in a graph. On the host it blocks.
///
/// An operation throws kInvalidArgument for a wrong dtype, device or shape, and kConflict while the
/// buffer is suspended or prepared for a checkpoint. One that fails as it runs fills its outputs
/// with NaN and zero counts. From then until reset(), check() and every operation throw the cause:
/// kTimeout for a late rank, kMismatch for calls that differ, kAborted for a rank that has gone, or
/// kUnavailable for a node that has.
///
/// Thread-safe.
class COMMD_API Buffer {
 public:
  class Impl;

  explicit Buffer(std::unique_ptr<Impl> impl);
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  /// Counts as a call that this rank could not make, so that no peer waits for it or pairs it with
  /// a later one. Operations do this when they refuse their arguments.
  void reject_call(void* stream = nullptr);

  /// Memory in the arena, which daemon launch uses in place. It stays valid while it is held.
  /// Throws kOutOfMemory if the arena is full.
  std::shared_ptr<std::byte> allocate(std::int64_t bytes);

  /// Throws if the buffer has failed or is closed. Never blocks. An elastic buffer also throws
  /// kSpoiled, once, if a rank has dropped out or an operation has been spoiled since the last
  /// check.
  void check() const;

  /// Waits for the work on a GPU's `stream`. Unlike CUDA's own wait, close() and `while_waiting`
  /// can end it.
  void synchronize(void* stream = nullptr);
  /// Applies to running and captured operations too.
  void set_timeout(double timeout_s);

  // These four take effect on every rank or on none.
  // Addresses stay the same, so captured graphs stay valid. They throw kOutOfMemory if there is no
  // room, and kTimeout if they need a rank that does not come.

  /// Any one rank may grow the buffer, under traffic, and gets at least the sizes that it asks for.
  /// To shrink it, or change its dtype, experts or role, every rank must call this between the same
  /// two calls. If NCCL relays the buffer, that holds for growing it too.
  void resize(const NewSizes& sizes);
  /// Every rank calls it. Returns all memory but the control words; arena tensors lose their values
  /// and read as NaN until resume().
  void suspend();
  /// Every rank calls it. If there is no memory, it throws and the buffer stays suspended.
  void resume();
  /// Every surviving rank calls it, and one that makes an operation instead fails. Waits for
  /// workers to join in place of those that have gone, then clears the fault. Each rank's next call
  /// pairs with every other's. Returns stops().
  std::vector<Stop> reset(const ResetOptions& options);
  std::vector<Stop> reset(const std::string& join_token = {});
  /// Where the survivors of the last reset had stopped. Replacements get the same answer.
  [[nodiscard]] std::vector<Stop> stops() const;

  /// Waits for this process's GPU work, then leaves the daemon and keeps only the addresses. It
  /// then has no shared memory, descriptor or socket, so the process can be snapshotted. Arena
  /// tensors lose their values. Every rank calls it, but it waits for no other, and needs no
  /// daemon.
  ///
  /// Until checkpoint_restore(), a call throws kConflict and a graph gives NaN. Replay none while
  /// either of the two is running. Both do nothing if there is nothing to do.
  void checkpoint_prepare();
  /// Every rank calls it. Joins again, at this daemon or a new one, with the sizes and addresses
  /// that it had, so graphs stay valid. If it throws, nothing has changed, and it can be retried.
  /// It throws kUnavailable with no daemon, kTimeout if a rank does not come, kOutOfMemory, or
  /// kMismatch if its kernels would be launched differently from those in its graphs.
  void checkpoint_restore(const RestoreOptions& options = {});

  /// Waits for this process's GPU work, then leaves. A graph that is replayed afterwards gives
  /// NaN. It ends any call that is blocked. The destructor does the same.
  void close() noexcept;

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] int rank() const;
  [[nodiscard]] int device() const;
  /// Never kAuto.
  [[nodiscard]] Launch launch() const;
  /// Whether several ranks are on one GPU.
  [[nodiscard]] bool shares_gpu() const;
  /// The option, or its default.
  [[nodiscard]] double join_timeout_s() const;

 protected:
  [[nodiscard]] const Impl& impl() const { return *impl_; }

 private:
  std::unique_ptr<Impl> impl_;
};

}  // namespace commd
