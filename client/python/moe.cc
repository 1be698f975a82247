#include "client/python/scalars.h"
#include "client/python/tensors.h"
#include "kernels/moe/handle.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace commd::python {
namespace {

Routes routes_of(Operands& held, nb::handle topk_idx, nb::handle placement,
                 nb::handle num_experts = nb::none()) {
  return {held.read("topk_idx", topk_idx), held.read_optional("placement", placement),
          scalar<std::optional<int>>("num_experts", num_experts)};
}

void init_options(MoeOptions* self, std::uintptr_t stream, nb::handle sm_budget, nb::handle pdl,
                  nb::handle hook) {
  new (self) MoeOptions(common_options<MoeOptions>(stream, sm_budget, pdl));
  self->hook = scalar<bool>("hook", hook);
}

void init_arrangement(Arrangement* self, nb::handle layout, nb::handle max_tokens,
                      nb::handle alignment, nb::handle rows) {
  using Size = std::optional<std::int64_t>;
  new (self) Arrangement{choice<Layout>("layout", layout), scalar<Size>("max_tokens", max_tokens),
                         scalar<int>("alignment", alignment), scalar<Size>("rows", rows)};
}

/// A call whose inputs have been read, so that its outputs can be made.
template <class Inputs>
class PreparedCall {
 public:
  /// Fixes the arrangement too.
  DispatchShape shape(const MoeBuffer& buffer) {
    const DispatchShape shape = buffer.shape_of(inputs_);
    inputs_.arrangement = shape.arrangement;
    return shape;
  }

 protected:
  Operands held_;
  Inputs inputs_;
};

class DispatchCall : public PreparedCall<DispatchInputs> {
 public:
  DispatchCall(nb::handle x, nb::handle topk_idx, nb::handle topk_weights, nb::handle placement,
               nb::handle num_experts, const std::optional<MoeHandle>& handle,
               const Arrangement& arrangement, nb::handle quantise, nb::handle factors,
               nb::handle scales, bool column_major_scales, const List& extras) {
    inputs_ = {.x = held_.read("x", x),
               .handle = handle,
               .topk_weights = held_.read_optional("topk_weights", topk_weights),
               .arrangement = arrangement,
               .quantise = choice<Quantisation>("quantise", quantise),
               .factors = held_.read_optional("factors", factors),
               .scales = held_.read_optional("scales", scales),
               .column_major_scales = column_major_scales};
    if (!topk_idx.is_none()) inputs_.routes = routes_of(held_, topk_idx, placement, num_experts);
    for (const nb::handle extra : extras) inputs_.extras.push_back(held_.read("an extra", extra));
  }

  MoeHandle begin(MoeBuffer& buffer, nb::handle words, const MoeOptions& options) {
    const Tensor counts = held_.write("words", words);
    return run_operation([&] { return buffer.begin_dispatch(inputs_, counts, options); });
  }

  void arrange(const Arrangement& arrangement) { inputs_.arrangement = arrangement; }

