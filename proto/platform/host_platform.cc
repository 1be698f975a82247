#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <limits>
#include <map>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "proto/platform/platform.h"

namespace commd {
namespace {

constexpr int kUnbacked = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

/// The pages that have been touched, of the allocations that this process has open.
std::int64_t resident_bytes() {
  std::map<ino_t, std::int64_t> blocks;
  std::error_code error;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd", error)) {
    struct stat info{};
    if (read_symlink(file, error).native().starts_with("/memfd:commd") &&
        stat(file.path().c_str(), &info) == 0)
      blocks[info.st_ino] = info.st_blocks;
  }
  std::int64_t bytes = 0;
  for (const auto& [inode, count] : blocks) bytes += count * S_BLKSIZE;
  return bytes;
}

std::int64_t available_bytes() {
  std::int64_t available = std::numeric_limits<std::int64_t>::max() / 2;
  std::ifstream meminfo("/proc/meminfo");
  for (std::string word; meminfo >> word;) {
    std::int64_t kib = 0;
    if (word == "MemAvailable:" && meminfo >> kib) available = kib * kKiB;
  }
  // In a container the kernel kills at the cgroup's limit. Cached files would make way.
  std::int64_t limit = 0;
  if (!(std::ifstream("/sys/fs/cgroup/memory.max") >> limit)) return available;
  std::ifstream usage("/sys/fs/cgroup/memory.stat");
  std::string kind;
  for (std::int64_t bytes = 0; usage >> kind >> bytes;) {
    if (kind == "anon" || kind == "shmem") limit -= bytes;
  }
  return std::clamp<std::int64_t>(limit, 0, available);
}

class HostPlatform final : public Platform {
 public:
  HostPlatform() : devices_(1) {
    devices_[0].set_uuid("host");
    devices_[0].set_name("shared memory");
    devices_[0].set_memory_bytes(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  }

  [[nodiscard]] v1::Backend backend() const override { return v1::BACKEND_HOST; }
  [[nodiscard]] const std::vector<v1::Device>& devices() const override { return devices_; }
  [[nodiscard]] std::int64_t granularity() const override { return 64 * kKiB; }

  /// Pages are taken when first touched, so allocating alone never fails.
  void check_room(std::int64_t bytes) const override {
    const std::int64_t available = available_bytes();
    if (bytes > available) {
      fail(ErrorCode::kOutOfMemory, "the host has {} available", human_bytes(available));
    }
  }

  [[nodiscard]] std::optional<std::int64_t> promisable_bytes(
      std::int64_t enough_bytes) const override {
    const std::int64_t available = available_bytes();
    return available >= enough_bytes ? available : available + resident_bytes();
  }

  UniqueFd allocate(int /*device*/, std::int64_t bytes) override {
    UniqueFd fd(memfd_create("commd", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    // Sealed, or one process could shrink it under another's mapping.
    if (!fd || ftruncate(fd.get(), bytes) != 0 ||
        fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
      fail_errno("create shared memory");
    }
    return fd;
  }

  void check_foreign(int fd, std::int64_t bytes) const override {
    struct stat info{};
    struct statfs system{};
    const int seals = fcntl(fd, F_GET_SEALS);
    // A huge page that is not there when touched is a SIGBUS, as is a file that shrinks.
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(fd, &info) != 0 ||
        info.st_size != bytes || fstatfs(fd, &system) != 0 || system.f_type == HUGETLBFS_MAGIC) {
      fail_invalid("a descriptor is not sealed shared memory of {} bytes", bytes);
    }
  }

  std::byte* reserve(int /*device*/, std::int64_t bytes) override {
    void* base = mmap(nullptr, bytes, PROT_NONE, kUnbacked, -1, 0);
    if (base == MAP_FAILED) fail_errno("reserve address space");
    return static_cast<std::byte*>(base);
  }

  void release(int /*device*/, std::byte* base, std::int64_t bytes) noexcept override {
    munmap(base, bytes);
  }

  void map(std::byte* at, int fd, std::int64_t bytes, std::span<const int> /*users*/) override {
    if (mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
      fail_errno("map shared memory");
    }
    // Or a forked child would keep the memory, long after the daemon counts it as free.
    madvise(at, bytes, MADV_DONTFORK);
  }

  void map_private(int device, std::byte* at, std::int64_t bytes, std::int64_t copies) override {
    const UniqueFd fd(memfd_create("private", MFD_CLOEXEC));
    if (!fd || ftruncate(fd.get(), bytes) != 0) fail_errno("create memory");
    absl::Cleanup undo = [&] { unmap(device, at, bytes * copies); };
    for (std::int64_t copy = 0; copy < copies; ++copy) map(at + copy * bytes, fd.get(), bytes, {});
    std::move(undo).Cancel();
  }

  void unmap(int /*device*/, std::byte* at, std::int64_t bytes) noexcept override {
    static_cast<void>(mmap(at, bytes, PROT_NONE, kUnbacked | MAP_FIXED, -1, 0));
  }

  void fill(int /*device*/, std::byte* at, std::uint8_t value, std::int64_t bytes) override {
    std::memset(at, value, bytes);
  }

  void copy(int /*device*/, void* to, const void* from, std::int64_t bytes) override {
    std::memcpy(to, from, bytes);
  }

  std::shared_ptr<void> expose(int /*device*/, void* host, std::int64_t /*bytes*/) override {
    return {std::shared_ptr<void>(), host};
  }

 private:
  std::vector<v1::Device> devices_;
};

}  // namespace

Platform& host_platform() {
  // Never destroyed: a buffer with static storage may outlive it otherwise.
  static auto* const platform = new HostPlatform;
  return *platform;
}

}  // namespace commd
