// Calls FlashInfer's one-sided all-to-all through its own launchers, which are compiled from the
// installed flashinfer-python package when the benchmark runs.

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.h"

namespace a2a = tensorrt_llm::kernels::moe_comm;

constexpr int kPayloads = 4;

/// As moe_contenders.py has it. Each pointer to pointers has one for each rank.
struct Exchange {
  int rank, ranks, tokens, experts, top_k, hidden;
  int payload_bytes[kPayloads];
  void* payloads[kPayloads];  // The third is the ids.
  char** received[kPayloads];
  char** results;
  char** words;  // A rank's completion flags, then two banks of its received counts.
  int* scratch;
  void* out;
};

namespace {

template <class Params>
Params common_params(const Exchange& exchange, bool pdl, cudaStream_t stream) {
  constexpr int kFirstRoute = 256;
  Params params{};
  params.enable_pdl = pdl;
  params.ep_size = exchange.ranks;
  params.ep_rank = exchange.rank;
  params.local_num_tokens = params.max_tokens_per_rank = exchange.tokens;
  params.top_k = exchange.top_k;
  params.flag_val = reinterpret_cast<std::uint32_t*>(exchange.scratch);
  params.topk_target_ranks = exchange.scratch + kFirstRoute;
  params.topk_target_indices = params.topk_target_ranks + exchange.tokens * exchange.top_k;
  for (int rank = 0; rank < exchange.ranks; ++rank)
    params.completion_flags[rank] = reinterpret_cast<std::uint32_t*>(exchange.words[rank]);
  params.stream = stream;
  return params;
}

int* counts_of(const Exchange& exchange, int rank) {
  return reinterpret_cast<int*>(exchange.words[rank]) + a2a::kMaxRanks;
}

}  // namespace

/// FlashInfer's Python class also `marks` the ids of the rows that are not in use, as commd does.
extern "C" int flashinfer_dispatch(const Exchange* exchange, bool pdl, bool marks,
                                   cudaStream_t stream) {
  auto params = common_params<a2a::MoeA2ADispatchParams>(*exchange, pdl, stream);
  params.num_experts = exchange->experts;
  params.token_selected_experts = static_cast<const std::int32_t*>(exchange->payloads[2]);
  params.local_token_counter = exchange->scratch + 64;
  params.send_counters = exchange->scratch + 128;
  params.num_payloads = kPayloads;
  for (int i = 0; i < kPayloads; ++i)
    params.payloads[i] = {exchange->payloads[i], 1, exchange->payload_bytes[i]};
  for (int rank = 0; rank < exchange->ranks; ++rank) {
    params.recv_counters[rank] = counts_of(*exchange, rank);
    for (int i = 0; i < kPayloads; ++i) params.recv_buffers[rank][i] = exchange->received[i][rank];
  }
  a2a::moe_a2a_prepare_dispatch_launch(params);
  a2a::moe_a2a_dispatch_launch(params);
  if (marks) {
    a2a::moe_a2a_sanitize_expert_ids_launch(
        reinterpret_cast<std::int32_t*>(exchange->received[2][exchange->rank]),
        counts_of(*exchange, exchange->rank), params.flag_val, -1, exchange->ranks,
        exchange->tokens, exchange->top_k, stream, pdl);
  }
  return cudaGetLastError();
}

/// With its input in the workspace, so nothing is copied.
extern "C" int flashinfer_combine(const Exchange* exchange, bool pdl, cudaStream_t stream) {
  auto params = common_params<a2a::MoeA2ACombineParams>(*exchange, pdl, stream);
  params.output_data = exchange->out;
  params.elements_per_token = exchange->hidden;
  params.dtype = tensorrt_llm::DataType::kBF16;
  params.source_payload = exchange->results[exchange->rank];
  params.source_stride_per_token = params.workspace_stride_per_token =
      params.reduce_stride_per_token = params.wire_bytes_per_token = 2 * exchange->hidden;
  params.recv_counters = counts_of(*exchange, exchange->rank);
  for (int rank = 0; rank < exchange->ranks; ++rank)
    params.combine_input_buffers[rank] = reinterpret_cast<std::uint8_t*>(exchange->results[rank]);
  a2a::moe_a2a_prepare_combine_launch(params);
  a2a::moe_a2a_combine_launch(params);
  return cudaGetLastError();
}