  MoeHandle run(MoeBuffer& buffer, nb::handle x, nb::handle scales, nb::handle words,
                nb::handle topk_idx, nb::handle topk_weights, nb::handle sources,
                const List& extras, const MoeOptions& options) {
    DispatchOutputs outputs{.x = held_.write("out.x", x),
                            .scales = held_.write_optional("out.scales", scales),
                            .handle = held_.write("out.handle", words),
                            .topk_idx = held_.write_optional("out.topk_idx", topk_idx),
                            .topk_weights = held_.write_optional("out.topk_weights", topk_weights),
                            .sources = held_.write_optional("out.sources", sources)};
    for (const nb::handle extra : extras)
      outputs.extras.push_back(held_.write("an extra's output", extra));
    return run_operation([&] { return buffer.dispatch(inputs_, outputs, options); });
  }
};

void combine(MoeBuffer& buffer, nb::handle x, const MoeHandle& handle, nb::handle out,
             nb::handle topk_weights, bool use_dispatched_weights, nb::handle topk_idx,
             const List& biases, const MoeOptions& options) {
  Operands held;
  CombineOperands operands{held.read("x", x), handle, held.write("out", out),
                           held.read_optional("topk_weights", topk_weights),
                           use_dispatched_weights};
  operands.topk_idx = held.read_optional("topk_idx", topk_idx);
  for (const nb::handle bias : biases) operands.biases.push_back(held.read("bias", bias));
  run_operation([&] { buffer.combine(operands, options); });
}

MoeHandle count_rows(MoeBuffer& buffer, nb::handle topk_idx, nb::handle placement,
                     nb::handle num_experts, const Arrangement& arrangement, nb::handle words,
                     const MoeOptions& options) {
  Operands held;
  const Routes routes = routes_of(held, topk_idx, placement, num_experts);
  const Tensor counts = held.write("words", words);
  return run_operation([&] { return buffer.count_rows(routes, arrangement, counts, options); });
}

void count_tokens(MoeBuffer& buffer, nb::handle topk_idx, nb::handle placement,
                  nb::handle num_experts, nb::handle per_rank, nb::handle per_expert,
                  nb::handle in_rank, std::uintptr_t stream) {
  Operands held;
  const Routes routes = routes_of(held, topk_idx, placement, num_experts);
  const TokenCounts counts{held.write("per_rank", per_rank), held.write("per_expert", per_expert),
                           held.write("in_rank", in_rank)};
  const WithoutGil unlocked;
  buffer.count_tokens(routes, counts, as_stream(stream));
}

class BalanceCall : public PreparedCall<BalanceInputs> {
 public:
  BalanceCall(nb::handle topk_idx, nb::handle placement, int slots,
              const Arrangement& arrangement) {
    inputs_ = {routes_of(held_, topk_idx, placement), slots, arrangement};
  }

