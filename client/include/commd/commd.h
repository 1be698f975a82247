// The C++ client. Every failure is a commd::Error.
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
  kExit,   ///< The process ends with the message, for engines that only replay graphs.
};

/// A contiguous [tokens, hidden] array that the caller owns. A weight has one row.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kBFloat16;
  std::int64_t tokens = 0;
  std::int64_t hidden = 0;
  int device = kHostDevice;
};

/// What all ranks of a buffer agree on.
struct AllReduceSpec {
  int world_size = 1;
  /// With `hidden`, this sizes the memory. A call may have more tokens or another hidden size.
  std::int64_t max_tokens = 0;
  std::int64_t hidden = 0;
  DType dtype = DType::kBFloat16;
  /// Room for allocate(). The default holds four tensors of the largest size and a weight.
  std::optional<std::int64_t> arena_bytes{};
  /// Users other than its creator who may see, join and change the buffer.
  std::vector<std::uint32_t> allowed_uids{};
};

/// What is unset stays as it is.
struct NewSizes {
  std::optional<std::int64_t> max_tokens{};
  std::optional<std::int64_t> hidden{};
  std::optional<DType> dtype{};
  std::optional<std::int64_t> arena_bytes{};
};

/// What is unset comes from the environment variable beside it, or else has the default shown.
struct JoinOptions {
  int rank = 0;
  std::optional<int> device{};             ///< The calling thread's current GPU.
  std::optional<Launch> launch{};          ///< COMMD_LAUNCH: auto.
  std::optional<double> timeout_s{};       ///< COMMD_TIMEOUT: 600. For each operation.
  std::optional<double> join_timeout_s{};  ///< COMMD_JOIN_TIMEOUT: 600.
  std::optional<OnFault> on_fault{};       ///< COMMD_ON_FAULT: raise.
  /// Called now and then while other ranks are awaited, in joining and in later changes. It may
  /// throw to give up.
  std::function<void()> while_waiting{};
};

/// All ranks must pass the same `algorithm` and `sm_budget`.
struct CallOptions {
  void* stream = nullptr;  ///< A cudaStream_t.
  Algorithm algorithm = Algorithm::kAuto;
  /// The most SMs to use. 0 uses half the GPU, which leaves room for a second operation.
  int sm_budget = 0;
  /// Programmatic dependent launch. It takes effect on sm_90 and later.
  bool pdl = false;
};

struct RmsNormOperands {
  Tensor input;
  std::optional<Tensor> residual;
  Tensor weight;  ///< Of the input's dtype, or float32.
  float eps = 1e-6F;
  Tensor out;           ///< The norm of residual_out. May be the same memory as an input.
  Tensor residual_out;  ///< The sum plus the residual. Likewise.
};

/// One rank's handle on an all-reduce buffer. Every rank makes the same calls in the same order.
/// On a GPU a call only enqueues work, and can be captured in a graph. On the host it blocks.
///
/// A failed operation fills its outputs with NaN and fails the buffer until it is reset.
/// Thread-safe.
class COMMD_API AllReduceBuffer {
 public:
  AllReduceBuffer(AllReduceBuffer&& other) noexcept;
  AllReduceBuffer& operator=(AllReduceBuffer&& other) noexcept;
  ~AllReduceBuffer();

  /// `out` may be the same memory as `input`.
  void all_reduce(const Tensor& input, const Tensor& out, const CallOptions& options = {});
  void all_reduce_rmsnorm(const RmsNormOperands& operands, const CallOptions& options = {});

  /// Counts as a call that this rank could not make, so that no peer waits for it or pairs it with
  /// a later one. The calls above do this when they refuse their arguments.
  void reject_call(void* stream = nullptr);

  /// Memory in the arena, which daemon launch uses in place. It stays valid while it is held.
  std::shared_ptr<std::byte> allocate(std::int64_t bytes);

  /// Throws if the buffer has failed or is closed. Never blocks.
  void check() const;

  /// Applies to running and captured operations too.
  void set_timeout(double timeout_s);

  // These four take effect on every rank or on none, and do nothing if there is nothing to do.
  // Addresses stay the same, so captured graphs stay valid.

  /// Any one rank may grow the buffer, under traffic, and gets at least the sizes that it asks for.
  /// To shrink it or change its dtype, every rank must call this between the same two calls.
  void resize(const NewSizes& sizes);
  /// Every rank calls it. Returns all memory but the control words; arena tensors lose their values
  /// and must not be touched until resume().
  void suspend();
  /// Every rank calls it. If there is no memory, it throws and the buffer stays suspended.
  void resume();
  /// Every surviving rank calls it. Waits for workers to join in place of those that have gone,
  /// then clears the fault. Each rank's next call pairs with every other's.
  void reset();

  /// Waits for this process's GPU work, then leaves. Graphs that hold the buffer's operations must
  /// not be replayed afterwards. The destructor does the same.
  void close() noexcept;

  [[nodiscard]] const std::string& name() const;
  /// As of the latest resize.
  [[nodiscard]] AllReduceSpec spec() const;
  [[nodiscard]] int rank() const;
  [[nodiscard]] int device() const;
  /// Never kAuto.
  [[nodiscard]] Launch launch() const;

 private:
  friend class Client;
  class Impl;
  explicit AllReduceBuffer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

struct ClientOptions {
  std::string socket{};      ///< COMMD_SOCKET: /run/commd/commd.sock.
  std::string name_space{};  ///< COMMD_NAMESPACE: default.
};

/// A daemon's address. Buffers do not depend on the Client that made them.
class COMMD_API Client {
 public:
  /// Throws kUnavailable if no daemon answers.
  explicit Client(ClientOptions options = {});

  [[nodiscard]] Backend backend() const { return backend_; }

  /// Creates or joins the buffer, and waits for all of its ranks. They all succeed or all throw.
  /// In place of a rank that a running group has lost, it waits for that group's reset.
  [[nodiscard]] AllReduceBuffer all_reduce_buffer(const std::string& name,
                                                  const AllReduceSpec& spec,
                                                  const JoinOptions& options) const;

  /// True if the buffer existed. One in use is refused, unless `force` fails its workers.
  bool destroy(const std::string& name, bool force = false) const;

 private:
  ClientOptions options_;
  Backend backend_ = Backend::kHost;
};

}  // namespace commd
