#include "tests/fake_gpus/node.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <list>
#include <map>
#include <mutex>
#include <numeric>
#include <set>
#include <sstream>

namespace fake {
namespace {

struct Process {
  std::mutex mutex;
  std::set<int> contexts;
  std::map<std::uintptr_t, Range> ranges;
};

Process& process() {
  static Process& only = *new Process;  // Threads go on while the process exits.
  return only;
}

}  // namespace

std::string_view setting(const char* name) {
  const char* value = secure_getenv((std::string("FAKE_GPUS_") + name).c_str());
  return value == nullptr ? "" : value;
}

int number_setting(const char* name, int otherwise) {
  return setting(name).empty() ? otherwise : std::stoi(std::string(setting(name)));
}

void report(std::string_view event, std::string_view text) {
  std::ofstream(std::string(setting("LOG")), std::ios::app)
      << fmt::format("{} {} {}\n", getpid(), event, text);
}

const std::vector<int>& visible_gpus() {
  static const auto& gpus = *[] {
    auto* listed = new std::vector<int>(kGpus);
    std::iota(listed->begin(), listed->end(), 0);
    if (const char* text = secure_getenv("CUDA_VISIBLE_DEVICES")) {
      listed->clear();
      std::istringstream words(text);
      for (std::string word; std::getline(words, word, ',');) listed->push_back(std::stoi(word));
    }
    return listed;
  }();
  return gpus;
}

bool has_peer_access(int gpu, int owner) {
  const std::string_view peers = setting("PEERS");
  return gpu == owner || owner == kNoGpu || peers.empty() ||
         (peers == "pairs" && gpu / 2 == owner / 2);
}

bool open_context(int ordinal) {
  const int gpu = visible_gpus().at(ordinal);
  if (gpu == number_setting("FULL", kNoGpu)) return false;
  const std::lock_guard lock(process().mutex);
  if (process().contexts.insert(gpu).second) report("context", std::to_string(gpu));
  return true;
}

std::vector<int>& context_stack() {
  // It must outlast the thread's other objects, whose destructors pop it.
  thread_local std::vector<int>* stack = nullptr;
  if (stack == nullptr) {
    static auto& all = *new std::list<std::vector<int>>;
    const std::lock_guard lock(process().mutex);
    stack = &all.emplace_back();
  }
  return *stack;
}

int current_gpu(std::string_view caller) {
  if (context_stack().empty()) {
    report("violation", fmt::format("{} was called with no context", caller));
    open_context(0);
    context_stack().push_back(0);
  }
  return visible_gpus().at(context_stack().back());
}

void note_mapped(const void* start, Range range) {
  const std::lock_guard lock(process().mutex);
  process().ranges.insert_or_assign(reinterpret_cast<std::uintptr_t>(start), range);
}

void note_unmapped(const void* start) {
  const std::lock_guard lock(process().mutex);
  process().ranges.erase(reinterpret_cast<std::uintptr_t>(start));
}

std::optional<Range> find_range(const void* address) {
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  const std::lock_guard lock(process().mutex);
  const auto after = process().ranges.upper_bound(number);
  if (after == process().ranges.begin()) return std::nullopt;
  const auto& [start, range] = *std::prev(after);
  return number - start < range.bytes ? std::optional(range) : std::nullopt;
}

void require_access(int gpu, const void* address, std::string_view what) {
  const std::optional<Range> range = find_range(address);
  if (!range) return report("violation", fmt::format("{} is not mapped", what));
  if ((range->users >> gpu & 1) == 0)
    report("violation",
           fmt::format("GPU {} has no access to {}, on GPU {}", gpu, what, range->owner));
}

}  // namespace fake
