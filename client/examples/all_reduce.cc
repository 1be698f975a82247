// One rank of a fused all-reduce on the host backend. Start one process for each rank:
//
//   all_reduce_example 0 2 & all_reduce_example 1 2
//
// On a GPU, give each Tensor device memory and `tp.device()`, and pass a stream in CallOptions.
#include <commd/commd.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: all_reduce_example RANK WORLD_SIZE");
  constexpr std::int64_t kTokens = 4;
  constexpr std::int64_t kHidden = 64;
  constexpr auto kDType = commd::DType::kFloat32;
  const int rank = std::stoi(argv[1]);

  commd::AllReduceBuffer tp = commd::Client().all_reduce_buffer(
      "example",
      {.world_size = std::stoi(argv[2]), .max_tokens = kTokens, .hidden = kHidden, .dtype = kDType},
      {.rank = rank});

  std::vector<float> x(kTokens * kHidden, static_cast<float>(rank + 1));
  std::vector<float> residual(kTokens * kHidden, 10);
  std::vector<float> weight(kHidden, 2);
  const commd::Tensor x_view{x.data(), kDType, kTokens, kHidden};
  const commd::Tensor residual_view{residual.data(), kDType, kTokens, kHidden};
  tp.all_reduce_rmsnorm({.input = x_view,
                         .residual = residual_view,
                         .weight = {weight.data(), kDType, 1, kHidden},
                         .out = x_view,
                         .residual_out = residual_view});

  std::cout << "rank " << rank << ": residual " << residual.back() << ", normed " << x.back()
            << "\n";
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return EXIT_FAILURE;
}
