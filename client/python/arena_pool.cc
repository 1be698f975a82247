// An allocator over a buffer's arena, in the form that PyTorch loads by name.
#include <map>
#include <mutex>
#include <utility>

#include "client/python/binding.h"

namespace nb = nanobind;

namespace commd::python {
namespace {

/// The allocator is told of no buffer, so each thread names one while it uses a pool.
class ArenaRoute {
 public:
  explicit ArenaRoute(Buffer& buffer) : buffer_(buffer) {}

  void open() { outer_ = std::exchange(current, this); }
  void close() { current = outer_; }
  void raise_refusal() const {
    if (refusal_) std::rethrow_exception(refusal_);
  }

  static void* allocate(std::int64_t bytes) noexcept {
    if (current == nullptr) return nullptr;
    try {
      const std::shared_ptr<std::byte> block = current->buffer_.allocate(bytes);
      current->refusal_ = nullptr;
      const std::lock_guard lock(lent().mutex);
      return lent().blocks.emplace(block.get(), block).first->first;
    } catch (...) {
      current->refusal_ = std::current_exception();
      return nullptr;
    }
  }

  static void release(void* block) noexcept {
    const std::lock_guard lock(lent().mutex);
    lent().blocks.erase(block);
  }

 private:
  struct Lent {
    std::mutex mutex;
    std::map<void*, std::shared_ptr<std::byte>> blocks;
  };

  /// Never destroyed, since CUDA may have shut down by then.
  static Lent& lent() {
    static Lent& all = *new Lent;
    return all;
  }

  static inline thread_local ArenaRoute* current = nullptr;

  Buffer& buffer_;
  ArenaRoute* outer_ = nullptr;
  std::exception_ptr refusal_;
};

}  // namespace

extern "C" NB_EXPORT void* commd_arena_allocate(std::size_t bytes, int /*device*/,
                                                void* /*stream*/) {
  return ArenaRoute::allocate(static_cast<std::int64_t>(bytes));
}

extern "C" NB_EXPORT void commd_arena_release(void* block, std::size_t /*bytes*/, int /*device*/,
                                              void* /*stream*/) {
  ArenaRoute::release(block);
}

void bind_arena_pool(nb::module_& module) {
  nb::class_<ArenaRoute>(module, "ArenaRoute")
      .def(nb::init<Buffer&>(), nb::keep_alive<1, 2>())
      .def("open", &ArenaRoute::open)
      .def("close", &ArenaRoute::close)
      .def("raise_refusal", &ArenaRoute::raise_refusal);
}

}  // namespace commd::python
