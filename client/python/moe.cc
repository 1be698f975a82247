// Tensors come in lists, in the order of the C++ structs, with None for those that are left out.
#include "client/python/binding.h"
#include "client/python/tensors.h"
#include "kernels/moe/handle.h"

namespace nb = nanobind;

namespace commd::python {
namespace {

Tensor required(const std::optional<Tensor>& tensor) {
  if (!tensor) throw Error(ErrorCode::kInvalidArgument, "a tensor is None");
  return *tensor;
}

Routes routes_of(Operands& held, const nb::list& routes) {
  return {required(held.read_any("topk_idx", routes[0])), held.read_any("placement", routes[1]),
          nb::cast<std::optional<int>>(routes[2])};
}

void init_options(MoeOptions* self, std::uintptr_t stream, int sm_budget, bool pdl,
                  bool holds_next_kernel, bool hook) {
  new (self) MoeOptions{as_stream(stream), sm_budget, pdl, hook, holds_next_kernel};
}

void init_arrangement(Arrangement* self, int layout, std::optional<std::int64_t> max_tokens,
                      int alignment, std::optional<std::int64_t> rows) {
  new (self) Arrangement{static_cast<Layout>(layout), max_tokens, alignment, rows};
}

/// A dispatch whose inputs have been read, so that its outputs can be made.
class DispatchCall {
 public:
  DispatchCall(const nb::list& routes, const std::optional<MoeHandle>& handle,
               const Arrangement& arrangement, int quantise, bool column_major_scales,
               const nb::list& tensors, const nb::list& extras)
      : inputs_{.x = required(held_.read_any("x", tensors[0])),
                .handle = handle,
                .topk_weights = held_.read_any("topk_weights", tensors[1]),
                .arrangement = arrangement,
                .quantise = static_cast<Quantisation>(quantise),
                .factors = held_.read_any("factors", tensors[2]),
                .scales = held_.read_any("scales", tensors[3]),
                .column_major_scales = column_major_scales} {
    if (!routes[0].is_none()) inputs_.routes = routes_of(held_, routes);
    for (const nb::handle extra : extras)
      inputs_.extras.push_back(required(held_.read_any("an extra", extra)));
  }

  /// Fixes the arrangement too.
  DispatchShape shape(const MoeBuffer& buffer) {
    const DispatchShape shape = buffer.shape_of(inputs_);
    inputs_.arrangement = shape.arrangement;
    return shape;
  }

  MoeHandle run(MoeBuffer& buffer, const nb::list& tensors, const nb::list& extras,
                const MoeOptions& options) {
    const DispatchOutputs outputs = or_reject(buffer, options.stream, [&] {
      DispatchOutputs read{required(held_.write_any("out.x", tensors[0])),
                           held_.write_any("out.scales", tensors[1]),
                           {},
                           required(held_.write_any("out.handle", tensors[2])),
                           held_.write_any("out.topk_idx", tensors[3]),
                           held_.write_any("out.topk_weights", tensors[4]),
                           held_.write_any("out.sources", tensors[5])};
      for (const nb::handle extra : extras)
        read.extras.push_back(required(held_.write_any("an extra's output", extra)));
      return read;
    });
    const WithoutGil unlocked;
    return buffer.dispatch(inputs_, outputs, options);
  }

