#include <fmt/core.h>
#include <sys/resource.h>

#include <algorithm>

#include "client/cli/output.h"
#include "client/cli/self_test.h"
#include "client/control/connection.h"
#include "proto/convert.h"
#include "proto/platform/platform.h"

namespace commd::cli {
namespace {

class Checkup {
 public:
  explicit Checkup(const Globals& globals) : globals_(globals) {}

  bool run() {
    const bool reachable = check_daemon();
    check_driver(reachable);
    const bool has_peer_access = !uses_cuda() || check_peer_access();
    if (uses_cuda()) check_mps();
    if (uses_cuda() && daemon_.devices_size() > 1) check_shared_memory();
    check_limits();
    if (reachable && (!uses_cuda() || !own_gpus_.empty())) {
      if (has_peer_access) check_transfers("inline");
      check_transfers("daemon");
    }
    print_records(globals_.json, "checks", {"check", "result", "detail"}, rows_);
    return std::ranges::none_of(rows_, [](const Record& row) { return row[1] == Cell("fail"); });
  }

 private:
  [[nodiscard]] bool uses_cuda() const { return daemon_.backend() == v1::BACKEND_CUDA; }

  template <class... Args>
  void note(const std::string& check, const char* result, fmt::format_string<Args...> detail,
            Args&&... args) {
    rows_.push_back({check, result, fmt::format(detail, std::forward<Args>(args)...)});
  }

  bool check_daemon() {
    try {
      daemon_ =
          client::Connection(globals_.client.socket).call(&client::Connection::Stub::ListDevices);
    } catch (const Error& error) {
      note("daemon", "fail", "{}", error.what());
      return false;
    }
    note("daemon", "ok", "commd {} at {}, {} backend", daemon_.daemon_version(),
         globals_.client.socket, backend_name(daemon_.backend()));
    for (const std::string& problem : daemon_.problems())
      note("daemon", "fail", "{}", plain(problem));
    return true;
  }

  void check_driver(bool reachable) {
    try {
      own_gpus_ = platform_for(v1::BACKEND_CUDA).devices();
    } catch (const Error& error) {
      note("driver", uses_cuda() ? "fail" : "ok", "{}; {}", error.what(),
           uses_cuda() ? "give this container the daemon's GPUs"
                       : "only the host backend can run here");
      return;
    }
    const v1::Device& oldest =
        *std::ranges::min_element(own_gpus_, {}, &v1::Device::compute_capability);
    if (oldest.compute_capability() < kOldestArchitecture) {
      note("driver", "warn", "{} is sm_{}; use only GPUs of sm_{} or later", oldest.uuid(),
           oldest.compute_capability(), kOldestArchitecture);
    } else if (reachable && !uses_cuda()) {
      note("driver", "warn",
           "there is a GPU here, but the daemon is on the host backend; start it with --backend "
           "cuda");
    } else {
      note("driver", "ok", "{} x {}, with shareable virtual memory", own_gpus_.size(),
           oldest.name());
    }
  }

  bool check_peer_access() {
    const int count = daemon_.devices_size();
    for (const v1::Device& device : daemon_.devices()) {
      if (device.peer_uuids_size() == count - 1) continue;
      note("peer access", "warn",
           "{} reaches {} of the {} other GPUs; a buffer goes over NCCL unless `nvidia-smi topo "
           "-p2p w` shows its GPUs as OK",
           device.uuid(), device.peer_uuids_size(), count - 1);
      return false;
    }
    note("peer access", "ok", "{}",
         count == 1 ? "not needed with one GPU"
                    : "the driver allows it between all GPUs, and the launches below try it");
    return true;
  }

  void check_mps() {
    const bool in_daemon = std::ranges::all_of(daemon_.devices(), &v1::Device::mps);
    const bool here = !own_gpus_.empty() && std::ranges::all_of(own_gpus_, &v1::Device::mps);
    if (in_daemon && here) {
      note("mps", "ok",
           "on, so daemon launch and shared GPUs are fast; but a GPU fault or a kill in one client "
           "can reach all "
           "the others");
    } else if (in_daemon || here) {
      note("mps", "warn", "on only in {}; give both the same CUDA_MPS_PIPE_DIRECTORY and user",
           in_daemon ? "the daemon" : "this process");
    } else {
      note("mps", "ok",
           "off, which suits inline launch with a GPU for each rank; for daemon launch or shared "
           "GPUs, run `nvidia-cuda-mps-control -d` first");
    }
  }

  void check_shared_memory() {
    // About what NCCL takes for its rings and trees when it has no peer access.
    const std::int64_t needed_bytes = 60 * kMiB * std::max(daemon_.devices_size(), 8);
    const bool is_enough = daemon_.shm_free_bytes() >= needed_bytes;
    note("shared memory", is_enough ? "ok" : "warn", "the daemon has {} free in /dev/shm{}",
         human_bytes(daemon_.shm_free_bytes()),
         is_enough ? ""
                   : fmt::format(
                         "; NCCL needs {} for a buffer without peer access, so mount a larger one",
                         human_bytes(needed_bytes)));
  }

  void check_limits() {
    constexpr rlim_t kFilesNeeded = 256;
    rlimit files{};
    rlimit addresses{};
    getrlimit(RLIMIT_NOFILE, &files);
    getrlimit(RLIMIT_AS, &addresses);
    if (files.rlim_cur < kFilesNeeded) {
      note("limits", "warn", "only {} open files are allowed; run `ulimit -n {}`", files.rlim_cur,
           kFilesNeeded);
    } else if (addresses.rlim_cur != RLIM_INFINITY) {
      note("limits", "warn",
           "address space is limited, and a buffer reserves 33 GiB or more to grow into; run "
           "`ulimit -v unlimited`");
    } else {
      note("limits", "ok", "{} open files, unlimited address space", files.rlim_cur);
    }
  }

  /// The small call goes in one shot. The large one, with more than two ranks, goes in two.
  void check_transfers(const std::string& launch) {
    try {
      const int world_size = default_world_size(globals_.client.socket);
      const std::vector<double> times =
          run_self_test({globals_.client, launch, "bfloat16", 4096, {1, 256}, world_size});
      note(launch + " launch", "ok", "{} ranks match the reference; one token takes {:.1f} us",
           world_size, times.front());
    } catch (const Error& error) {
      const bool corrupt =
          std::string_view(error.what()).find("wrong result") != std::string_view::npos;
      note(launch + " launch", "fail", "{}{}", error.what(),
           corrupt ? "; if the GPUs talk over PCIe, turn off ACS and set the IOMMU to passthrough"
                   : "");
    }
  }

  const Globals& globals_;
  v1::ListDevicesResponse daemon_;
  std::vector<v1::Device> own_gpus_;
  std::vector<Record> rows_;
};

}  // namespace

bool doctor(const Globals& globals) { return Checkup(globals).run(); }

}  // namespace commd::cli
