// Calls vLLM's custom all-reduce, from the header that the installed flashinfer-python package
// ships.

#include <flashinfer/comm/vllm_custom_all_reduce.cuh>

extern "C" int vllm_signal_bytes() { return sizeof(vllm::Signal); }

/// Only while a graph is captured. It then reads its inputs' addresses from the first record of
/// `rank_data`, as it would once they had been exchanged.
extern "C" int vllm_all_reduce(vllm::Signal** signals, void* rank_data, int rank, int ranks,
                               __nv_bfloat16* input, __nv_bfloat16* out, int elements, int blocks,
                               cudaStream_t stream) {
  vllm::CustomAllreduce(signals, rank_data, sizeof(vllm::RankData), rank, ranks)
      .allreduce(stream, input, out, elements, blocks);
  return cudaGetLastError();
}