 private:
  Operands held_;
  DispatchInputs inputs_;
};

void combine(MoeBuffer& buffer, const MoeHandle& handle, const nb::list& tensors,
             bool use_dispatched_weights, const nb::list& biases, const MoeOptions& options) {
  Operands held;
  const CombineOperands operands = or_reject(buffer, options.stream, [&] {
    CombineOperands read{required(held.read_any("x", tensors[0])), handle,
                         required(held.write_any("out", tensors[1])),
                         held.read_any("topk_weights", tensors[2]), use_dispatched_weights};
    read.topk_idx = held.read_any("topk_idx", tensors[3]);
    for (const nb::handle bias : biases)
      read.biases.push_back(required(held.read_any("bias", bias)));
    return read;
  });
  const WithoutGil unlocked;
  buffer.combine(operands, options);
}

MoeHandle count_rows(MoeBuffer& buffer, const nb::list& routes, const Arrangement& arrangement,
                     nb::handle words, const MoeOptions& options) {
  Operands held;
  const auto [from, to] = or_reject(buffer, options.stream, [&] {
    return std::pair{routes_of(held, routes), required(held.write_any("words", words))};
  });
  const WithoutGil unlocked;
  return buffer.count_rows(from, arrangement, to, options);
}

void count_tokens(MoeBuffer& buffer, const nb::list& routes, const nb::list& counts,
                  std::uintptr_t stream) {
  Operands held;
  const Routes from = routes_of(held, routes);
  const TokenCounts to{required(held.write_any("per_rank", counts[0])),
                       required(held.write_any("per_expert", counts[1])),
                       held.write_any("in_rank", counts[2])};
  const WithoutGil unlocked;
  buffer.count_tokens(from, to, as_stream(stream));
}

BalanceInputs balance_inputs(Operands& held, const nb::list& routes, int slots,
                             const Arrangement& arrangement) {
  return {routes_of(held, routes), slots, arrangement};
}

DispatchShape balance_shape(const MoeBuffer& buffer, const nb::list& routes, int slots,
                            const Arrangement& arrangement) {
  Operands held;
  const BalanceInputs inputs = balance_inputs(held, routes, slots, arrangement);
  const WithoutGil unlocked;
  return buffer.shape_of(inputs);
}

MoeHandle balance(MoeBuffer& buffer, const nb::list& routes, int slots,
                  const Arrangement& arrangement, const nb::list& tensors,
                  const MoeOptions& options) {
  Operands held;
  const auto [inputs, outputs] = or_reject(buffer, options.stream, [&] {
    return std::pair{balance_inputs(held, routes, slots, arrangement),
                     BalanceOutputs{required(held.write_any("handle", tensors[0])),
                                    required(held.write_any("groups", tensors[1])),
                                    required(held.write_any("slot_experts", tensors[2]))}};
  });
  const WithoutGil unlocked;
  return buffer.balance(inputs, outputs, options);
}

void prefetch(MoeBuffer& buffer, const nb::list& tensors, const MoeOptions& options) {
  Operands held;
  const PrefetchOperands operands = or_reject(buffer, options.stream, [&] {
    return PrefetchOperands{required(held.read_any("slot_experts", tensors[0])),
                            required(held.read_any("weights", tensors[1])),
                            required(held.write_any("slots", tensors[2]))};
  });
  const WithoutGil unlocked;
  buffer.prefetch(operands, options);
}

/// `rank`'s counterpart of `own`, with the given shape.
auto view_peer(MoeBuffer& buffer, int rank, nb::handle own, const std::vector<std::int64_t>& shape,
               int dtype) {
  Operands held;
  const void* data = required(held.read_any("weights", own)).data;
  return wrap(buffer, shape, dtype,
              [&](std::int64_t bytes) { return buffer.view_peer(rank, data, bytes); });
}

std::uintptr_t address_of(nb::handle tensor) {
  Operands held;
  return reinterpret_cast<std::uintptr_t>(required(held.read_any("the tensor", tensor)).data);
}

void read_mask(MoeBuffer& buffer, nb::handle out, std::uintptr_t stream) {
  Operands held;
  const Tensor masked = required(held.write_any("out", out));
  const WithoutGil unlocked;
  buffer.read_mask(masked, as_stream(stream));
}

void replace_tables(MoeBuffer& buffer, const nb::list& tensors, const ReplicaLists& replicas,
                    std::uintptr_t stream) {
  Operands held;
  const ExpertTables tables{held.write_any("placement", tensors[0]),
                            held.write_any("replicas", tensors[1]),
                            held.write_any("replica_counts", tensors[2])};
  const WithoutGil unlocked;
  buffer.replace_tables(tables, replicas, as_stream(stream));
}

std::tuple<std::uint32_t, std::vector<int>, std::vector<int>> members(const MoeBuffer& buffer) {
  Members now = buffer.members();
  return {now.version, std::move(now.ranks), std::move(now.waiting)};
}

/// Where one of a handle's counts starts and ends among its words.
std::tuple<std::int64_t, std::int64_t> find_counts(const MoeHandle& handle, int which) {
  constexpr std::array kParts{&MoeHandle::rows_in_use, &MoeHandle::rank_rows,
                              &MoeHandle::expert_rows, &MoeHandle::expert_offsets,
                              &MoeHandle::rank_tokens, &MoeHandle::members};
  const Tensor part = (handle.*kParts.at(which))();
  const std::int64_t first =
      static_cast<std::int32_t*>(part.data) - static_cast<std::int32_t*>(handle.words.data);
  return {first, first + part.hidden};
}

/// The same routing, for tensors that have been cut to `rows`.
MoeHandle with_rows(MoeHandle handle, std::int64_t rows) {
  handle.arrangement.rows = rows;
  return handle;
}

/// Where the tables of a dispatch's handle start, and the flag that a row in them may have.
std::tuple<int, int, int, int> find_tables(const MoeHandle& handle) {
  const HandleLayout layout(handle.groups(), handle.world_size,
                            static_cast<int>(handle.arrangement.max_tokens.value_or(0)),
                            handle.top_k);
  return {layout.own_ids, layout.token_rows, layout.choice_rows, HandleLayout::kRepeat};
}

std::tuple<std::int64_t, std::int64_t, int, int, int, int> sizes(const MoeBuffer& buffer) {
  const MoeSpec spec = buffer.spec();
  return {spec.max_tokens,  spec.hidden, static_cast<int>(spec.dtype),
          spec.num_experts, spec.top_k,  static_cast<int>(spec.role)};
}

void route(const nb::list& tensors, bool normalise,
           const std::optional<std::tuple<int, int, float>>& groups, const nb::list& tables,
           std::uintptr_t stream) {
  Operands held;
  const RouterOperands operands{required(held.read_any("logits", tensors[0])),
                                held.read_any("bias", tensors[1]),
                                required(held.write_any("topk_idx", tensors[2])),
                                required(held.write_any("topk_weights", tensors[3])),
                                held.write_any("dense_weights", tensors[4]),
                                normalise};
  std::optional<Replicas> replicas;
  if (!tables.empty())
    replicas = {required(held.read_any("replicas", tables[0])),
                required(held.read_any("replica_counts", tables[1])),
                held.write_any("loads", tables[2])};
  const WithoutGil unlocked;
  if (!groups) return route_softmax(operands, replicas, as_stream(stream));
  const auto [count, kept, scale] = *groups;
  route_grouped(operands, {count, kept, scale}, replicas, as_stream(stream));
}

}  // namespace

void bind_moe(nb::module_& module) {
  const auto given = nb::arg();
  const auto maybe = nb::arg().none();
  module.attr("count_words") = MoeBuffer::kCountWords;
  module.def("address_of", &address_of);
  module.def("route", &route, given, given, maybe, given, given);

  nb::class_<MoeOptions>(module, "MoeOptions").def("__init__", &init_options);
  nb::class_<Arrangement>(module, "Arrangement")
      .def("__init__", &init_arrangement, given, maybe, given, maybe)
      .def_prop_ro("layout", [](const Arrangement& self) { return static_cast<int>(self.layout); })
      .def_ro("max_tokens", &Arrangement::max_tokens)
      .def_ro("alignment", &Arrangement::alignment)
      .def_ro("rows", &Arrangement::rows);
  nb::class_<MoeHandle>(module, "MoeHandle")
      .def_ro("arrangement", &MoeHandle::arrangement)
      .def_ro("tokens", &MoeHandle::tokens)
      .def_ro("top_k", &MoeHandle::top_k)
      .def_ro("world_size", &MoeHandle::world_size)
      .def_ro("num_experts", &MoeHandle::num_experts)
      .def("with_rows", &with_rows)
      .def("find_counts", &find_counts)
      .def("find_tables", &find_tables);
  nb::class_<DispatchShape>(module, "DispatchShape")
      .def_ro("arrangement", &DispatchShape::arrangement)
      .def_ro("run_rows", &DispatchShape::run_rows)
      .def_ro("row_bytes", &DispatchShape::row_bytes)
      .def_ro("scale_bytes", &DispatchShape::scale_bytes)
      .def_ro("handle_words", &DispatchShape::handle_words)
      .def_ro("top_k", &DispatchShape::top_k);
  nb::class_<DispatchCall>(module, "DispatchCall")
      .def(nb::init<const nb::list&, const std::optional<MoeHandle>&, const Arrangement&, int, bool,
                    const nb::list&, const nb::list&>(),
           given, maybe, given, given, given, given, given)
      .def("shape", &DispatchCall::shape, Unlocked())
      .def("run", &DispatchCall::run);
  nb::class_<MoeBuffer, Buffer>(module, "MoeBuffer")
      .def("combine", &combine)
      .def(
          "receive",
          [](MoeBuffer& self, std::uintptr_t stream) { self.receive(as_stream(stream)); },
          Unlocked())
      .def(
          "follow", [](MoeBuffer& self, std::uintptr_t stream) { self.follow(as_stream(stream)); },
          Unlocked())
      .def("count_rows", &count_rows)
      .def("count_tokens", &count_tokens)
      .def("balance_shape", &balance_shape)
      .def("balance", &balance)
      .def("prefetch", &prefetch)
      .def("view_peer", &view_peer)
      .def("members", &members, Unlocked())
      .def("change_members", &MoeBuffer::change_members, given, given, maybe, Unlocked())
      .def("mask", &MoeBuffer::mask, Unlocked())
      .def("read_mask", &read_mask)
      .def("replace_tables", &replace_tables)
      .def("sizes", &sizes, Unlocked());
}

}  // namespace commd::python
