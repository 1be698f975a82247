// A fused call's stages come as the named tuples of commd/stages.py.
#include "client/python/scalars.h"
#include "client/python/tensors.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace commd::python {
namespace {

using Counts = std::vector<std::int64_t>;

void init_call_options(CallOptions* self, std::uintptr_t stream, nb::handle algorithm,
                       nb::handle sm_budget, nb::handle pdl) {
  new (self) CallOptions(common_options<CallOptions>(stream, sm_budget, pdl));
  self->algorithm = choice<Algorithm>("algorithm", algorithm);
}

void all_reduce(AllReduceBuffer& buffer, nb::handle x, nb::handle out, const CallOptions& options) {
  Operands held;
  const Tensor from = held.read_rows("input", x);
  const Tensor to = held.write_rows("out", out);
  run_operation([&] { buffer.all_reduce(from, to, options); });
}

template <auto kCall>
void exchange(AllReduceBuffer& buffer, nb::handle x, nb::handle out, const Counts& counts,
              const CallOptions& options) {
  // The two have different tokens, so neither's order binds the other.
  Operands input;
  Operands output;
  const Tensor from = input.read_rows("input", x);
  const Tensor to = output.write_rows("out", out);
  run_operation([&] { (buffer.*kCall)(from, to, counts, options); });
}

Input read_input(Operands& held, nb::handle x) {
  if (!nb::isinstance<nb::tuple>(x)) return held.read_rows("input", x);
  const nb::object row_map = x.attr("row_map");
  ExpertRows rows{
      .rows = held.read_floats("the tensor of expert rows", x.attr("rows")).value_or(Tensor{}),
      .weights = held.read_floats("the tensor of expert weights", x.attr("weights")),
      .scale = scalar<float>("the routed scale", x.attr("scale"))};
  if (!row_map.is_none()) {
    rows.row_map = held.read("row_map", row_map);
    held.require_token_order("row_map");
  }
  if (const nb::object shared = x.attr("shared"); !shared.is_none())
    rows.shared = held.read_rows("shared", shared);
  return rows;
}

std::optional<SandwichOperands::Norm> read_norm(Operands& held, const char* name, nb::handle norm) {
  if (norm.is_none()) return std::nullopt;
  return SandwichOperands::Norm{held.read_floats(name, norm.attr("weight")),
                                scalar<float>("eps", norm.attr("eps"))};
}

void init_narrow_format(NarrowFormat* self, nb::handle format, nb::handle layout,
                        nb::handle group_size) {
  new (self)
      NarrowFormat{choice<NormQuantisation>("format", format, 1),
                   choice<ScaleLayout>("layout", layout), scalar<int>("group_size", group_size)};
}

/// From a commd._fused.Narrow.
std::optional<Quantise> read_quantise(Operands& held, nb::handle narrow) {
  if (narrow.is_none()) return std::nullopt;
  const auto to = nb::cast<NarrowFormat>(narrow.attr("to"));
  const nb::object scales = narrow.attr("scales");
  const bool packed = to.layout == ScaleLayout::kPacked && !scales.is_none();
  return Quantise{
      to, held.read_floats("factor", narrow.attr("factor")),
      held.write("codes", narrow.attr("codes")),
      packed ? held.write_packed("scales", scales) : held.write_optional("scales", scales)};
}

/// Reads what a norm and a sandwich have in common, but for the input.
template <class Fused>
void read_epilogue(Operands& held, Fused& fused, nb::handle residual, nb::handle weight_bias,
                   nb::handle narrow, nb::handle out, nb::handle residual_out) {
  if (!residual.is_none()) fused.residual = held.read_rows("residual", residual);
  if (!out.is_none()) fused.out = held.write_rows("out", out);
  fused.residual_out = held.write_rows("residual_out", residual_out);
  fused.weight_bias = scalar<float>("weight_bias", weight_bias);
  fused.quantise = read_quantise(held, narrow);
}

void all_reduce_rmsnorm(AllReduceBuffer& buffer, nb::handle x, nb::handle residual,
                        nb::handle weight, nb::handle eps, nb::handle weight_bias,
                        nb::handle narrow, nb::handle out, nb::handle residual_out,
                        const CallOptions& options) {
  Operands held;
  RmsNormOperands fused{.input = read_input(held, x),
                        .weight = held.read("weight", weight),
                        .eps = scalar<float>("eps", eps)};
  read_epilogue(held, fused, residual, weight_bias, narrow, out, residual_out);
  run_operation([&] { buffer.all_reduce_rmsnorm(fused, options); });
}

/// `stages` is a commd._fused.Stages. With counts, it gathers.
void sandwich(AllReduceBuffer& buffer, nb::handle x, nb::handle residual, nb::handle stages,
              nb::handle narrow, nb::handle out, nb::handle residual_out,
              const std::optional<Counts>& counts, const CallOptions& options) {
  Operands held;
  Operands own_tokens;
  SandwichOperands fused{
      .input = read_input(counts ? own_tokens : held, x),
      .post_norm = read_norm(held, "the post norm's weight", stages.attr("post_norm")),
      .next_norm = read_norm(held, "weight", stages.attr("next_norm"))};
  if (const nb::object scales = stages.attr("scales"); !scales.is_none())
    fused.scales = {scalar<float>("the input's scale", scales[0]),
                    scalar<float>("the residual's scale", scales[1])};
  read_epilogue(held, fused, residual, stages.attr("weight_bias"), narrow, out, residual_out);
  run_operation([&] {
    counts ? buffer.all_gather_sandwich(fused, *counts, options)
           : buffer.all_reduce_sandwich(fused, options);
  });
}

void barrier(AllReduceBuffer& buffer, const CallOptions& options) {
  run_operation([&] { buffer.barrier(options); });
}

}  // namespace

