// The C++ client. Every failure is a commd::Error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "commd/buffer.h"
#include "commd/moe.h"
#include "commd/router.h"

namespace commd {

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

class COMMD_API AllReduceBuffer : public Buffer {
 public:
  using Buffer::Buffer;

  /// `out` may be the same memory as `input`.
  void all_reduce(const Tensor& input, const Tensor& out, const CallOptions& options = {});
  void all_reduce_rmsnorm(const RmsNormOperands& operands, const CallOptions& options = {});

  /// As of the latest resize.
  [[nodiscard]] AllReduceSpec spec() const;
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

  // These create or join a buffer, and wait for all of its ranks. They all succeed or all throw.
  // In place of a rank that a running group has lost, they wait for that group's reset.
  [[nodiscard]] AllReduceBuffer all_reduce_buffer(const std::string& name,
                                                  const AllReduceSpec& spec,
                                                  const JoinOptions& options) const;
  [[nodiscard]] MoeBuffer moe_buffer(const std::string& name, const MoeSpec& spec,
                                     const JoinOptions& options) const;

  /// True if the buffer existed. One in use is refused, unless `force` fails its workers.
  bool destroy(const std::string& name, bool force = false) const;

 private:
  ClientOptions options_;
  Backend backend_ = Backend::kHost;
};

}  // namespace commd
