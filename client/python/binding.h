// What the parts of commd._native share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "commd/commd.h"

namespace commd::python {

using Unlocked = nanobind::call_guard<nanobind::gil_scoped_release>;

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
    const nanobind::gil_scoped_release unlocked;
    buffer.reject_call(stream);
    throw Error(error.code(), "buffer \"" + buffer.name() + "\": " + error.what());
  }
}

void bind_all_reduce(nanobind::module_& module);
void bind_arena_pool(nanobind::module_& module);
void bind_moe(nanobind::module_& module);

}  // namespace commd::python