  MoeHandle run(MoeBuffer& buffer, nb::handle words, nb::handle groups, nb::handle slot_experts,
                const MoeOptions& options) {
    const BalanceOutputs outputs{held_.write("handle", words), held_.write("groups", groups),
                                 held_.write("slot_experts", slot_experts)};
    return run_operation([&] { return buffer.balance(inputs_, outputs, options); });
  }
};

void prefetch(MoeBuffer& buffer, nb::handle slot_experts, nb::handle weights, nb::handle slots,
              const MoeOptions& options) {
  Operands held;
  const PrefetchOperands operands{held.read("slot_experts", slot_experts),
                                  held.read("weights", weights), held.write("slots", slots)};
  run_operation([&] { buffer.prefetch(operands, options); });
}

/// `rank`'s counterpart of `own`, with the given shape.
auto view_peer(MoeBuffer& buffer, int rank, nb::handle own, const std::vector<std::int64_t>& shape,
               nb::handle dtype) {
  Operands held;
  const void* data = held.read("weights", own).data;
  return wrap(buffer, shape, dtype,
              [&](std::int64_t bytes) { return buffer.view_peer(rank, data, bytes); });
}

std::uintptr_t address_of(nb::handle tensor) {
  return reinterpret_cast<std::uintptr_t>(Operands().read("the tensor", tensor).data);
}

void read_mask(MoeBuffer& buffer, nb::handle out, std::uintptr_t stream) {
  Operands held;
  const Tensor masked = held.write("out", out);
  const WithoutGil unlocked;
  buffer.read_mask(masked, as_stream(stream));
}

void replace_tables(MoeBuffer& buffer, nb::handle placement, nb::handle replicas,
                    nb::handle replica_counts, const ReplicaLists& lists, std::uintptr_t stream) {
  Operands held;
  const ExpertTables tables{held.write("placement", placement), held.write("replicas", replicas),
                            held.write("replica_counts", replica_counts)};
  const WithoutGil unlocked;
  buffer.replace_tables(tables, lists, as_stream(stream));
}

std::tuple<std::uint32_t, std::vector<int>, std::vector<int>> members(const MoeBuffer& buffer) {
  Members now = buffer.members();
  return {now.version, std::move(now.ranks), std::move(now.waiting)};
}

/// Where one of a handle's counts lies among its words.
template <auto kCounts>
nb::typed<nb::slice, int, int, int> slice_of(const MoeHandle& handle) {
  const Tensor part = (handle.*kCounts)();
  const std::int64_t first =
      static_cast<std::int32_t*>(part.data) - static_cast<std::int32_t*>(handle.words.data);
  return nb::slice(first, first + part.hidden);
}

/// The same routing, for tensors that have been cut to `rows`.
MoeHandle with_rows(MoeHandle handle, std::int64_t rows) {
  handle.arrangement.rows = rows;
  return handle;
}

HandleLayout layout_of(const MoeHandle& handle) {
  return {handle.groups(), handle.world_size,
          static_cast<int>(handle.arrangement.max_tokens.value_or(0)), handle.top_k};
}

void route(nb::handle logits, nb::handle bias, nb::handle topk_idx, nb::handle topk_weights,
           nb::handle dense_weights, bool normalise,
           const std::optional<std::tuple<int, int, float>>& groups, nb::handle replicas,
           nb::handle replica_counts, nb::handle loads, std::uintptr_t stream) {
  Operands held;
  const RouterOperands operands{held.read("logits", logits),
                                held.read_optional("bias", bias),
                                held.write("topk_idx", topk_idx),
                                held.write("topk_weights", topk_weights),
                                held.write_optional("dense_weights", dense_weights),
                                normalise};
  std::optional<Replicas> tables;
  if (!replicas.is_none())
    tables = {held.read("replicas", replicas), held.read("replica_counts", replica_counts),
              held.write_optional("loads", loads)};
  const WithoutGil unlocked;
  if (!groups) return route_softmax(operands, tables, as_stream(stream));
  const auto [count, kept, scale] = *groups;
  route_grouped(operands, {count, kept, scale}, tables, as_stream(stream));
}

void bind_descriptions(nb::module_& module) {
  nb::class_<MoeSpec>(module, "MoeSpec")
      .def_ro("max_tokens", &MoeSpec::max_tokens)
      .def_ro("hidden", &MoeSpec::hidden)
      .def_prop_ro("dtype", [](const MoeSpec& self) { return name_of(self.dtype); })
      .def_ro("num_experts", &MoeSpec::num_experts)
      .def_ro("top_k", &MoeSpec::top_k)
      .def_prop_ro("arena_bytes", [](const MoeSpec& self) { return self.arena_bytes.value_or(0); })
      .def_ro("peer_access", &MoeSpec::peer_access)
      .def_prop_ro("role", [](const MoeSpec& self) { return name_of(self.role); });
  nb::class_<MoeOptions>(module, "MoeOptions")
      .def("__init__", &init_options, "stream"_a, any("sm_budget"), any("pdl"), any("hook"));
  nb::class_<Arrangement>(module, "Arrangement")
      .def("__init__", &init_arrangement, any("layout"), any("max_tokens"), any("alignment"),
           any("rows"))
      .def_prop_ro("layout", [](const Arrangement& self) { return name_of(self.layout); })
      .def_prop_ro("max_tokens",
                   [](const Arrangement& self) { return self.max_tokens.value_or(0); })
      .def_ro("alignment", &Arrangement::alignment)
      .def_prop_ro("rows", [](const Arrangement& self) { return self.rows.value_or(0); });
  nb::class_<MoeHandle>(module, "MoeHandle")
      .def_ro("arrangement", &MoeHandle::arrangement)
      .def_ro("tokens", &MoeHandle::tokens)
      .def_ro("top_k", &MoeHandle::top_k)
      .def_ro("world_size", &MoeHandle::world_size)
      .def_ro("num_experts", &MoeHandle::num_experts)
      .def("with_rows", &with_rows)
      .def_prop_ro("rows", &slice_of<&MoeHandle::rows_in_use>)
      .def_prop_ro("rank_rows", &slice_of<&MoeHandle::rank_rows>)
      .def_prop_ro("rank_tokens", &slice_of<&MoeHandle::rank_tokens>)
      .def_prop_ro("expert_rows", &slice_of<&MoeHandle::expert_rows>)
      .def_prop_ro("expert_offsets", &slice_of<&MoeHandle::expert_offsets>)
      .def_prop_ro("members", &slice_of<&MoeHandle::members>)
      .def_prop_ro("first_own_id", [](const MoeHandle& self) { return layout_of(self).own_ids; })
      .def_prop_ro("first_choice_row",
                   [](const MoeHandle& self) { return layout_of(self).choice_rows; });
  nb::class_<DispatchShape>(module, "DispatchShape")
      .def_ro("arrangement", &DispatchShape::arrangement)
      .def_ro("run_rows", &DispatchShape::run_rows)
      .def_ro("row_bytes", &DispatchShape::row_bytes)
      .def_ro("scale_bytes", &DispatchShape::scale_bytes)
      .def_ro("handle_words", &DispatchShape::handle_words)
      .def_ro("top_k", &DispatchShape::top_k)
      .def("__eq__", std::equal_to<DispatchShape>(), nb::is_operator(),
           nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](const DispatchShape& self) {
        return self.arrangement.rows.value_or(0) * self.row_bytes + self.handle_words;
      });
}

}  // namespace

