// `commctl bench`: trials, as a table.
#include <fmt/core.h>

#include <algorithm>

#include "client/cli/output.h"
#include "client/cli/self_test.h"
#include "kernels/base/text.h"
#include "proto/platform/nccl.h"

namespace commd::cli {
namespace {

/// How many of the sizes, smallest first, should go one-shot. Each size weighs the same, however
/// long it takes, and one noisy time cannot move the answer far.
std::size_t best_cut(const std::vector<double>& one_shot, const std::vector<double>& two_shot) {
  std::size_t best = 0;
  double least = 1;
  double relative = 1;
  for (std::size_t i = 0; i < one_shot.size(); ++i) {
    relative *= one_shot[i] / two_shot[i];
    if (relative > least) continue;
    least = relative;
    best = i + 1;
  }
  return best;
}

void print_times(const Globals& globals, const std::vector<SelfTest>& trials) {
  std::vector<Record> rows;
  for (const SelfTest& self_test : trials) {
    const std::vector<double> times = run_self_test(self_test);
    for (std::size_t i = 0; i < times.size(); ++i) {
      rows.push_back({self_test.launch, number(self_test.world_size), number(self_test.tokens[i]),
                      number(self_test.hidden), self_test.dtype, times[i],
                      self_test.launch == kPlainNccl ? "correct, with no norm" : "correct"});
    }
  }
  print_records(globals.json, "results",
                {"launch", "ranks", "tokens", "hidden", "dtype", "latency_us", "result"}, rows);
}

void print_cutoffs(const Globals& globals, const std::vector<SelfTest>& trials) {
  std::vector<Record> rows;
  std::string settings;
  for (SelfTest self_test : trials) {
    std::ranges::sort(self_test.tokens);
    self_test.algorithm = Algorithm::kOneShot;
    const std::vector<double> one_shot = run_self_test(self_test);
    self_test.algorithm = Algorithm::kTwoShot;
    const std::vector<double> two_shot = run_self_test(self_test);
    const std::size_t cut = best_cut(one_shot, two_shot);
    const std::int64_t row_bytes = self_test.hidden * element_bytes(parse_dtype(self_test.dtype));
    const std::int64_t cutoff_bytes = cut == 0 ? 0 : self_test.tokens[cut - 1] * row_bytes;
    for (std::size_t i = 0; i < self_test.tokens.size(); ++i) {
      rows.push_back({self_test.launch, number(self_test.world_size), number(self_test.tokens[i]),
                      number(self_test.tokens[i] * row_bytes), one_shot[i], two_shot[i],
                      number(cutoff_bytes)});
    }
    const bool all_one_shot = cutoff_bytes == self_test.tokens.back() * row_bytes;
    settings +=
        fmt::format("one_shot_max_bytes = {}  # for {} launch{}\n", cutoff_bytes, self_test.launch,
                    all_one_shot ? "; it is the largest size tried, so try more --tokens" : "");
  }
  print_records(
      globals.json, "results",
      {"launch", "ranks", "tokens", "bytes", "one_shot_us", "two_shot_us", "one_shot_max_bytes"},
      rows);
  if (!globals.json) fmt::print("\n{}", settings);
}

/// NCCL needs a GPU for each rank.
bool can_try_nccl(const Globals& globals, int world_size) {
  if (Client(globals.client).backend() != Backend::kCuda ||
      world_size > std::ssize(shared_devices(globals.client.socket)))
    return false;
  try {
    const nccl::Library library(nccl::kDefaultLibrary);
    return true;
  } catch (const Error& error) {
    fmt::print(stderr, "commctl: leaving out plain NCCL: {}\n", error.what());
    return false;
  }
}

}  // namespace

void bench(const Globals& globals, const BenchFlags& flags) {
  const int usual_world_size = default_world_size(globals.client.socket);
  const int world_size = flags.world_size > 0 ? flags.world_size : usual_world_size;
  std::vector<std::int64_t> tokens = flags.tokens;
  if (tokens.empty() && flags.cutoff) tokens = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512};
  if (tokens.empty()) tokens = {1, 16, 128, 512};

  std::vector<SelfTest> trials;
  trials.reserve(flags.launches.size());
  for (const std::string& launch : flags.launches)
    trials.push_back({globals.client, launch, flags.dtype, flags.hidden, tokens, world_size});
  if (!flags.cutoff && can_try_nccl(globals, world_size))
    trials.push_back({globals.client, kPlainNccl, flags.dtype, flags.hidden, tokens, world_size});
  flags.cutoff ? print_cutoffs(globals, trials) : print_times(globals, trials);
}

}  // namespace commd::cli
