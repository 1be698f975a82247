#include "tests/unit/rig.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <new>
#include <thread>

#include "kernels/all_reduce/host.h"
#include "kernels/all_reduce/operands.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/host_collective.h"
#include "kernels/moe/host.h"
#include "kernels/moe/operands.h"

#ifdef COMMD_CUDA
#include <cuda_runtime_api.h>

#include "kernels/all_reduce/cuda.h"
#include "kernels/moe/cuda.h"
#include "tests/simt/moe.h"
#endif

namespace commd::testing {
namespace {
constexpr float kEps = 1e-5F;
}

Rig::Rig(Place place, int world_size, std::int64_t slot_bytes)
    : place_(place), queues_(world_size) {
  share_.ranks_per_gpu = world_size;
  if (place == Place::kSimt) share_.sm_count = 132;
#ifdef COMMD_CUDA
  if (place == Place::kCuda) {
    cudaDeviceGetAttribute(&share_.sm_count, cudaDevAttrMultiProcessorCount, 0);
    gpu::load_gate_kernels();
    has_clusters_ = gpu::load_all_reduce_kernels();
    gpu::load_moe_kernels();
  }
#endif
  const auto keep = [&](std::shared_ptr<std::byte> block) {
    return memory_.emplace_back(std::move(block)).get();
  };
  std::byte* slots = keep(allocate(place, Group::slot_offset(world_size, 0)));
  auto* status = new (keep(allocate(place, sizeof(StatusPage), true))) StatusPage{};
  for (int rank = 0; rank < world_size; ++rank) {
    for (const int parity : {0, 1}) {
      fill(place, slots + Group::slot_offset(rank, parity), Slot::kFillByte, slot_bytes);
      fill(place, slots + Group::slot_offset(rank, parity), 0, offsetof(Slot, headers));
    }
    auto* gate = reinterpret_cast<Gate*>(keep(allocate(place, sizeof(Gate))));
    groups_.push_back({slots, gate, status, slot_bytes, rank, world_size});
    groups_.back().spoiled = &status->ranks[rank].spoiled;
    streams_.push_back(make_stream(place));
    status->ranks[rank].pid = 100 + rank;
  }
  side_stream_ = make_stream(place);
  set_timeout_ms(10'000);
}

void Rig::add_arenas(std::int64_t bytes) {
  arenas_.bytes = bytes;
  for (int rank = 0; rank < world_size(); ++rank)
    arenas_.bases[rank] = memory_.emplace_back(allocate(place_, bytes)).get();
}

void Rig::make_elastic() {
  for (Group& group : groups_) {
    group.elastic = true;
    status().ranks[group.rank].mapped_ranks = first_ranks(world_size());
  }
}

void Rig::set_timeout_ms(std::uint64_t timeout_ms) const {
  for (RankStatus& rank : status().ranks) store_sys(rank.timeout_ns, timeout_ms * 1'000'000);
}

void Rig::set_gate_states(std::uint64_t bits) const {
  for (const Group& group : groups_) copy(place_, &group.gate->state, &bits, sizeof bits);
}

std::uint64_t Rig::order_gate(int rank, GateOrder order) {
#ifdef COMMD_CUDA
  if (place_ == Place::kCuda) {
    auto* stream = static_cast<gpu::Stream>(side_stream_.get());
    gpu::launch_gate_order(group(rank), order, stream);
    // Polled, as in the client, so that this thread is never in the way of another's launch.
    while (cudaStreamQuery(stream) == cudaErrorNotReady) std::this_thread::yield();
    return load_sys(status().ranks[rank].gate_answer);
  }
#endif
  return group(rank).gate->obey(order);
}

Gate Rig::read_gate(int rank) const {
  Gate gate{};
  copy(place_, &gate, group(rank).gate, sizeof gate);
  return gate;
}

void Rig::enqueue(int rank, const AllReduceOp& op, const PeerArenas& arenas) {
  validate(op);
  queues_.at(rank).push_back({[=, this] {
    if (place_ == Place::kHost) host::run_all_reduce(op, group(rank));
#ifdef COMMD_CUDA
    if (place_ == Place::kHost) return;
    gpu::launch_all_reduce(op, group(rank), share_, static_cast<gpu::Stream>(stream(rank)), {},
                           arenas);
#endif
  }});
}

void Rig::enqueue(int rank, const MoeOp& op, Half half) {
  if (op.kind != OpKind::kMoeBarrier) validate(op);
  const MoePlan plan = make_plan(op, group(rank), share_, arenas_, half != Half::kWhole);
  queues_.at(rank).push_back({[=, this] {
    if (place_ == Place::kHost && half != Half::kSend)
      host::run_moe(op, plan, group(rank), arenas_);
#ifdef COMMD_CUDA
    if (place_ == Place::kSimt) simt::run_moe(op, plan, half, group(rank), arenas_);
    if (place_ != Place::kCuda) return;
    gpu::launch_moe(op, plan, half, group(rank), share_, arenas_,
                    static_cast<gpu::Stream>(stream(rank)));
#endif
  }});
}

void Rig::reject(int rank) {
  queues_.at(rank).push_back({[=, this] {
    if (place_ == Place::kHost) host::count_rejection(group(rank));
#ifdef COMMD_CUDA
    if (place_ == Place::kHost) return;
    gpu::launch_rejection(group(rank), static_cast<gpu::Stream>(stream(rank)));
#endif
  }});
}

void Rig::pause(int rank, int milliseconds) {
  queues_.at(rank).push_back(
      {[=] { std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds)); },
       std::nullopt});
}

