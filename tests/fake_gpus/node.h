// Eight GPUs that compute nothing, but keep CUDA's rules for contexts and for access to memory.
//
// Every process appends what it does to the file FAKE_GPUS_LOG, as "PID EVENT TEXT". The events are
// `context`, `loading`, `launch` and `violation`. These variables describe the node:
//
//   FAKE_GPUS_PEERS       `pairs` or `none` limits the peer access that the driver reports
//   FAKE_GPUS_LOST        "2,5": stores from GPU 2 to GPU 5 vanish, though the driver allows them
//   FAKE_GPUS_NO_IMPORT   a process cannot import memory from a GPU that it does not see
//   FAKE_GPUS_FULL        a GPU with no room for a context or an allocation
//   FAKE_GPUS_NO_ROOM_TO_MAP  mapping a peer's memory runs out of memory
//   FAKE_GPUS_LOAD_MS     how long a context takes to load its first kernel
//   FAKE_GPUS_LOAD_ERROR  the cudaError_t with which loading fails
//   FAKE_GPUS_MPS, FAKE_GPUS_MULTICAST, CUDA_VISIBLE_DEVICES
//
// A GPU is a number on the node, and an ordinal is its place among those that a process sees.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fake {

inline constexpr int kGpus = 8;
/// The owner of host memory and of multicast addresses.
inline constexpr int kNoGpu = -1;

/// Of FAKE_GPUS_`name`.
std::string_view setting(const char* name);
int number_setting(const char* name, int otherwise = 0);
void report(std::string_view event, std::string_view text);

const std::vector<int>& visible_gpus();
bool has_peer_access(int gpu, int owner);

/// False if the GPU is full.
bool open_context(int ordinal);
/// The calling thread's, as ordinals.
std::vector<int>& context_stack();
/// With no context, the runtime opens that of ordinal 0. That is a violation.
int current_gpu(std::string_view caller);

struct Range {
  std::size_t bytes;
  int owner;
  unsigned users = 0;  ///< A bit for each GPU.
};

void note_mapped(const void* start, Range range);
void note_unmapped(const void* start);
std::optional<Range> find_range(const void* address);

/// Reports a violation unless `gpu` may access the address.
void require_access(int gpu, const void* address, std::string_view what);

}  // namespace fake
