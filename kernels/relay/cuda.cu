#include <cuda_runtime.h>

#include <algorithm>

#include "kernels/moe/records.cuh"
#include "kernels/relay/jobs.h"

namespace commd::relay {
namespace {

using gpu::kWarpSize;
using gpu::Packet;

constexpr int kThreads = 256;

struct Warp {
  static constexpr int kSize = kWarpSize;
  [[nodiscard]] __device__ int lane() const { return gpu::lane(); }
  __device__ void sync() const { __syncwarp(); }

  template <class Has, class Take>
  [[nodiscard]] __device__ int number(int count, Has has, Take take) const {
    int total = 0;
    for (int first = 0; first < count; first += kSize) {
      const int index = first + lane();
      const bool own = index < count && has(index);
      const unsigned all = __ballot_sync(~0U, static_cast<int>(own));
      if (index < count) take(index, own ? total + __popc(all & ((1U << lane()) - 1)) : -1);
      total += __popc(all);
    }
    return total;
  }

  __device__ void copy(std::byte* to, const std::byte* from, int bytes) const {
    Packet packets[kPieceSweeps];
    load(from, bytes, packets);
#pragma unroll
    for (int i = 0; i < kPieceSweeps; ++i) gpu::store_bytes(to + at(i), bytes - at(i), packets[i]);
  }

  template <class ForTerms>
  __device__ void sum(DType dtype, int bytes, std::byte* to, ForTerms for_terms) const {
    if (dtype == DType::kBFloat16) return sum_as<gpu::BFloat16>(bytes, to, for_terms);
    if (dtype == DType::kFloat16) return sum_as<gpu::Float16>(bytes, to, for_terms);
    sum_as<gpu::Float32>(bytes, to, for_terms);
  }

  __device__ void raise_largest(std::uint32_t& largest, const MoeOp& op,
                                const std::byte* row) const {
    const std::uint32_t own = gpu::largest_of_row(op.dtype, row, 2 * op.hidden);
    if (lane() == 0) atomicMax(&largest, own);
  }

  __device__ void write_record(const MoeOp& op, const MoePlan& plan, std::int64_t token, int piece,
                               std::uint32_t largest, std::byte* record) const {
    gpu::write_record<gpu::AnyBytes, gpu::AnyWire>(op, plan, token, piece, largest, record);
  }

  __device__ void read_record(const MoeOp& op, const MoePlan& plan, const std::byte* record,
                              int piece, const WeightedRow* targets, int count) const {
    gpu::read_record<gpu::AnyBytes, gpu::AnyWire>(op, plan, record, piece, targets, count);
  }

 private:
  [[nodiscard]] __device__ int at(int sweep) const {
    return sweep * kSweepBytes + lane() * kPacketBytes;
  }

  __device__ void load(const std::byte* from, int bytes, Packet (&packets)[kPieceSweeps]) const {
#pragma unroll
    for (int i = 0; i < kPieceSweeps; ++i)
      packets[i] = gpu::load_bytes(from + at(i), bytes - at(i));
  }

  /// With no terms, the sum is +0.
  template <class Format, class ForTerms>
  __device__ void sum_as(int bytes, std::byte* to, ForTerms for_terms) const {
    gpu::Values<Format> sums[kPieceSweeps];
#pragma unroll
    for (auto& sum : sums) sum = gpu::Values<Format>::negative_zero();
    bool any = false;
    for_terms([&](const std::byte* row, float weight) {
      Packet packets[kPieceSweeps];
      load(row, bytes, packets);
#pragma unroll
      for (int i = 0; i < kPieceSweeps; ++i) sums[i].add(packets[i], weight);
      any = true;
    });
#pragma unroll
    for (int i = 0; i < kPieceSweeps; ++i)
      gpu::store_bytes(to + at(i), bytes - at(i), any ? sums[i].rounded() : Packet{});
  }
};

template <class Work>
constexpr int kGroupSize = requires { Work::kPerThread; } ? 1 : kWarpSize;

template <class Work>
__global__ void __launch_bounds__(kThreads)
    run_job(const __grid_constant__ Work work, std::int64_t items) {
  constexpr int kGroups = kThreads / kGroupSize<Work>;
  for (std::int64_t item = blockIdx.x * kGroups + threadIdx.x / kGroupSize<Work>; item < items;
       item += gridDim.x * kGroups)
    work(Warp(), item);
}

template <class... Works>
void load_all(const std::variant<Works...>* /*types*/) {
  constexpr std::size_t kMaxParameterBytes = 4096;
  static_assert(((sizeof(Works) + sizeof(std::int64_t) <= kMaxParameterBytes) && ...));
  (gpu::load_kernel(reinterpret_cast<const void*>(run_job<Works>)), ...);
}

template <class Work>
void launch(const Work& work, gpu::Stream stream) {
  constexpr std::int64_t kMostBlocks = 4096;
  const std::int64_t items = work.items();
  if (items == 0) return;
  const auto blocks = static_cast<unsigned>(
      std::min(ceil_div<std::int64_t>(items * kGroupSize<Work>, kThreads), kMostBlocks));
  run_job<<<blocks, kThreads, 0, stream>>>(work, items);
  gpu::check_runtime(cudaGetLastError(), "launch a step of a relayed operation");
}

}  // namespace

void load_jobs() { load_all(static_cast<const Job*>(nullptr)); }

void launch_job(const Job& job, gpu::Stream stream) {
  std::visit([&](const auto& work) { launch(work, stream); }, job);
}

}  // namespace commd::relay
