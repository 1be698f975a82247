// commd._native: libcommd over DLPack. The typed package around it knows the frameworks.
#include "client/python/scalars.h"
#include "client/python/tensors.h"

namespace nb = nanobind;
using namespace nb::literals;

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

/// For the close() that the thread is in, which throws nothing itself.
struct Closing {
  bool may_wait;
  std::exception_ptr interrupt{};
};
thread_local Closing* closing = nullptr;

void allow_interrupt() {
  if (closing != nullptr && !closing->may_wait)
    throw Error(ErrorCode::kAborted, "the program has failed, and is exiting");
  // Python runs signal handlers only there.
  if (gettid() != getpid()) return;
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() == 0) return;
  const std::exception_ptr interrupt = std::make_exception_ptr(nb::python_error());
  if (closing != nullptr) closing->interrupt = interrupt;
  std::rethrow_exception(interrupt);
}

void close_buffer(Buffer& buffer, bool may_wait) {
  Closing own{may_wait};
  Closing* outer = std::exchange(closing, &own);
  {
    const WithoutGil unlocked;
    buffer.close();
  }
  closing = outer;
  if (own.interrupt) std::rethrow_exception(own.interrupt);
}

using Stops = std::vector<std::tuple<int, std::uint64_t, std::optional<std::int64_t>>>;

Stops as_tuples(const std::vector<Stop>& stops) {
  Stops tuples;
  for (const Stop& stop : stops) tuples.emplace_back(stop.rank, stop.completed, stop.step);
  return tuples;
}

Stops reset(Buffer& buffer, const std::string& join_token, const std::string& group_token,
            std::optional<std::int64_t> step) {
  return as_tuples(buffer.reset(ResetOptions{join_token, group_token, step}));
}

/// The arguments that every kind of buffer is joined with.
struct Joining {
  Joining(int rank, int world_size, int nodes, const std::string& join_token,
          const std::string& group_token, const std::optional<std::string>& job,
          std::int64_t max_tokens, std::int64_t hidden, nb::handle dtype,
          std::optional<std::int64_t> arena_bytes, const std::vector<std::uint32_t>& allowed_uids,
          std::optional<int> device, nb::handle launch, std::optional<double> timeout_s,
          std::optional<double> join_timeout_s, nb::handle on_fault, bool peer_access,
          bool may_relay)
      : spec{world_size, max_tokens, hidden, float_dtype(dtype), arena_bytes, allowed_uids},
        options{rank,           device,         optional_choice<Launch>("launch", launch),
                timeout_s,      join_timeout_s, optional_choice<OnFault>("on_fault", on_fault),
                allow_interrupt} {
    spec.nodes = nodes;
    spec.peer_access = peer_access;
    options.join_token = join_token;
    options.group_token = group_token;
    options.job = job;
    options.may_relay = may_relay;
  }

  AllReduceSpec spec;
  JoinOptions options;
};

AllReduceBuffer join_all_reduce(const Client& client, const std::string& name,
                                const Joining& joining,
                                std::optional<std::int64_t> one_shot_max_bytes, bool any_dtype,
                                bool multicast) {
  AllReduceSpec spec = joining.spec;
  spec.one_shot_max_bytes = one_shot_max_bytes;
  spec.multicast = multicast;
  JoinOptions options = joining.options;
  options.any_dtype = any_dtype;
  return client.all_reduce_buffer(name, spec, options);
}

MoeBuffer join_moe(const Client& client, const std::string& name, const Joining& joining,
                   int num_experts, int top_k, nb::handle role, bool elastic, bool mask_lost,
                   bool shared_arenas, const std::vector<int>& first_ranks, bool any_shape) {
  const AllReduceSpec& spec = joining.spec;
  JoinOptions options = joining.options;
  options.first_ranks = first_ranks;
  options.any_shape = any_shape;
  const Role sized_for = choice<Role>("role", role);
  const WithoutGil unlocked;
  return client.moe_buffer(name,
                           {spec.world_size, spec.max_tokens, spec.hidden, spec.dtype, num_experts,
                            top_k, sized_for, spec.arena_bytes, spec.allowed_uids, elastic,
                            mask_lost, shared_arenas, spec.nodes, spec.peer_access},
                           options);
}

void resize(Buffer& buffer, std::optional<std::int64_t> max_tokens,
            std::optional<std::int64_t> hidden, nb::handle dtype,
            std::optional<std::int64_t> arena_bytes, std::optional<int> num_experts,
            std::optional<int> top_k, nb::handle role) {
  const NewSizes sizes{max_tokens,
                       hidden,
                       dtype.is_none() ? std::nullopt : std::optional(float_dtype(dtype)),
                       arena_bytes,
                       num_experts,
                       top_k,
                       optional_choice<Role>("role", role)};
  const WithoutGil unlocked;
  buffer.resize(sizes);
}

