// Stands in for NCCL on the host backend, so that buffers can span daemons where there is no GPU.
// It has the calls that commd makes, over TCP, and like NCCL's they do not block.
// Beside the stand-in for the GPUs, they run on their stream.
// Preloaded, it also makes unmapping a device's memory wait for the calls that are running, as a
// GPU's driver may. An abort waits for the writer of the FIFO that HOST_NCCL_ABORT_FIFO names.
#include <dlfcn.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/base/unique_fd.h"
#include "kernels/core/host_formats.h"

namespace {

constexpr int kRemoteError = 6;
constexpr int kInProgress = 7;

struct Id {
  sockaddr_in root;
  std::array<char, 128 - sizeof root> unused;
};

using commd::UniqueFd;

/// A socket for connecting and for blocking transfers, whose waits end at a stop.
struct Wire {
  UniqueFd fd{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)};

  /// On the interface that NCCL_SOCKET_IFNAME names, or else loopback.
  [[nodiscard]] sockaddr_in listen_somewhere() const {
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    const char* name = secure_getenv("NCCL_SOCKET_IFNAME");
    ifaddrs* all = nullptr;
    if (name != nullptr) getifaddrs(&all);
    for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr != nullptr && each->ifa_addr->sa_family == AF_INET &&
          std::strcmp(each->ifa_name, name) == 0)
        std::memcpy(&address, each->ifa_addr, sizeof address);
    }
    freeifaddrs(all);
    socklen_t length = sizeof address;
    if (bind(fd.get(), reinterpret_cast<sockaddr*>(&address), length) != 0) return {};
    listen(fd.get(), SOMAXCONN);
    getsockname(fd.get(), reinterpret_cast<sockaddr*>(&address), &length);
    return address;
  }

  [[nodiscard]] bool await(short event, const std::stop_token& stop) const {
    pollfd watched{fd.get(), event, 0};
    while (fd && !stop.stop_requested() && poll(&watched, 1, 10) <= 0) {
    }
    return watched.revents != 0;
  }

  [[nodiscard]] Wire accept_one(const std::stop_token& stop) const {
    return {UniqueFd(await(POLLIN, stop) ? accept4(fd.get(), nullptr, nullptr, SOCK_CLOEXEC) : -1)};
  }

  static Wire to(const sockaddr_in& address) {
    Wire wire;
    std::ignore =
        connect(wire.fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address);
    return wire;
  }

  // For what fits in one packet.
  template <class T>
  [[nodiscard]] bool put(const T& value, const std::stop_token& stop) const {
    return await(POLLOUT, stop) &&
           send(fd.get(), &value, sizeof value, MSG_NOSIGNAL) == sizeof value;
  }
  template <class T>
  [[nodiscard]] bool get(T& value, const std::stop_token& stop) const {
    return await(POLLIN, stop) && read(fd.get(), &value, sizeof value) == sizeof value;
  }
};

struct Member {
  int size;
  int rank;
  sockaddr_in address;  ///< Its port is 0 for a rank that stays out of a split.
};

/// Tells every rank of all, and ends early if its port is shut down.
void introduce(Wire root) {
  std::map<int, std::pair<Wire, Member>> ranks;
  for (Member member{1}; std::ssize(ranks) < member.size;) {
    Wire wire = root.accept_one({});
    if (!wire.get(member, {})) return;
    ranks[member.rank] = {std::move(wire), member};
  }
  for (const auto& [rank, to] : ranks) {
    for (const auto& [other, of] : ranks) std::ignore = to.first.put(of.second, {});
  }
}

struct Move {
  std::byte* data;
  std::size_t bytes;
};

/// Stands for a kernel, which a peer's failure does not end. Only success or an abort does.
class Kernel {
 public:
  Kernel() {
    const std::lock_guard lock(device().mutex);
    device().running.insert(number_ = ++device().launched);
  }
  ~Kernel() {
    const std::lock_guard lock(device().mutex);
    device().running.erase(number_);
  }
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;

