#include "client/python/binding.h"
#include "client/python/tensors.h"

namespace nb = nanobind;

namespace commd::python {
namespace {

void init_call_options(CallOptions* self, std::uintptr_t stream, int algorithm, int sm_budget,
                       bool pdl) {
  new (self) CallOptions{as_stream(stream), static_cast<Algorithm>(algorithm), sm_budget, pdl};
}

void all_reduce(AllReduceBuffer& buffer, nb::handle input, nb::handle out,
                const CallOptions& options) {
  Operands held;
  const auto [from, to] = or_reject(buffer, options.stream, [&] {
    return std::pair{held.read("input", input), held.write("out", out)};
  });
  const nb::gil_scoped_release unlocked;
  buffer.all_reduce(from, to, options);
}

void all_reduce_rmsnorm(AllReduceBuffer& buffer, nb::handle input, nb::handle residual,
                        nb::handle weight, float eps, nb::handle out, nb::handle residual_out,
                        const CallOptions& options) {
  Operands held;
  const RmsNormOperands operands = or_reject(buffer, options.stream, [&] {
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

std::tuple<std::int64_t, std::int64_t, int> sizes(const AllReduceBuffer& buffer) {
  const AllReduceSpec spec = buffer.spec();
  return {spec.max_tokens, spec.hidden, static_cast<int>(spec.dtype)};
}

}  // namespace

void bind_all_reduce(nb::module_& module) {
  nb::class_<CallOptions>(module, "CallOptions").def("__init__", &init_call_options);
  nb::class_<AllReduceBuffer, Buffer>(module, "AllReduceBuffer")
      .def("all_reduce", &all_reduce)
      .def("all_reduce_rmsnorm", &all_reduce_rmsnorm, nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("sizes", &sizes, Unlocked());
}

}  // namespace commd::python