void bind_all_reduce(nb::module_& module) {
  nb::class_<CallOptions>(module, "CallOptions")
      .def("__init__", &init_call_options, "stream"_a, any("algorithm") = "auto",
           any("sm_budget") = 0, any("pdl") = nb::none());
  nb::class_<NarrowFormat>(module, "NarrowFormat")
      .def("__init__", &init_narrow_format, any("format"), any("layout"), "group_size"_a)
      .def_prop_ro("layout", [](const NarrowFormat& self) { return name_of(self.layout); })
      .def_ro("group_size", &NarrowFormat::group_size)
      .def("scale_bytes", &scale_bytes, "tokens"_a, "hidden"_a);
  nb::class_<AllReduceSpec>(module, "AllReduceSpec")
      .def_ro("max_tokens", &AllReduceSpec::max_tokens)
      .def_ro("hidden", &AllReduceSpec::hidden)
      .def_prop_ro("dtype", [](const AllReduceSpec& self) { return name_of(self.dtype); })
      .def_ro("peer_access", &AllReduceSpec::peer_access)
      .def_ro("one_shot_max_bytes", &AllReduceSpec::one_shot_max_bytes);
  nb::class_<AllReduceBuffer, Buffer>(module, "AllReduceBuffer")
      .def("all_reduce", &all_reduce, any("x"), any("out"), "options"_a)
      .def("all_gather", &exchange<&AllReduceBuffer::all_gather>, any("x"), any("out"), "counts"_a,
           "options"_a)
      .def("reduce_scatter", &exchange<&AllReduceBuffer::reduce_scatter>, any("x"), any("out"),
           "counts"_a, "options"_a)
      .def("all_reduce_rmsnorm", &all_reduce_rmsnorm, any("x"), any("residual"), any("weight"),
           any("eps"), any("weight_bias"), any("narrow"), any("out"), any("residual_out"),
           "options"_a)
      .def("sandwich", &sandwich, any("x"), any("residual"), "stages"_a, any("narrow"), any("out"),
           any("residual_out"), any("counts"), "options"_a)
      .def("barrier", &barrier, "options"_a)
      .def("spec", &AllReduceBuffer::spec, Unlocked());
}

}  // namespace commd::python