  static void await_all() {
    std::unique_lock lock(device().mutex);
    const std::set<std::uint64_t>& running = device().running;
    for (const auto last = device().launched; !running.empty() && *running.begin() <= last;) {
      lock.unlock();
      usleep(200);
      lock.lock();
    }
  }

 private:
  struct Device {
    std::mutex mutex;
    std::uint64_t launched = 0;
    std::set<std::uint64_t> running;
  };

  static Device& device() {
    static Device& only = *new Device;  // Unmapping goes on while the process exits.
    return only;
  }

  std::uint64_t number_;
};

/// What one group asks of one communicator.
struct Batch {
  std::unique_ptr<Kernel> kernel;
  std::map<int, std::deque<Move>> sends;
  std::map<int, std::deque<Move>> receives;
  std::deque<std::vector<std::byte>> rooms;
  std::vector<std::function<void()>> sums;
};

template <class Function>
Function* find_cuda(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

using Ask = std::function<void(Batch&)>;

struct Comm {
  int size;
  int rank;
  std::vector<Wire> wires{};
  std::atomic<int> state = kInProgress;
  Batch batch{};
  std::jthread thread{};

  // For calls on a stream, which may run them after an abort. So they last until the process ends.
  void* stream = nullptr;
  std::vector<Ask> asks{};
  std::deque<std::function<void()>> launched{};
  std::stop_source aborted{};
  std::mutex running{};

  void launch() {
    auto& work = launched.emplace_back([this, all = std::exchange(asks, {})] {
      const std::lock_guard lock(running);
      if (aborted.stop_requested()) return;
      for (const Ask& ask : all) ask(batch);
      if (!move_all(aborted.get_token())) state = kRemoteError;
    });
    find_cuda<int(void*, void (*)(void*), void*)>("cudaLaunchHostFunc")(
        stream, [](void* data) { (*static_cast<std::function<void()>*>(data))(); }, &work);
  }

  template <class Work>
  void start(Work work) {
    if (thread.joinable()) thread.join();
    state = kInProgress;
    thread = std::jthread(
        [=, this](const std::stop_token& stop) { state = work(stop) ? 0 : kRemoteError; });
  }

  bool connect_all(const Wire& listener, const std::vector<Member>& members,
                   const std::stop_token& stop) {
    wires.resize(size);
    for (int peer = 0; peer < rank; ++peer) {
      wires[peer] = Wire::to(members[peer].address);
      if (!wires[peer].put(rank, stop)) return false;
    }
    for (int left = size - 1 - rank, peer = 0; left > 0; --left) {
      Wire wire = listener.accept_one(stop);
      if (!wire.get(peer, stop)) return false;
      wires.at(peer) = std::move(wire);
    }
    const int on = 1;
    for (const Wire& wire : wires)
      setsockopt(wire.fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    return true;
  }

  bool join(const Id& id, const std::stop_token& stop) {
    const Wire listener;
    const Wire root = Wire::to(id.root);
    std::vector<Member> members(size);
    return root.put(Member{size, rank, listener.listen_somewhere()}, stop) &&
           std::ranges::all_of(members, [&](Member& member) { return root.get(member, stop); }) &&
           connect_all(listener, members, stop);
  }

  bool split(bool joins, Comm** made, const std::stop_token& stop) const {
    const Wire listener;
    const Member own{size, rank, joins ? listener.listen_somewhere() : sockaddr_in{}};
    std::vector<Member> members(size, own);
    bool ok = true;
    for_peers([&](int peer) { ok = ok && wires[peer].put(own, stop); });
    for_peers([&](int peer) { ok = ok && wires[peer].get(members[peer], stop); });
    if (!ok || !joins) return ok;
    std::erase_if(members, [](const Member& member) { return member.address.sin_port == 0; });
    const auto place = std::ranges::find(members, rank, &Member::rank) - members.begin();
    auto* child = new Comm{static_cast<int>(members.size()), static_cast<int>(place)};
    ok = child->connect_all(listener, members, stop);
    child->state = 0;
    std::atomic_ref(*made).store(child);
    return ok;
  }

  bool move_all(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      std::vector<pollfd> waits;
      for (const bool out : {true, false}) {
        for (auto& [peer, moves] : out ? batch.sends : batch.receives) {
          while (!moves.empty()) {
            Move& move = moves.front();
            const ssize_t done =
                out ? send(wires[peer].fd.get(), move.data, move.bytes, MSG_DONTWAIT | MSG_NOSIGNAL)
                    : recv(wires[peer].fd.get(), move.data, move.bytes, MSG_DONTWAIT);
            if (done < 0 && errno == EAGAIN) break;
            if (done <= 0) return false;
            move = {move.data + done, move.bytes - done};
            if (move.bytes == 0) moves.pop_front();
          }
          if (!moves.empty())
            waits.push_back({wires[peer].fd.get(), static_cast<short>(out ? POLLOUT : POLLIN), 0});
        }
      }
      if (waits.empty()) break;
      poll(waits.data(), waits.size(), 10);
    }
    for (const auto& sum : std::exchange(batch.sums, {})) sum();
    batch = {};
    return true;
  }

  template <class Visit>
  void for_peers(Visit visit) const {
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank) visit(peer);
    }
  }
};

