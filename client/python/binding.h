// What the parts of commd._native share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <cstdint>

#include "commd/commd.h"

namespace commd::python {

/// Releases the GIL for its scope.
class WithoutGil {
 public:
  WithoutGil() = default;
  /// Python ends a daemon thread that wants the GIL while the interpreter exits. Unwinding through
  /// a destructor would abort the process, so such a thread sleeps until the end instead.
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

using Unlocked = nanobind::call_guard<WithoutGil>;

inline void* as_stream(std::uintptr_t stream) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): frameworks give the stream as an integer
  return reinterpret_cast<void*>(stream);
}

using List = nanobind::typed<nanobind::list, nanobind::object>;
/// A call's arguments by name, as locals() gives them.
using Keywords = nanobind::typed<nanobind::dict, nanobind::str, nanobind::object>;

/// An argument that the binding checks itself, so that its error can name it.
inline auto any(const char* name) { return nanobind::arg(name).none(); }

/// Binds a method whose only argument is a stream.
template <class Class>
auto on_stream(void (Class::*method)(void*)) {
  return [method](Class& self, std::uintptr_t stream) { (self.*method)(as_stream(stream)); };
}

/// Rethrows the current exception, marked so that commd._refusals does not count its call.
[[noreturn]] void rethrow_claimed();

/// Makes a collective call, without the GIL. libcommd itself counts one that it refuses.
template <class Call>
auto run_operation(Call call) {
  try {
    const WithoutGil unlocked;
    return call();
  } catch (const std::exception&) {
    rethrow_claimed();
  }
}

void bind_all_reduce(nanobind::module_& module);
void bind_arena_pool(nanobind::module_& module);
void bind_moe(nanobind::module_& module);

}  // namespace commd::python