void Rig::then(int rank, std::function<void()> action) {
  const auto step = [=, this, action = std::move(action)] {
    synchronize(place_, stream(rank));
    action();
  };
  queues_.at(rank).push_back({step, false});
}

bool Rig::is_in_lockstep() { return secure_getenv("COMMD_TESTS_LOCKSTEP") != nullptr; }

void Rig::run() {
  // At least once, since a test may have launched on the streams itself.
  bool launches = false;
  do {
    run_while([=](const Step& step) {
      return !is_in_lockstep() || step.is_launch.value_or(launches) == launches;
    });
    launches = !launches;
  } while (!std::ranges::all_of(queues_, &std::deque<Step>::empty));
}

void Rig::run_while(const std::function<bool(const Step&)>& wanted) {
  std::vector<std::jthread> threads;
  threads.reserve(queues_.size());
  for (int rank = 0; rank < world_size(); ++rank) {
    threads.emplace_back([&, rank] {
      for (auto& queue = queues_[rank]; !queue.empty() && wanted(queue.front()); queue.pop_front())
        queue.front().action();
    });
  }
  // Under compute-sanitizer, a thread that waits for its stream holds up the others' launches.
  threads.clear();
  for (int rank = 0; rank < world_size(); ++rank) synchronize(place_, stream(rank));
}

std::string Rig::fault() const {
  const std::optional<Error> error = read_fault(status(), "rig");
  return error ? error->what() : "";
}

Call::Call(const Rig& rig, const CallSpec& spec, std::vector<Numbers> inputs) : spec_(spec) {
  const std::int64_t count = spec.tokens * spec.hidden;
  const DType weight_dtype = spec.wide_weight ? DType::kFloat32 : spec.dtype;
  std::uint32_t seed = spec.seed * 100;
  while (std::ssize(inputs) < rig.world_size()) {
    inputs.push_back(random_numbers(spec.dtype, count, ++seed));
  }
  const bool has_residual = spec.norm && spec.residual;
  const Numbers residual = random_numbers(spec.dtype, has_residual ? count : 0, ++seed);
  const Numbers unwritten(count, 77);
  weight_ = random_numbers(weight_dtype, spec.hidden, ++seed);
  sum_ = expected_sum(spec.dtype, inputs);
  if (has_residual) sum_ = expected_sum(spec.dtype, {sum_, residual});

  for (int rank = 0; rank < rig.world_size(); ++rank) {
    const auto array = [&](DType dtype, const Numbers& numbers) {
      return Array(rig.place(), dtype, numbers, spec.misalign_odd_ranks ? rank % 2 : 0);
    };
    Operands& own = ranks_.emplace_back();
    own.input = array(spec.dtype, inputs[rank]);
    own.output = spec.in_place ? own.input : array(spec.dtype, unwritten);
    if (has_residual) own.residual = array(spec.dtype, residual);
    if (spec.norm) {
      own.weight = array(weight_dtype, weight_);
      own.residual_out =
          spec.in_place && has_residual ? own.residual : array(spec.dtype, unwritten);
    }
    own.op = {.kind = spec.norm ? OpKind::kAllReduceRmsNorm : OpKind::kAllReduce,
              .dtype = spec.dtype,
              .algorithm = spec.algorithm,
              .sm_budget = spec.sm_budget,
              .programmatic_launch = spec.programmatic_launch,
              .earliest_release = spec.programmatic_launch ? Release::kAtStart : Release::kAtExit,
              .may_cluster = spec.may_cluster && rig.has_clusters(),
              .tokens = spec.tokens,
              .hidden = spec.hidden,
              .input = own.input.data(),
              .residual = own.residual.data(),
              .output = own.output.data(),
              .residual_out = own.residual_out.data(),
              .norm = {spec.norm, weight_dtype, kEps, own.weight.data()}};
    if (includes(spec.in_arena, rank))
      arenas_.bases[rank] = own.input.data() - kPacketBytes * (rank % 2);
    arenas_.bytes = own.op.input_bytes() + kPacketBytes;
  }
}

void Call::enqueue_on(Rig& rig, RankSet ranks) const {
  for (int rank = 0; rank < rig.world_size(); ++rank) {
    if (includes(ranks, rank)) rig.enqueue(rank, op(rank), arenas_);
  }
}

::testing::AssertionResult Call::is_right() const {
  const Numbers first = output(0);
  auto result = spec_.norm ? close(spec_.dtype, first, expected_norm(sum_, weight_, kEps))
                           : identical(first, sum_);
  if (!result) return result << " in rank 0's output";
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    result = identical(output(rank), first);
    if (result && spec_.norm) result = identical(ranks_[rank].residual_out.read(), sum_);
    if (!result) return result << " on rank " << rank;
  }
  return result;
}

::testing::AssertionResult Call::is_poisoned(int rank) const {
  const auto result = all_nan(output(rank));
  return result && spec_.norm ? all_nan(ranks_.at(rank).residual_out.read()) : result;
}

}  // namespace commd::testing
