// `commctl bench`: trials, as a table.
#include <fmt/core.h>

#include <algorithm>

#include "client/cli/output.h"
#include "client/cli/trial.h"
#include "kernels/core/text.h"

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

void add_times(std::vector<Row>& rows, const Trial& trial, const Row& label) {
  const std::vector<double> times = run_trial(trial);
  for (std::size_t i = 0; i < times.size(); ++i) {
    Row& row = rows.emplace_back(label);
    row.insert(row.end(), {std::to_string(trial.tokens[i]), std::to_string(trial.hidden),
                           trial.dtype, fmt::format("{:.1f}", times[i]), "correct"});
  }
}

void add_cutoff(std::vector<Row>& rows, Trial trial, const Row& label) {
  std::ranges::sort(trial.tokens);
  trial.algorithm = Algorithm::kOneShot;
  const std::vector<double> one_shot = run_trial(trial);
  trial.algorithm = Algorithm::kTwoShot;
  const std::vector<double> two_shot = run_trial(trial);
  const std::size_t cut = best_cut(one_shot, two_shot);
  const std::int64_t row_bytes = trial.hidden * element_bytes(parse_dtype(trial.dtype));
  for (std::size_t i = 0; i < trial.tokens.size(); ++i) {
    Row& row = rows.emplace_back(label);
    row.insert(row.end(),
               {std::to_string(trial.tokens[i]), std::to_string(trial.tokens[i] * row_bytes),
                fmt::format("{:.1f}", one_shot[i]), fmt::format("{:.1f}", two_shot[i]),
                std::to_string(cut == 0 ? 0 : trial.tokens[cut - 1] * row_bytes)});
  }
}

}  // namespace

void bench(const Globals& globals, const BenchFlags& flags) {
  const int usual_world_size = default_world_size(globals.client.socket);
  Trial trial{globals.client, "",
              flags.dtype,    flags.hidden,
              flags.tokens,   flags.world_size > 0 ? flags.world_size : usual_world_size};
  if (trial.tokens.empty() && flags.cutoff) trial.tokens = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512};
  if (trial.tokens.empty()) trial.tokens = {1, 16, 128, 512};

  std::vector<Row> rows;
  std::string settings;
  for (const std::string& launch : flags.launches) {
    trial.launch = launch;
    const Row label{launch, std::to_string(trial.world_size)};
    flags.cutoff ? add_cutoff(rows, trial, label) : add_times(rows, trial, label);
    const bool all_one_shot = flags.cutoff && rows.back().back() == rows.back().at(3);
    settings +=
        fmt::format("one_shot_max_bytes = {}  # for {} launch{}\n", rows.back().back(), launch,
                    all_one_shot ? "; it is the largest size tried, so try more --tokens" : "");
  }
  if (!flags.cutoff) {
    return print_records(globals.json, "results",
                         {"launch", "ranks", "tokens", "hidden", "dtype", "latency_us", "result"},
                         std::move(rows));
  }
  print_records(
      globals.json, "results",
      {"launch", "ranks", "tokens", "bytes", "one_shot_us", "two_shot_us", "one_shot_max_bytes"},
      std::move(rows));
  if (!globals.json) fmt::print("\n{}", settings);
}

}  // namespace commd::cli
