#include "client/python/binding.h"
#include "client/python/tensors.h"

namespace nb = nanobind;

namespace commd::python {
namespace {

void init_call_options(CallOptions* self, std::uintptr_t stream, int algorithm, int sm_budget,
                       bool pdl, bool holds_next_kernel) {
  new (self) CallOptions{as_stream(stream), static_cast<Algorithm>(algorithm), sm_budget, pdl,
                         holds_next_kernel};
}

void all_reduce(AllReduceBuffer& buffer, nb::handle input, nb::handle out,
                const CallOptions& options) {
  Operands held;
  const auto [from, to] = or_reject(buffer, options.stream, [&] {
    return std::pair{held.read("input", input), held.write("out", out)};
  });
  const WithoutGil unlocked;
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
  const WithoutGil unlocked;
  buffer.all_reduce_rmsnorm(operands, options);
}

using Counts = std::vector<std::int64_t>;

void exchange(AllReduceBuffer& buffer, bool gathers, nb::handle input, nb::handle out,
              const Counts& counts, const CallOptions& options) {
  Operands held;
  const auto [from, to] = or_reject(buffer, options.stream, [&] {
    return std::pair{held.read_vector("input", input), held.write_floats("out", out)};
  });
  const WithoutGil unlocked;
  gathers ? buffer.all_gather(from, to, counts, options)
          : buffer.reduce_scatter(from, to, counts, options);
}

// A call with options comes as the named tuples of commd/_fused.py.

Input read_input(Operands& held, nb::handle input) {
  if (!nb::isinstance<nb::tuple>(input)) return held.read_vector("input", input);
  return ExpertRows{held.read_vector("the tensor of expert rows", input.attr("rows")),
                    held.read_any("row_map", input.attr("row_map")),
                    held.read_floats("the tensor of expert weights", input.attr("weights")),
                    held.read_floats("shared", input.attr("shared")),
                    nb::cast<float>(input.attr("scale"))};
}

std::optional<SandwichOperands::Norm> read_norm(Operands& held, const char* name, nb::handle norm) {
  if (norm.is_none()) return std::nullopt;
  return SandwichOperands::Norm{held.read_floats(name, norm.attr("weight")),
                                nb::cast<float>(norm.attr("eps"))};
}

NarrowFormat narrow_format(int format, int layout, int group_size) {
  return {static_cast<NormQuantisation>(format), static_cast<ScaleLayout>(layout), group_size};
}

std::optional<Quantise> read_quantise(Operands& held, nb::handle narrow) {
  if (narrow.is_none()) return std::nullopt;
  const NarrowFormat to =
      std::apply(narrow_format, nb::cast<std::tuple<int, int, int>>(narrow.attr("to")));
  const nb::object scales = narrow.attr("scales");
  const bool packed = to.layout == ScaleLayout::kPacked && !scales.is_none();
  return Quantise{to, held.read_floats("factor", narrow.attr("factor")),
                  held.write_any("codes", narrow.attr("codes")).value_or(Tensor{}),
                  packed ? held.write_packed("scales", scales) : held.write_any("scales", scales)};
}

SandwichOperands read_fused(Operands& held, nb::handle call) {
  const auto scales = nb::cast<std::optional<std::tuple<float, float>>>(call.attr("scales"));
  const nb::object out = call.attr("out");
  return {read_input(held, call.attr("x")),
          held.read_floats("residual", call.attr("residual")),
          read_norm(held, "the post norm's weight", call.attr("post_norm")),
          scales ? std::optional(std::make_from_tuple<SandwichOperands::Scales>(*scales))
                 : std::nullopt,
          read_norm(held, "weight", call.attr("next_norm")),
          out.is_none() ? std::nullopt : std::optional(held.write_floats("out", out)),
          held.write_floats("residual_out", call.attr("residual_out")),
          nb::cast<float>(call.attr("weight_bias")),
          read_quantise(held, call.attr("narrow"))};
}

/// With counts, it gathers. Without `sandwich`, it is all_reduce_rmsnorm().
void fused(AllReduceBuffer& buffer, nb::handle call, bool sandwich,
           const std::optional<Counts>& counts, const CallOptions& options) {
  Operands held;
  const SandwichOperands all =
      or_reject(buffer, options.stream, [&] { return read_fused(held, call); });
  const WithoutGil unlocked;
  if (counts) return buffer.all_gather_sandwich(all, *counts, options);
  if (sandwich) return buffer.all_reduce_sandwich(all, options);
  const SandwichOperands::Norm norm = all.next_norm.value_or(SandwichOperands::Norm{});
  buffer.all_reduce_rmsnorm({all.input, all.residual, norm.weight.value_or(Tensor{}), norm.eps,
                             all.out, all.residual_out, all.weight_bias, all.quantise},
                            options);
}

std::tuple<std::int64_t, std::int64_t, int> all_reduce_sizes(const AllReduceBuffer& buffer) {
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
      .def("exchange", &exchange)
      .def("fused", &fused, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("barrier", &AllReduceBuffer::barrier, Unlocked())
      .def(
          "one_shot_max_bytes",
          [](const AllReduceBuffer& self) { return self.spec().one_shot_max_bytes; }, Unlocked())
      .def("sizes", &all_reduce_sizes, Unlocked());
  module.def("scale_bytes",
             [](int format, int layout, int group_size, std::int64_t tokens, std::int64_t hidden) {
               return scale_bytes(narrow_format(format, layout, group_size), tokens, hidden);
             });
}

}  // namespace commd::python
