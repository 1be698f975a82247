#include "proto/platform/nccl.h"

#include <dlfcn.h>

#include <atomic>
#include <climits>
#include <cstdlib>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd::nccl {
namespace {

constexpr int kInProgress = 7;
constexpr int kUint8 = 1;
constexpr int kSum = 0;
/// Much older ones keep one job for all of a thread's communicators that do not block.
constexpr int kOldestVersion = 22800;

/// ncclConfig_t as of 2.18. Later ones give their other fields the defaults.
struct Settings {
  std::size_t size = sizeof(Settings);
  unsigned magic = 0xCAFEBEEF;
  unsigned version = 21800;
  int blocking = 0;
  int cga_cluster_size = INT_MIN;
  int min_ctas = INT_MIN;
  int max_ctas = INT_MIN;
  const char* net_name = nullptr;
  int split_share = INT_MIN;
  int traffic_class = INT_MIN;
};

Settings settings_for(Mode mode) {
  const int blocks = mode.is_small ? 1 : INT_MIN;
  return {.blocking = mode.blocking ? 1 : 0, .min_ctas = blocks, .max_ctas = blocks};
}

int type_of(DType dtype) {
  constexpr std::array kTypes{9, 6, 7};
  return kTypes.at(static_cast<std::size_t>(dtype));
}

}  // namespace

bool is_p2p_disabled() {
  const auto is = [](const char* variable, std::string_view value) {
    const char* text = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
    return text != nullptr && text == value;
  };
  return is("NCCL_P2P_DISABLE", "1") || is("NCCL_P2P_LEVEL", "LOC") || is("NCCL_P2P_LEVEL", "0");
}

struct Library::Functions {
  template <class Function>
  struct Symbol {
    Function* call;

    Symbol(void* library, const char* name)
        : call(reinterpret_cast<Function*>(dlsym(library, name))) {
      if (call == nullptr) fail(ErrorCode::kUnavailable, "it has no {}", name);
    }
  };
  using Count = std::size_t;

  void* library;
  Symbol<int(int*)> version{library, "ncclGetVersion"};
  Symbol<const char*(int)> error_text{library, "ncclGetErrorString"};
  Symbol<const char*(void*)> last_error{library, "ncclGetLastError"};
  Symbol<int(UniqueId*)> make_id{library, "ncclGetUniqueId"};
  Symbol<int(void**, int, UniqueId, int, void*)> init{library, "ncclCommInitRankConfig"};
  Symbol<int(void*, int, int, void**, void*)> split{library, "ncclCommSplit"};
  Symbol<int(void*)> abort{library, "ncclCommAbort"};
  Symbol<int(void*, int*)> state{library, "ncclCommGetAsyncError"};
  Symbol<int()> group_start{library, "ncclGroupStart"};
  Symbol<int()> group_end{library, "ncclGroupEnd"};
  Symbol<int(const void*, void*, Count, int, int, void*, void*)> all_reduce{library,
                                                                            "ncclAllReduce"};
  Symbol<int(const void*, void*, Count, int, int, int, void*, void*)> reduce{library, "ncclReduce"};
  Symbol<int(const void*, void*, Count, int, int, void*, void*)> broadcast{library,
                                                                           "ncclBroadcast"};
  Symbol<int(const void*, void*, Count, int, void*, void*)> all_gather{library, "ncclAllGather"};
  Symbol<int(const void*, Count, int, int, void*, void*)> send{library, "ncclSend"};
  Symbol<int(void*, Count, int, int, void*, void*)> receive{library, "ncclRecv"};
};

Library::Library(const std::string& path) {
  try {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the text for each thread
    if (library == nullptr) fail(ErrorCode::kUnavailable, "{}", plain(dlerror()));
    api_ = std::make_unique<Functions>(Functions{library});
    int version = 0;
    check(api_->version.call(&version));
    if (version < kOldestVersion) fail(ErrorCode::kUnavailable, "it is older than 2.28");
  } catch (const Error& error) {
    fail(ErrorCode::kUnavailable, "cannot load NCCL from {}: {}", quote(path), error.what());
  }
}

Library::~Library() = default;

void Library::check(int result) const {
  if (result == 0 || result == kInProgress) return;
  const std::string_view text = api_->error_text.call(result);
  const std::string detail = plain(api_->last_error.call(nullptr));
  fail(ErrorCode::kUnavailable, "NCCL: {}{}{}", text.substr(0, text.find(" (")),
       detail.empty() ? "" : ": ", detail);
}

UniqueId Library::make_id() const {
  UniqueId id{};
  check(api_->make_id.call(&id));
  return id;
}

void Library::group(const std::function<void()>& calls) const {
  check(api_->group_start.call());
  try {
    calls();
  } catch (const Error&) {
    api_->group_end.call();
    throw;
  }
  check(api_->group_end.call());
}

bool Library::takes_host_memory() const {
  return dlsym(api_->library, "commd_takes_host_memory") != nullptr;
}

Communicator::Communicator(const Library& library, void* handle, void* stream)
    : library_(library), api_(*library.api_), stream_(stream), handle_(handle) {}

Communicator::Communicator(const Library& library, const UniqueId& id, int size, int rank,
                           void* stream, Mode mode)
    : Communicator(library, nullptr, stream) {
  Settings settings = settings_for(mode);
  library_.check(api_.init.call(&handle_, size, id, rank, &settings));
}

/// Aborting the parent ends a split.
Communicator::~Communicator() {
  if (handle_ != nullptr) api_.abort.call(handle_);
  if (child_ != nullptr) api_.abort.call(child_);
}

void Communicator::split(bool joins, Mode mode) {
  constexpr int kNoColour = -1;
  Settings settings = settings_for(mode);
  library_.check(api_.split.call(handle_, joins ? 0 : kNoColour, 0, &child_, &settings));
}

std::unique_ptr<Communicator> Communicator::take_child(void* stream) {
  void* child = std::atomic_ref(child_).exchange(nullptr);
  return std::unique_ptr<Communicator>(
      child == nullptr ? nullptr : new Communicator(library_, child, stream));
}

bool Communicator::is_ready() const {
  int state = 0;
  library_.check(api_.state.call(handle_, &state));
  library_.check(state);
  return state == 0;
}

void Communicator::all_reduce(void* data, std::int64_t bytes, DType dtype) const {
  library_.check(api_.all_reduce.call(data, data, bytes / element_bytes(dtype), type_of(dtype),
                                      kSum, handle_, stream_));
}

void Communicator::reduce(void* data, std::int64_t bytes, DType dtype, int root) const {
  library_.check(api_.reduce.call(data, data, bytes / element_bytes(dtype), type_of(dtype), kSum,
                                  root, handle_, stream_));
}

void Communicator::broadcast(void* data, std::int64_t bytes, int root) const {
  library_.check(api_.broadcast.call(data, data, bytes, kUint8, root, handle_, stream_));
}

void Communicator::all_gather(const void* own, void* all, std::int64_t own_bytes) const {
  library_.check(api_.all_gather.call(own, all, own_bytes, kUint8, handle_, stream_));
}

void Communicator::send(const void* data, std::int64_t bytes, int peer) const {
  library_.check(api_.send.call(data, bytes, kUint8, peer, handle_, stream_));
}

void Communicator::receive(void* data, std::int64_t bytes, int peer) const {
  library_.check(api_.receive.call(data, bytes, kUint8, peer, handle_, stream_));
}

}  // namespace commd::nccl
