// Real traffic for `bench` and `doctor`: worker processes that run the fused operation through the
// daemon, check it against a reference and time it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "client/cli/commands.h"

namespace commd::cli {

/// commctl starts itself with this as its first argument, once for each rank.
inline constexpr const char* kRankCommand = "--trial-rank";

/// In place of a launch mode: NCCL's own all-reduce, with no daemon and no norm.
inline constexpr const char* kPlainNccl = "nccl";

struct SelfTest {
  ClientOptions client;
  std::string launch;
  std::string dtype;
  std::int64_t hidden = 0;
  std::vector<std::int64_t> tokens;
  int world_size = 0;
  Algorithm algorithm = Algorithm::kAuto;
};

/// Microseconds a call for each token count, on the slowest rank. Throws if any result is wrong.
std::vector<double> run_self_test(const SelfTest& self_test);

/// One rank's part. Ranks take the devices that both it and the daemon see, in turn. For
/// kPlainNccl, `buffer` is NCCL's id in hexadecimal.
std::vector<double> run_self_test_rank(const SelfTest& self_test, const std::string& buffer,
                                       int rank);

/// The child's main(). `arguments` are those after kRankCommand.
int self_test_rank_main(const std::vector<std::string>& arguments);

/// The ordinals here of the daemon's devices.
std::vector<int> shared_devices(const std::string& socket);

/// One for each shared device, and at least two.
int default_world_size(const std::string& socket);

}  // namespace commd::cli
