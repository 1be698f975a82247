// commd._native: libcommd over DLPack. The typed package around it knows the frameworks.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "client/python/tensors.h"
#include "commd/commd.h"

namespace nb = nanobind;

namespace commd::python {
namespace {

/// The one place where an Error becomes a Python exception.
void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type =
        nb::module_::import_("commd.errors").attr("BY_CODE")[static_cast<int>(error.code())];
    PyErr_SetString(type.ptr(), error.what());
  }
}

void init_call_options(CallOptions* self, std::uintptr_t stream, int algorithm, int sm_budget,
                       bool pdl) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): frameworks give the stream as an integer
  new (self) CallOptions{reinterpret_cast<void*>(stream), static_cast<Algorithm>(algorithm),
                         sm_budget, pdl};
}

/// Runs `convert`. If that refuses an argument, the call still counts, as it does in libcommd.
template <class Convert>
auto or_reject(AllReduceBuffer& buffer, const CallOptions& options, Convert convert) {
  try {
    return convert();
  } catch (const Error& error) {
    const nb::gil_scoped_release unlocked;
    buffer.reject_call(options.stream);
    throw Error(error.code(), "buffer \"" + buffer.name() + "\": " + error.what());
  }
}

void all_reduce(AllReduceBuffer& buffer, nb::handle input, nb::handle out,
                const CallOptions& options) {
  Operands held;
  const auto [from, to] = or_reject(buffer, options, [&] {
    return std::pair{held.read("input", input), held.write("out", out)};
  });
  const nb::gil_scoped_release unlocked;
  buffer.all_reduce(from, to, options);
}

void all_reduce_rmsnorm(AllReduceBuffer& buffer, nb::handle input, nb::handle residual,
                        nb::handle weight, float eps, nb::handle out, nb::handle residual_out,
                        const CallOptions& options) {
  Operands held;
  const RmsNormOperands operands = or_reject(buffer, options, [&] {
    return RmsNormOperands{
        held.read("input", input),
        residual.is_none() ? std::nullopt : std::optional(held.read("residual", residual)),
        held.read_vector("weight", weight),
        eps,
        held.write("out", out),
        held.write("residual_out", residual_out)};
  });
  const nb::gil_scoped_release unlocked;
  buffer.all_reduce_rmsnorm(operands, options);
}

template <class Enum>
std::optional<Enum> as_enum(std::optional<int> value) {
  return value ? std::optional(static_cast<Enum>(*value)) : std::nullopt;
}

AllReduceBuffer join(const Client& client, const std::string& name, int rank, int world_size,
                     std::int64_t max_tokens, std::int64_t hidden, int dtype,
                     std::optional<std::int64_t> arena_bytes,
                     const std::vector<std::uint32_t>& allowed_uids, std::optional<int> device,
                     std::optional<int> launch, std::optional<double> timeout_s,
                     std::optional<double> join_timeout_s, std::optional<int> on_fault) {
  const auto allow_interrupt = [] {
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
  const nb::gil_scoped_release unlocked;
  return client.all_reduce_buffer(
      name, {world_size, max_tokens, hidden, static_cast<DType>(dtype), arena_bytes, allowed_uids},
      {rank, device, as_enum<Launch>(launch), timeout_s, join_timeout_s, as_enum<OnFault>(on_fault),
       allow_interrupt});
}

void resize(AllReduceBuffer& buffer, std::optional<std::int64_t> max_tokens,
            std::optional<std::int64_t> hidden, std::optional<int> dtype,
            std::optional<std::int64_t> arena_bytes) {
  buffer.resize({max_tokens, hidden, as_enum<DType>(dtype), arena_bytes});
}

std::tuple<std::int64_t, std::int64_t, int> sizes(const AllReduceBuffer& buffer) {
  const AllReduceSpec spec = buffer.spec();
  return {spec.max_tokens, spec.hidden, static_cast<int>(spec.dtype)};
}

void bind(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::register_exception_translator(translate);
  // Buffers that a script still holds at exit are closed, not leaked.
  nb::set_leak_warnings(false);
  module.attr("version") = COMMD_VERSION;

  nb::class_<CallOptions>(module, "CallOptions").def("__init__", &init_call_options);

  nb::class_<AllReduceBuffer>(module, "AllReduceBuffer")
      .def("all_reduce", &all_reduce)
      .def("all_reduce_rmsnorm", &all_reduce_rmsnorm, nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def(
          "reject_call",
          [](AllReduceBuffer& self, const CallOptions& options) {
            self.reject_call(options.stream);
          },
          Unlocked())
      .def("empty", &empty)
      .def("check", &AllReduceBuffer::check, Unlocked())
      .def("set_timeout", &AllReduceBuffer::set_timeout, Unlocked())
      .def("resize", &resize, nb::arg().none(), nb::arg().none(), nb::arg().none(),
           nb::arg().none(), Unlocked())
      .def("suspend", &AllReduceBuffer::suspend, Unlocked())
      .def("resume", &AllReduceBuffer::resume, Unlocked())
      .def("reset", &AllReduceBuffer::reset, Unlocked())
      .def("sizes", &sizes, Unlocked())
      .def("close", &AllReduceBuffer::close, Unlocked())
      .def_prop_ro("device", &AllReduceBuffer::device)
      .def_prop_ro("launch",
                   [](const AllReduceBuffer& self) { return static_cast<int>(self.launch()); });

  nb::class_<Client>(module, "Client")
      .def("__init__",
           [](Client* self, const std::string& socket, const std::string& name_space) {
             const nb::gil_scoped_release unlocked;
             new (self) Client({socket, name_space});
           })
      .def_prop_ro("backend", [](const Client& self) { return static_cast<int>(self.backend()); })
      .def("destroy", &Client::destroy, Unlocked())
      .def("all_reduce_buffer", &join, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg().none(), nb::arg().none(), nb::arg().none());
}

}  // namespace
}  // namespace commd::python

NB_MODULE(_native, module) { commd::python::bind(module); }