thread_local bool in_group = false;
thread_local std::vector<Comm*> touched;

int flush() {
  for (Comm* comm : std::exchange(touched, {})) {
    if (comm->stream != nullptr) {
      comm->launch();
      continue;
    }
    comm->batch.kernel = std::make_unique<Kernel>();
    comm->start([comm](const std::stop_token& stop) { return comm->move_all(stop); });
  }
  return kInProgress;
}

/// As in NCCL, it is an error to call a communicator that is not ready.
int enqueue(Comm* comm, void* stream, const Ask& ask) {
  constexpr int kInvalidUsage = 5;
  if (comm->state != 0) return kInvalidUsage;
  comm->stream = stream;
  stream != nullptr ? comm->asks.push_back(ask) : ask(comm->batch);
  if (std::ranges::count(touched, comm) == 0) touched.push_back(comm);
  return in_group ? 0 : flush();
}

commd::DType dtype_of(int type) {
  if (type == 9) return commd::DType::kBFloat16;
  return type == 6 ? commd::DType::kFloat16 : commd::DType::kFloat32;
}

/// Each addition is rounded. A `root` of -1 means every rank.
int sum_to(std::byte* data, std::size_t count, int type, int root, Comm* comm, void* stream) {
  const std::size_t bytes = count * commd::element_bytes(dtype_of(type));
  return enqueue(comm, stream, [=](Batch& batch) {
    const bool sums = root < 0 || root == comm->rank;
    std::vector<const std::byte*> parts(comm->size, data);
    comm->for_peers([&](int peer) {
      if (root < 0 || root == peer) batch.sends[peer].push_back({data, bytes});
      if (!sums) return;
      std::byte* room = batch.rooms.emplace_back(bytes).data();
      batch.receives[peer].push_back({room, bytes});
      parts[peer] = room;
    });
    if (!sums) return;
    batch.sums.emplace_back([=] {
      commd::host::with_format(dtype_of(type), [&]<class Format>(Format) {
        using Bits = Format::Bits;
        for (std::size_t i = 0; i < count; ++i) {
          Bits sum = reinterpret_cast<const Bits*>(parts.back())[i];
          for (auto part = parts.rbegin() + 1; part != parts.rend(); ++part) {
            sum = Format::narrow(Format::widen(sum) +
                                 Format::widen(reinterpret_cast<const Bits*>(*part)[i]));
          }
          reinterpret_cast<Bits*>(data)[i] = sum;
        }
      });
    });
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are NCCL's
#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT void commd_takes_host_memory() {}
EXPORT const char* ncclGetErrorString(int /*result*/) { return "a peer has gone"; }
EXPORT const char* ncclGetLastError(Comm* /*comm*/) { return ""; }

EXPORT int ncclGetVersion(int* version) {
  *version = 22800;
  return 0;
}

EXPORT int ncclGetUniqueId(Id* id) {
  Wire root;
  *id = {root.listen_somewhere()};
  std::thread(introduce, std::move(root)).detach();
  return 0;
}

EXPORT int ncclCommInitRankConfig(Comm** made, int size, Id id, int rank, void* /*config*/) {
  Comm* comm = *made = new Comm{size, rank};
  comm->start([comm, id](const std::stop_token& stop) { return comm->join(id, stop); });
  return kInProgress;
}

/// Ranks keep their order, and have one colour or none. The child does not block either.
EXPORT int ncclCommSplit(Comm* comm, int colour, int /*key*/, Comm** made, void* /*config*/) {
  comm->start([=](const std::stop_token& stop) { return comm->split(colour >= 0, made, stop); });
  return kInProgress;
}

EXPORT int ncclCommAbort(Comm* comm) {
  if (const char* fifo = secure_getenv("HOST_NCCL_ABORT_FIFO")) std::ifstream(fifo).get();
  comm->thread = {};
  comm->aborted.request_stop();
  std::unique_lock lock(comm->running);
  comm->wires.clear();
  lock.unlock();
  if (auto* get_device = find_cuda<int(int*)>("cudaGetDevice")) {
    // NCCL selects the communicator's device, and afterwards the thread's own again.
    int device = 0;
    get_device(&device);
    find_cuda<int(int)>("cudaSetDevice")(device);
    static auto& kept = *new std::vector<Comm*>;
    static auto& mutex = *new std::mutex;
    const std::lock_guard keeping(mutex);
    kept.push_back(comm);
    return 0;
  }
  delete comm;
  Kernel::await_all();
  return 0;
}

EXPORT int munmap(void* start, std::size_t bytes) noexcept {
  static auto* const next =
      reinterpret_cast<int (*)(void*, std::size_t)>(dlsym(RTLD_NEXT, "munmap"));
  if (bytes >= (2 << 20)) Kernel::await_all();  // A shared page is smaller.
  return next(start, bytes);
}

EXPORT int ncclCommGetAsyncError(Comm* comm, int* state) {
  *state = comm->state;
  return 0;
}

EXPORT int ncclGroupStart() {
  in_group = true;
  return 0;
}

EXPORT int ncclGroupEnd() {
  in_group = false;
  return flush();
}

EXPORT int ncclSend(std::byte* data, std::size_t bytes, int /*type*/, int peer, Comm* comm,
                    void* stream) {
  return enqueue(comm, stream, [=](Batch& batch) { batch.sends[peer].push_back({data, bytes}); });
}

EXPORT int ncclRecv(std::byte* data, std::size_t bytes, int /*type*/, int peer, Comm* comm,
                    void* stream) {
  return enqueue(comm, stream,
                 [=](Batch& batch) { batch.receives[peer].push_back({data, bytes}); });
}

EXPORT int ncclAllGather(std::byte* own, std::byte* all, std::size_t bytes, int /*type*/,
                         Comm* comm, void* stream) {
  return enqueue(comm, stream, [=](Batch& batch) {
    std::memcpy(all + comm->rank * bytes, own, bytes);
    comm->for_peers([&](int peer) {
      batch.sends[peer].push_back({own, bytes});
      batch.receives[peer].push_back({all + peer * bytes, bytes});
    });
  });
}

// These work only in place.

EXPORT int ncclBroadcast(void* /*same*/, std::byte* data, std::size_t bytes, int /*type*/, int root,
                         Comm* comm, void* stream) {
  return enqueue(comm, stream, [=](Batch& batch) {
    if (root != comm->rank) return batch.receives[root].push_back({data, bytes});
    comm->for_peers([&](int peer) { batch.sends[peer].push_back({data, bytes}); });
  });
}

EXPORT int ncclAllReduce(void* /*same*/, std::byte* data, std::size_t count, int type, int /*op*/,
                         Comm* comm, void* stream) {
  return sum_to(data, count, type, -1, comm, stream);
}

EXPORT int ncclReduce(void* /*same*/, std::byte* data, std::size_t count, int type, int /*op*/,
                      int root, Comm* comm, void* stream) {
  return sum_to(data, count, type, root, comm, stream);
}
// NOLINTEND(readability-identifier-naming)
