// The processes of a self-test. A child prints its times, or an error code and message.
#include "client/cli/self_test.h"

#include <absl/strings/escaping.h>
#include <fmt/core.h>

#include <algorithm>
#include <random>
#include <sstream>

#include "client/cli/activity.h"
#include "client/control/connection.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "proto/ipc/child.h"
#include "proto/platform/nccl.h"
#include "proto/platform/platform.h"

namespace commd::cli {
std::vector<int> shared_devices(const std::string& socket) {
  const auto reply = client::Connection(socket).call(&client::Connection::Stub::ListDevices);
  const std::vector<v1::Device>& own = platform_for(reply.backend()).devices();
  std::vector<int> shared;
  for (int index = 0; index < std::ssize(own); ++index) {
    if (std::ranges::count(reply.devices(), own[index].uuid(), &v1::Device::uuid) > 0)
      shared.push_back(index);
  }
  if (shared.empty()) fail(ErrorCode::kUnavailable, "this process sees none of the daemon's GPUs");
  return shared;
}

int default_world_size(const std::string& socket) {
  return std::clamp(static_cast<int>(shared_devices(socket).size()), 2, kMaxRanks);
}

std::vector<double> run_self_test(const SelfTest& self_test) {
  std::string buffer = fmt::format("commctl-{:08x}", std::random_device()());
  if (self_test.launch == kPlainNccl) {
    const nccl::UniqueId id = nccl::Library(nccl::kDefaultLibrary).make_id();
    buffer = absl::BytesToHexString({id.bytes.data(), id.bytes.size()});
  }
  const Activity activity(fmt::format("Checking and timing {} launch on {} ranks", self_test.launch,
                                      self_test.world_size));
  std::vector<Child> children;
  for (int rank = 0; rank < self_test.world_size; ++rank) {
    std::vector<std::string> arguments{"commctl",
                                       kRankCommand,
                                       self_test.client.socket,
                                       self_test.client.name_space,
                                       self_test.launch,
                                       self_test.dtype,
                                       std::to_string(self_test.hidden),
                                       std::to_string(self_test.world_size),
                                       std::to_string(static_cast<int>(self_test.algorithm)),
                                       buffer,
                                       std::to_string(rank)};
    for (const std::int64_t tokens : self_test.tokens) arguments.push_back(std::to_string(tokens));
    children.emplace_back(std::move(arguments));
  }

  std::vector<double> slowest(self_test.tokens.size());
  std::vector<Error> errors;
  for (const Child& child : children) {
    std::istringstream answer(child.finish());
    std::string word;
    answer >> word;
    if (word == "ok") {
      for (double& worst : slowest) {
        double time = 0;
        answer >> time;
        worst = std::max(worst, time);
      }
    } else if (int code = 0; answer >> code >> std::ws && std::getline(answer, word)) {
      errors.emplace_back(static_cast<ErrorCode>(code), word);
    } else {
      errors.emplace_back(ErrorCode::kInternal, "a worker crashed");
    }
  }
  if (errors.empty()) return slowest;
  // The ranks that merely saw another one go know least.
  throw Error(*std::ranges::min_element(
      errors, {}, [](const Error& error) { return error.code() == ErrorCode::kAborted; }));
}

int self_test_rank_main(const std::vector<std::string>& arguments) {
  try {
    auto next = [&, index = std::size_t{0}]() mutable { return arguments.at(index++); };
    SelfTest self_test{{next(), next(), 0.0}, next(), next(),
                       std::stoll(next()),    {},     std::stoi(next())};
    self_test.algorithm = static_cast<Algorithm>(std::stoi(next()));
    const std::string buffer = next();
    const int rank = std::stoi(next());
    constexpr std::size_t kFixedArguments = 9;
    while (self_test.tokens.size() + kFixedArguments < arguments.size())
      self_test.tokens.push_back(std::stoll(next()));
    const std::vector<double> times = run_self_test_rank(self_test, buffer, rank);
    fmt::print("ok");
    for (const double time : times) fmt::print(" {}", time);
    return EXIT_SUCCESS;
  } catch (const Error& error) {
    fmt::print("error {} {}\n", static_cast<int>(error.code()), error.what());
    return EXIT_FAILURE;
  }
}

}  // namespace commd::cli
