// What the parts of commd._native share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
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

/// Runs `convert`. If that refuses an argument, the call still counts, as it does in libcommd.
template <class Convert>
auto or_reject(Buffer& buffer, void* stream, Convert convert) {
  try {
    return convert();
  } catch (const Error& error) {
    const WithoutGil unlocked;
    buffer.reject_call(stream);
    throw Error(error.code(), "buffer \"" + buffer.name() + "\": " + error.what());
  }
}

void bind_all_reduce(nanobind::module_& module);
void bind_arena_pool(nanobind::module_& module);
void bind_moe(nanobind::module_& module);

}  // namespace commd::python
