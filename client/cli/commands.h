// commctl's commands. Each throws an Error if it cannot do its job.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "commd/commd.h"
#include "proto/convert.h"

namespace commd::cli {

struct Globals {
  ClientOptions client;
  bool json = false;
};

struct SpecFlags {
  int world_size = 0;
  NewSizes sizes;
  Shape options;  ///< Its sizes are not used.
  std::string launch = "auto";
  std::vector<std::uint32_t> allowed_uids;
  int nodes = 1;
  bool no_peer_access = false;
};

struct ChangeFlags {
  bool force = false;
  bool dry_run = false;
};

struct BenchFlags {
  int world_size = 0;  ///< 0 means one rank for each GPU, and at least two.
  std::int64_t hidden = 4096;
  std::vector<std::int64_t> tokens;  ///< Empty means a usual few.
  std::string dtype = "bfloat16";
  std::vector<std::string> launches{"inline", "daemon"};
  bool cutoff = false;
};

struct HealthFlags {
  double wait_s = 0;
  double timeout_s = 5;
};

struct TopFlags {
  double interval_s = 1;
  std::int64_t count = 0;  ///< 0 means no end.
};

inline std::chrono::milliseconds to_millis(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

void show_devices(const Globals& globals);
void list_buffers(const Globals& globals, bool all_namespaces);
void describe_buffer(const Globals& globals, const std::string& name);
void estimate_buffer(const Globals& globals, const SpecFlags& flags);
void create_buffer(const Globals& globals, const std::string& name, const SpecFlags& flags,
                   const std::vector<std::string>& devices);
void destroy_buffer(const Globals& globals, const std::string& name, bool force);
void resize_buffer(const Globals& globals, const std::string& name, const NewSizes& sizes,
                   const ChangeFlags& flags);
void suspend_buffer(const Globals& globals, const std::string& name, const ChangeFlags& flags);
void resume_buffer(const Globals& globals, const std::string& name, const ChangeFlags& flags);
void admit_ranks(const Globals& globals, const std::string& name, const std::vector<int>& ranks,
                 const ChangeFlags& flags);
void mask_ranks(const Globals& globals, const std::string& name, const std::vector<int>& ranks);
void make_token(const Globals& globals, int nodes);
void reset_buffer(const Globals& globals, const std::string& name, const std::string& token,
                  const ChangeFlags& flags);
void dump_buffer(const Globals& globals, const std::string& name);
/// `back` counts generations from the newest.
void trace_buffer(const Globals& globals, const std::string& name, int back);
/// An empty `name` means all. Returns only by throwing, or when the daemon ends the stream.
void watch_buffers(const Globals& globals, const std::string& name, bool all_namespaces);
void top(const Globals& globals, const TopFlags& flags, bool all_namespaces);
/// False if the daemon is draining.
bool health(const Globals& globals, const HealthFlags& flags);
void bench(const Globals& globals, const BenchFlags& flags);
/// False if a check failed.
bool doctor(const Globals& globals);

}  // namespace commd::cli
