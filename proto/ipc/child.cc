#include "proto/ipc/child.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "kernels/base/fail.h"

namespace commd {

Child::Child(std::vector<std::string> arguments) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_errno("open a pipe");
  output_ = UniqueFd(ends[0]);
  const UniqueFd input(ends[1]);
  std::vector<char*> argv(arguments.size() + 1);
  std::ranges::transform(arguments, argv.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.get(), STDOUT_FILENO);
  const int error = posix_spawn(&pid_, "/proc/self/exe", &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail_errno("start a process", error);
}

std::string Child::finish(const std::function<bool()>& gives_up) const {
  constexpr int kIntervalMs = 100;
  std::string text;
  std::array<char, 512> part{};
  for (pollfd watched{output_.get(), POLLIN, 0};;) {
    if (gives_up && gives_up()) kill(pid_, SIGKILL);
    if (poll(&watched, 1, kIntervalMs) <= 0) continue;
    const ssize_t length = read(output_.get(), part.data(), part.size());
    if (length <= 0) break;
    text.append(part.data(), length);
  }
  waitpid(pid_, nullptr, 0);
  return text;
}

}  // namespace commd
