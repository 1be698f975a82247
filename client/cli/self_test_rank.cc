// What one worker of a self-test does.
#include <absl/strings/escaping.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>

#include "client/cli/self_test.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "kernels/core/cuda_launch.h"
#include "kernels/core/host_formats.h"
#include "proto/platform/nccl.h"
#include "proto/platform/platform.h"

#ifdef COMMD_CUDA
#include <cuda_runtime_api.h>

#include "proto/platform/cuda_driver.h"
#endif

namespace commd::cli {
namespace {

constexpr double kTimeoutS = 60;
constexpr float kEps = 1e-6F;
constexpr int kResidual = kMaxRanks;
constexpr int kWeight = kMaxRanks + 1;

/// Eighths from -1 to 7/8. Any 17 of them sum exactly in every dtype.
float sample(int source, std::int64_t index) {
  const std::uint64_t mixed =
      (static_cast<std::uint64_t>(index) * 32 + source + 1) * 0x9E3779B97F4A7C15;
  return static_cast<float>(static_cast<int>((mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93 >> 60) -
                            8) /
         8;
}

/// Enqueues one call on the given stream.
using Step = std::function<void(void*)>;
/// Runs some calls, and returns when they have finished.
using Batch = std::function<void()>;

/// On a GPU, a graph; the stream's own launch rate would hide the operation's latency.
Batch make_batch([[maybe_unused]] int device, const Step& step, int calls,
                 [[maybe_unused]] std::shared_ptr<CUstream_st> stream = nullptr) {
  const auto enqueue = [=](void* stream) {
    for (int call = 0; call < calls; ++call) step(stream);
  };
#ifdef COMMD_CUDA
  if (device != kHostDevice) {
    gpu::check_runtime(cudaSetDevice(device), "select the GPU");
    if (!stream) stream = gpu::make_stream();
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t instance = nullptr;
    gpu::check_runtime(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal),
                       "capture");
    enqueue(stream.get());
    gpu::check_runtime(cudaStreamEndCapture(stream.get(), &graph), "capture");
    gpu::check_runtime(cudaGraphInstantiate(&instance, graph), "instantiate a graph");
    cudaGraphDestroy(graph);
    return [stream, replayable = gpu::own_on_device(instance, cudaGraphExecDestroy)] {
      gpu::check_runtime(cudaGraphLaunch(replayable.get(), stream.get()), "replay a graph");
      gpu::check_runtime(cudaStreamSynchronize(stream.get()), "replay a graph");
    };
  }
#endif
  return [=] { enqueue(nullptr); };
}

int calls_for(std::int64_t tokens) { return tokens <= 16 ? 20 : 4; }

double median_us(const Batch& batch, int calls) {
  std::array<double, 9> times{};
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    batch();
    time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
               .count() /
           calls;
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// An arena tensor that the CPU can fill and read.
class Operand {
 public:
  Operand(AllReduceBuffer& buffer, Platform& platform, std::int64_t tokens)
      : platform_(platform),
        tensor_{nullptr, buffer.spec().dtype, tokens, buffer.spec().hidden, buffer.device()},
        memory_(buffer.allocate(bytes())) {
    tensor_.data = memory_.get();
  }

  [[nodiscard]] const Tensor& tensor() const { return tensor_; }
  [[nodiscard]] std::int64_t bytes() const { return count() * element_bytes(tensor_.dtype); }

  void fill(const std::function<float(std::int64_t)>& value) const {
    host::with_format(tensor_.dtype, [&]<class Format>(Format) {
      std::vector<typename Format::Bits> bits(count());
      for (std::int64_t i = 0; i < count(); ++i) bits[i] = Format::narrow(value(i));
      platform_.copy(std::max(tensor_.device, 0), tensor_.data, bits.data(), bytes());
    });
  }

  [[nodiscard]] std::vector<float> read() const {
    return host::with_format(tensor_.dtype, [&]<class Format>(Format) {
      std::vector<typename Format::Bits> bits(count());
      platform_.copy(std::max(tensor_.device, 0), bits.data(), tensor_.data, bytes());
      std::vector<float> values(count());
      std::ranges::transform(bits, values.begin(), Format::widen);
      return values;
    });
  }

 private:
  [[nodiscard]] std::int64_t count() const { return tensor_.tokens * tensor_.hidden; }

  Platform& platform_;
  Tensor tensor_;
  std::shared_ptr<std::byte> memory_;
};

void verify(const AllReduceBuffer& buffer, const std::vector<float>& normed,
            const std::vector<float>& summed) {
  const std::int64_t hidden = buffer.spec().hidden;
  const double tolerance = buffer.spec().dtype == DType::kFloat32 ? 1e-5 : 0x1p-7;
  std::vector<double> sums(hidden);
  for (std::int64_t first = 0; first < std::ssize(summed); first += hidden) {
    double squares = 0;
    for (std::int64_t i = 0; i < hidden; ++i) {
      sums[i] = sample(kResidual, first + i);
      for (int rank = 0; rank < buffer.spec().world_size; ++rank)
        sums[i] += sample(rank, first + i);
      squares += sums[i] * sums[i];
    }
    for (std::int64_t i = 0; i < hidden; ++i) {
      const double norm =
          sums[i] / std::sqrt(squares / static_cast<double>(hidden) + kEps) * sample(kWeight, i);
      if (summed[first + i] == sums[i] &&
          std::abs(normed[first + i] - norm) <= tolerance * std::abs(norm))
        continue;
      fail(ErrorCode::kInternal,
           "rank {} got a wrong result at element {}: sum {} and norm {}, not {} and {}",
           buffer.rank(), first + i, summed[first + i], normed[first + i], sums[i], norm);
    }
  }
}

double check_and_time(AllReduceBuffer& buffer, Platform& platform, std::int64_t tokens,
                      Algorithm algorithm) {
  const Operand input(buffer, platform, tokens);
  const Operand residual(buffer, platform, tokens);
  const Operand weight(buffer, platform, 1);
  const Operand out(buffer, platform, tokens);
  const Operand residual_out(buffer, platform, tokens);
  input.fill([&](std::int64_t i) { return sample(buffer.rank(), i); });
  residual.fill([](std::int64_t i) { return sample(kResidual, i); });
  weight.fill([](std::int64_t i) { return sample(kWeight, i); });
  for (const Operand* output : {&out, &residual_out})
    output->fill([](std::int64_t) { return NAN; });

  const int calls = calls_for(tokens);
  const Batch batch = make_batch(
      buffer.device(),
      [&](void* stream) {
        buffer.all_reduce_rmsnorm({input.tensor(), residual.tensor(), weight.tensor(), kEps,
                                   out.tensor(), residual_out.tensor()},
                                  {stream, algorithm});
      },
      calls);
  const double time = median_us(batch, calls);
  buffer.check();
  verify(buffer, out.read(), residual_out.read());
  return time;
}

#ifdef COMMD_CUDA
/// The tensors lie in a buffer of this rank alone.
std::vector<double> time_plain_nccl(const SelfTest& self_test, AllReduceBuffer& buffer,
                                    const std::string& id_text, int rank) {
  Platform& platform = platform_for(v1::BACKEND_CUDA);
  gpu::check_runtime(cudaSetDevice(buffer.device()), "select the GPU");
  const auto stream = gpu::make_stream();
  const nccl::Library library(nccl::kDefaultLibrary);
  nccl::UniqueId id{};
  absl::HexStringToBytes(id_text).copy(id.bytes.data(), id.bytes.size());
  // NCCL would wait for ever for a rank that has failed.
  alarm(2 * static_cast<unsigned>(kTimeoutS));
  const nccl::Communicator world(library, id, self_test.world_size, rank, stream.get(),
                                 {.blocking = true});
  std::vector<double> times;
  for (const std::int64_t tokens : self_test.tokens) {
    const Operand values(buffer, platform, tokens);
    values.fill([&](std::int64_t i) { return sample(rank, i); });
    const Step step = [&](void* /*stream*/) {
      world.all_reduce(values.tensor().data, values.bytes(), values.tensor().dtype);
    };
    step(stream.get());
    gpu::check_runtime(cudaStreamSynchronize(stream.get()), "run NCCL");
    for (std::int64_t i = 0; const float got : values.read()) {
      float sum = 0;
      for (int peer = 0; peer < self_test.world_size; ++peer) sum += sample(peer, i);
      if (got != sum) fail(ErrorCode::kInternal, "NCCL gave {} at element {}, not {}", got, i, sum);
      ++i;
    }
    times.push_back(
        median_us(make_batch(buffer.device(), step, calls_for(tokens), stream), calls_for(tokens)));
  }
  return times;
}
#endif

}  // namespace

std::vector<double> run_self_test_rank(const SelfTest& self_test, const std::string& buffer_name,
                                       int rank) {
  const bool alone = self_test.launch == kPlainNccl;
  const Client client(self_test.client);
  const bool cuda = client.backend() == Backend::kCuda;
  const std::vector<int> devices = shared_devices(self_test.client.socket);
  AllReduceBuffer buffer = client.all_reduce_buffer(
      alone ? fmt::format("commctl-{:x}-{}", digest(buffer_name), rank) : buffer_name,
      {alone ? 1 : self_test.world_size, std::ranges::max(self_test.tokens), self_test.hidden,
       parse_dtype(self_test.dtype)},
      {alone ? 0 : rank, cuda ? devices.at(rank % devices.size()) : kHostDevice,
       self_test.launch == "daemon" ? Launch::kDaemon : Launch::kInline, kTimeoutS, kTimeoutS,
       OnFault::kRaise});
#ifdef COMMD_CUDA
  if (alone) return time_plain_nccl(self_test, buffer, buffer_name, rank);
#endif

  Platform& platform = platform_for(cuda ? v1::BACKEND_CUDA : v1::BACKEND_HOST);
  std::vector<double> times;
  times.reserve(self_test.tokens.size());
  for (const std::int64_t tokens : self_test.tokens)
    times.push_back(check_and_time(buffer, platform, tokens, self_test.algorithm));
  return times;
}

}  // namespace commd::cli
