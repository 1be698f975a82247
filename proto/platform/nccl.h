// NCCL, loaded at run time. Building needs no header of it, since its ABI is stable within 2.x.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "commd/types.h"

namespace commd::nccl {

inline constexpr const char* kDefaultLibrary = "libnccl.so.2";

struct UniqueId {
  std::array<char, 128> bytes;
};

class Library {
 public:
  /// Throws kUnavailable. The library stays loaded.
  explicit Library(const std::string& path);
  ~Library();

  /// Opens a port, on which a thread waits for the ranks of one communicator.
  [[nodiscard]] UniqueId make_id() const;
  /// Starts all that `calls` ask of any communicators at once.
  void group(const std::function<void()>& calls) const;
  /// NCCL itself does not. A stand-in says so by exporting `commd_takes_host_memory`.
  [[nodiscard]] bool takes_host_memory() const;

 private:
  friend class Communicator;
  struct Functions;

  void check(int result) const;

  std::unique_ptr<Functions> api_;
};

struct Mode {
  bool blocking = false;  ///< If not, only the destructor blocks, and each call needs is_ready().
  bool is_small = false;  ///< It has one block, and so little memory.
};

/// One rank's end, on the device that is current. Failures throw kUnavailable.
class Communicator {
 public:
  Communicator(const Library& library, const UniqueId& id, int size, int rank, void* stream,
               Mode mode);
  /// Cuts off whatever is running.
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  /// Whether it has connected, and has put all earlier calls on the stream.
  [[nodiscard]] bool is_ready() const;

  /// All ranks call this, to make a communicator of those that `join`, in their order.
  void split(bool joins, Mode mode);
  /// That one, or null if it is not there yet.
  std::unique_ptr<Communicator> take_child(void* stream);

  // These three work in place.
  void all_reduce(void* data, std::int64_t bytes, DType dtype) const;
  void reduce(void* data, std::int64_t bytes, DType dtype, int root) const;
  void broadcast(void* data, std::int64_t bytes, int root) const;

  void all_gather(const void* own, void* all, std::int64_t own_bytes) const;
  void send(const void* data, std::int64_t bytes, int peer) const;
  void receive(void* data, std::int64_t bytes, int peer) const;

 private:
  Communicator(const Library& library, void* handle, void* stream);

  const Library& library_;
  const Library::Functions& api_;
  void* stream_;
  void* handle_;
  void* child_ = nullptr;  // A thread of NCCL's writes this.
};

/// Whether this process's environment tells NCCL to use no peer access.
bool is_p2p_disabled();

}  // namespace commd::nccl
