// Launches the kernels of SGLang's second custom all-reduce, from the header that its package
// ships. Its own launcher sizes the grid for a GPU of its own.

#include <custom_all_reduce.cuh>

namespace theirs = sglang::device::distributed;

/// As fused_patterns.py lays it out. Each array has an address for every rank.
struct Workspace {
  std::uint8_t* const* slots;
  theirs::Semaphore* const* semaphores;
  void* const* inputs;  ///< This array is on the GPU.
  theirs::Counter* counters;
  std::uint32_t slot_bytes;
  std::uint32_t rank;
};

namespace {

struct Call {
  const void* input;
  void* out;
  std::uint32_t packets;
  int algorithm;  ///< One-shot and two-shot push, and then one-shot and two-shot pull.
};

template <std::uint32_t kRanks, bool kPdl>
cudaError_t launch(const Workspace& workspace, const Call& call, const cudaLaunchConfig_t& config) {
  using Value = __nv_bfloat16;
  if (call.algorithm < 2) {
    sglang::AllReducePushParams<kRanks> params{
        call.input,
        call.out,
        call.packets,
        workspace.rank,
        {{}, workspace.counters, nullptr, workspace.slot_bytes}};
    std::copy_n(workspace.slots, kRanks, params.ws.workspaces.begin());
    return cudaLaunchKernelEx(&config,
                              call.algorithm == 0
                                  ? sglang::all_reduce_1shot_push_kernel<Value, kRanks, kPdl>
                                  : sglang::all_reduce_2shot_push_kernel<Value, kRanks, kPdl>,
                              params);
  }
  using InGraph =
      sglang::LoadStoreImpl<sglang::device::AlignedVector<__nv_bfloat162, 4>, kRanks, true>;
  sglang::AllReducePullParams<kRanks> params{
      call.out, call.packets, workspace.rank, workspace.inputs, {}};
  std::copy_n(workspace.semaphores, kRanks, params.ws.semaphores.begin());
  return cudaLaunchKernelEx(
      &config,
      call.algorithm == 2 ? sglang::all_reduce_1shot_pull_kernel<InGraph, Value, kRanks, kPdl>
                          : sglang::all_reduce_2shot_pull_kernel<InGraph, Value, kRanks, kPdl>,
      params);
}

template <bool kPdl>
cudaError_t launch_for(int ranks, const Workspace& workspace, const Call& call,
                       const cudaLaunchConfig_t& config) {
  if (ranks == 2) return launch<2, kPdl>(workspace, call, config);
  if (ranks == 4) return launch<4, kPdl>(workspace, call, config);
  return ranks == 8 ? launch<8, kPdl>(workspace, call, config) : cudaErrorInvalidValue;
}

}  // namespace

extern "C" int sglang_all_reduce(const Workspace* workspace, int ranks, const void* input,
                                 void* out, unsigned packets, int algorithm, unsigned blocks,
                                 unsigned threads, bool pdl, cudaStream_t stream) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks, threads, 0, stream, &early, pdl ? 1U : 0U};
  const Call call{input, out, packets, algorithm};
  return pdl ? launch_for<true>(ranks, *workspace, call, config)
             : launch_for<false>(ranks, *workspace, call, config);
}