void bind(nb::module_& module) {
  nb::register_exception_translator(translate);
  // Buffers that a script still holds at exit are closed, not leaked.
  nb::set_leak_warnings(false);
  module.attr("version") = COMMD_VERSION;
  module.attr("max_ranks") = kMaxRanks;
  module.attr("max_hidden") = kMaxHidden;
  module.attr("max_rank_tokens") = kMaxRankTokens;
  module.attr("max_top_k") = kMaxTopK;
  module.attr("max_moe_tokens") = kMaxMoeTokens;
  module.attr("max_choices") = kMaxChoices;
  module.def("read_directly", &Array::read_directly);

  nb::class_<Buffer>(module, "Buffer")
      .def(
          "reject_call",
          [](Buffer& self, std::uintptr_t stream) { self.reject_call(as_stream(stream)); },
          Unlocked())
      .def("empty", &empty)
      .def("check", &Buffer::check, Unlocked())
      .def("set_timeout", &Buffer::set_timeout, Unlocked())
      .def("resize", &resize, any("max_tokens"), any("hidden"), any("dtype"), any("arena_bytes"),
           any("num_experts"), any("top_k"), any("role"))
      .def("suspend", &Buffer::suspend, Unlocked())
      .def("resume", &Buffer::resume, Unlocked())
      .def("reset", &reset, "join_token"_a, "group_token"_a, any("step"), Unlocked())
      .def(
          "stops", [](const Buffer& self) { return as_tuples(self.stops()); }, Unlocked())
      .def(
          "synchronize",
          [](Buffer& self, std::uintptr_t stream) { self.synchronize(as_stream(stream)); },
          Unlocked())
      .def("close", &close_buffer)
      .def_prop_ro("device", &Buffer::device)
      .def_prop_ro("shares_gpu", &Buffer::shares_gpu)
      .def_prop_ro("launch", [](const Buffer& self) { return name_of(self.launch()); });
  bind_all_reduce(module);
  bind_arena_pool(module);
  bind_moe(module);

  nb::class_<Joining>(module, "Joining")
      .def(nb::init<int, int, int, const std::string&, const std::string&,
                    const std::optional<std::string>&, std::int64_t, std::int64_t, nb::handle,
                    std::optional<std::int64_t>, const std::vector<std::uint32_t>&,
                    std::optional<int>, nb::handle, std::optional<double>, std::optional<double>,
                    nb::handle, bool, bool>(),
           "rank"_a, "world_size"_a, "nodes"_a, "join_token"_a, "group_token"_a, any("job"),
           "max_tokens"_a, "hidden"_a, any("dtype"), any("arena_bytes"), "allowed_uids"_a,
           any("device"), any("launch"), any("timeout"), any("join_timeout"), any("on_fault"),
           "peer_access"_a, "may_relay"_a);

  nb::class_<Client>(module, "Client")
      .def(
          "__init__",
          [](Client* self, const std::string& socket, const std::string& name_space,
             std::optional<double> wait_s) {
            const WithoutGil unlocked;
            new (self) Client({socket, name_space, wait_s, allow_interrupt});
          },
          "socket"_a, "namespace"_a, any("wait"))
      .def_prop_ro("backend", [](const Client& self) { return name_of(self.backend()); })
      .def_prop_ro("socket", [](const Client& self) { return self.options().socket; })
      .def_prop_ro("namespace", [](const Client& self) { return self.options().name_space; })
      .def("make_join_token", &Client::make_join_token, Unlocked())
      .def("daemon_id", &Client::daemon_id, Unlocked())
      .def("destroy", &Client::destroy, Unlocked())
      .def("all_reduce_buffer", &join_all_reduce, "name"_a, "joining"_a, any("one_shot_max_bytes"),
           "any_dtype"_a, "multicast"_a, Unlocked())
      .def("moe_buffer", &join_moe, "name"_a, "joining"_a, "num_experts"_a, "top_k"_a, any("role"),
           "elastic"_a, "mask_lost"_a, "shared_arenas"_a, "first_ranks"_a, "any_shape"_a);
}

}  // namespace

void rethrow_claimed() {
  try {
    translate(std::current_exception(), nullptr);
  } catch (nb::python_error& raised) {
    raised.restore();
  }
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  nb::module_::import_("commd._refusals").attr("claim")(nb::handle(value));
  PyErr_Restore(type, value, traceback);
  nb::raise_python_error();
}

}  // namespace commd::python

NB_MODULE(_native, module) { commd::python::bind(module); }
