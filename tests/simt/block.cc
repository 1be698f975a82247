#include "tests/simt/block.h"

#include <link.h>

#include <atomic>
#include <boost/context/fiber.hpp>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <span>
#include <string_view>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

namespace commd::simt {
namespace {

using boost::context::fiber;

[[noreturn]] void die(const char* reason) {
  std::fprintf(stderr, "the kernel is wrong: %s\n", reason);
  std::abort();
}

template <class T>
T take_any(std::vector<T>& items, std::minstd_rand& random) {
  std::swap(items[random() % items.size()], items.back());
  const T item = items.back();
  items.pop_back();
  return item;
}

class StoreBuffer {
 public:
  struct Store {
    std::uint64_t bits;
    std::size_t bytes;

    void land(void* to) const {
      const auto as = [&]<class T>(T value) {
        std::atomic_ref(*static_cast<T*>(to)).store(value, std::memory_order_release);
      };
      if (bytes == 8) as(bits);
      if (bytes == 4) as(static_cast<std::uint32_t>(bits));
      if (bytes < 4) std::memcpy(to, &bits, bytes);
    }
  };

  /// Stores to one address keep their order.
  void add(void* to, Store store) {
    const auto [entry, is_new] = stores_.try_emplace(to, store);
    if (is_new) return addresses_.push_back(to);
    std::exchange(entry->second, store).land(to);
  }

  void land(std::size_t count, std::minstd_rand& random) {
    for (; count > 0 && !addresses_.empty(); --count) {
      const auto node = stores_.extract(take_any(addresses_, random));
      node.mapped().land(node.key());
    }
  }

  [[nodiscard]] std::size_t size() const { return addresses_.size(); }

 private:
  std::unordered_map<void*, Store> stores_;
  std::vector<void*> addresses_;
};

class Block {
 public:
  Block(const Launch& launch, int index)
      : launch(launch),
        index(index),
        random_(launch.seed * 131 + index + 1),
        warps_(launch.threads / 32),
        fibers_(launch.threads) {}

  void run() {
    constexpr std::size_t kStackBytes = 24'000;
    for (int each = 0; each < launch.threads; ++each) {
      fibers_[each] = {std::allocator_arg, boost::context::fixedsize_stack(kStackBytes),
                       [this](fiber&& scheduler) {
                         scheduler_ = std::move(scheduler);
                         launch.kernel();
                         return std::move(scheduler_);
                       }};
      ready_.push_back(each);
    }
    int running = launch.threads;
    for (unsigned turn = 1; !ready_.empty(); ++turn) {
      thread = take_any(ready_, random_);
      fibers_[thread] = std::move(fibers_[thread]).resume();
      if (!fibers_[thread]) --running;
      if (turn % 512 == 0) let_time_pass();
    }
    if (running != 0) die("threads wait for others that will not come");
    while (stores_.size() > 0) let_time_pass();
  }

  void yield() {
    ready_.push_back(thread);
    park();
  }

  const std::array<std::uint64_t, 32>& gather(std::string_view instruction, std::uint64_t value) {
    Warp& warp = warps_[thread / 32];
    if (!warp.waiting.empty() && warp.instruction != instruction) die("a warp's lanes have parted");
    warp.instruction = instruction;
    auto& values = warp.values.at(warp.rounds % 2);
    values.at(thread % 32) = value;
    if (meet(warp.waiting, 32)) ++warp.rounds;
    return values;
  }

  bool barrier(int number, bool vote, int threads) {
    Barrier& barrier = barriers_.at(number);
    bool& any = barrier.votes.at(barrier.rounds % 2);
    any = vote || (any && !barrier.waiting.empty());
    if (meet(barrier.waiting, threads)) ++barrier.rounds;
    return any;
  }

  void store(void* to, StoreBuffer::Store store) {
    launch.is_remote(to) ? stores_.add(to, store) : store.land(to);
  }
  void fence() { stores_.land(stores_.size(), random_); }

  const Launch& launch;
  const int index;
  int thread = 0;

 private:
  struct Warp {
    std::vector<int> waiting;
    std::string_view instruction;
    std::array<std::array<std::uint64_t, 32>, 2> values{};
    unsigned rounds = 0;
  };

  struct Barrier {
    std::vector<int> waiting;
    std::array<bool, 2> votes{};
    unsigned rounds = 0;
  };

  void park() { scheduler_ = std::move(scheduler_).resume(); }

  /// True for the last to come.
  bool meet(std::vector<int>& waiting, std::size_t count) {
    if (waiting.size() + 1 < count) {
      waiting.push_back(thread);
      park();
      return false;
    }
    ready_.insert(ready_.end(), waiting.begin(), waiting.end());
    waiting.clear();
    return true;
  }

  void let_time_pass() {
    stores_.land((stores_.size() + random_() % 32) / 32, random_);
    if (random_() % 256 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    std::this_thread::yield();
  }

  std::minstd_rand random_;
  StoreBuffer stores_;
  std::vector<Warp> warps_;
  std::vector<fiber> fibers_;
  fiber scheduler_;
  std::vector<int> ready_;
  std::array<Barrier, 2> barriers_;
};

thread_local Block* current = nullptr;

/// Shared memory is this library's thread-local storage. On a GPU it starts out as anything.
void scramble_shared_memory() {
  current = nullptr;  // Its first use allocates that storage.
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* own) {
        for (const auto& header : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
          const auto offset = reinterpret_cast<std::uintptr_t>(own) -
                              reinterpret_cast<std::uintptr_t>(library->dlpi_tls_data);
          if (header.p_type == PT_TLS && offset < header.p_memsz)
            std::memset(library->dlpi_tls_data, 0xA5, header.p_memsz);
        }
        return 0;
      },
      static_cast<void*>(&current));
}

}  // namespace

void run(const Launch& launch) {
  std::vector<std::jthread> threads;
  threads.reserve(launch.blocks);
  for (int index = 0; index < launch.blocks; ++index) {
    threads.emplace_back([&launch, index] {
      scramble_shared_memory();
      Block block(launch, index);
      current = &block;
      block.run();
      current = nullptr;
    });
  }
}

int thread_index() { return current->thread; }
int block_index() { return current->index; }
int grid_blocks() { return current->launch.blocks; }
void yield() { current->yield(); }
const std::array<std::uint64_t, 32>& gather(const char* instruction, std::uint64_t value) {
  return current->gather(instruction, value);
}
bool barrier(bool vote) { return current->barrier(0, vote, current->launch.threads); }
bool barrier(bool vote, int threads) { return current->barrier(1, vote, threads); }
void store(void* to, std::uint64_t bits, std::size_t bytes) { current->store(to, {bits, bytes}); }
void fence() { current->fence(); }

}  // namespace commd::simt