void bind_moe(nb::module_& module) {
  module.attr("count_words") = MoeBuffer::kCountWords;
  module.attr("max_pushed_choices") = kMaxPushChoices;
  module.attr("repeated_row") = HandleLayout::kRepeat;
  module.def("address_of", &address_of);
  module.def("route", &route, any("logits"), any("bias"), any("topk_idx"), any("topk_weights"),
             any("dense_weights"), "normalise"_a, any("groups"), any("replicas"),
             any("replica_counts"), any("loads"), "stream"_a);
  bind_descriptions(module);

  nb::class_<DispatchCall>(module, "DispatchCall")
      .def(nb::init<nb::handle, nb::handle, nb::handle, nb::handle, nb::handle,
                    const std::optional<MoeHandle>&, const Arrangement&, nb::handle, nb::handle,
                    nb::handle, bool, const List&>(),
           any("x"), any("topk_idx"), any("topk_weights"), any("placement"), any("num_experts"),
           any("handle"), "arrangement"_a, any("quantise"), any("factors"), any("scales"),
           "column_major_scales"_a, "extras"_a)
      .def("begin", &DispatchCall::begin, "buffer"_a, "words"_a, "options"_a)
      .def("arrange", &DispatchCall::arrange)
      .def("shape", &DispatchCall::shape, Unlocked())
      .def("run", &DispatchCall::run, "buffer"_a, any("x"), any("scales"), any("words"),
           any("topk_idx"), any("topk_weights"), any("sources"), "extras"_a, "options"_a);
  nb::class_<BalanceCall>(module, "BalanceCall")
      .def(nb::init<nb::handle, nb::handle, int, const Arrangement&>(), any("topk_idx"),
           any("placement"), "slots"_a, "arrangement"_a)
      .def("shape", &BalanceCall::shape, Unlocked())
      .def("run", &BalanceCall::run, "buffer"_a, "words"_a, "groups"_a, "slot_experts"_a,
           "options"_a);
  nb::class_<MoeBuffer, Buffer>(module, "MoeBuffer")
      .def("combine", &combine, any("x"), "handle"_a, any("out"), any("topk_weights"),
           "use_dispatched_weights"_a, any("topk_idx"), "biases"_a, "options"_a)
      .def("receive", on_stream(&MoeBuffer::receive), Unlocked())
      .def("follow", on_stream(&MoeBuffer::follow), Unlocked())
      .def("count_rows", &count_rows, any("topk_idx"), any("placement"), any("num_experts"),
           "arrangement"_a, "words"_a, "options"_a)
      .def("counts_within_dispatch", &MoeBuffer::counts_within_dispatch, Unlocked())
      .def("count_tokens", &count_tokens, any("topk_idx"), any("placement"), any("num_experts"),
           "per_rank"_a, "per_expert"_a, "in_rank"_a, "stream"_a)
      .def("prefetch", &prefetch, "slot_experts"_a, "weights"_a, "slots"_a, "options"_a)
      .def("view_peer", &view_peer, "rank"_a, "own"_a, "shape"_a, "dtype"_a)
      .def("members", &members, Unlocked())
      .def("change_members", &MoeBuffer::change_members, "add"_a, "remove"_a, any("timeout"),
           Unlocked())
      .def("readmit", &MoeBuffer::readmit, Unlocked())
      .def("mask", &MoeBuffer::mask, Unlocked())
      .def("read_mask", &read_mask, any("out"), "stream"_a)
      .def("replace_tables", &replace_tables, "placement"_a, "replicas"_a, "replica_counts"_a,
           "lists"_a, "stream"_a)
      .def("spec", &MoeBuffer::spec, Unlocked());
}

}  // namespace commd::python
