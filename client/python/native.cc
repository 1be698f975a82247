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

void checkpoint_restore(Buffer& buffer, const std::string& join_token,
                        const std::string& group_token, std::optional<double> timeout_s) {
  buffer.checkpoint_restore({join_token, group_token, timeout_s});
}

/// Takes the arguments of either kind of buffer, and returns `(client.*kJoin)(name, spec,
/// options)`.
template <class Spec, auto kJoin>
auto join(const Client& client, const Keywords& given) {
  std::string name;
  Spec spec;
  JoinOptions options{.while_waiting = allow_interrupt};
  read_items(given, "name", name, "world_size", spec.world_size, "max_tokens", spec.max_tokens,
             "hidden", spec.hidden, "dtype", spec.dtype, "arena_bytes", spec.arena_bytes,
             "allowed_uids", spec.allowed_uids, "nodes", spec.nodes, "peer_access",
             spec.peer_access);
  read_items(given, "rank", options.rank, "device", options.device, "launch", options.launch,
             "timeout", options.timeout_s, "join_timeout", options.join_timeout_s, "on_fault",
             options.on_fault, "join_token", options.join_token, "group_token", options.group_token,
             "job", options.job, "_may_relay", options.may_relay);
  if (const nb::object served = given["_purpose"]; !served.is_none()) {
    Purpose& purpose = options.purpose.emplace();
    read_items(nb::borrow<Keywords>(served), "engine", purpose.engine, "engine_version",
               purpose.engine_version, "group", purpose.group, "drop_in", purpose.drop_in);
  }
  if constexpr (std::is_same_v<Spec, MoeSpec>) {
    read_items(given, "num_experts", spec.num_experts, "top_k", spec.top_k, "role", spec.role,
               "elastic", spec.elastic, "mask_lost", spec.mask_lost, "shared_arenas",
               spec.shared_arenas, "first_ranks", options.first_ranks, "_any_shape",
               options.any_shape, "_shrinks", options.shrinks);
  } else {
    read_items(given, "one_shot_max_bytes", spec.one_shot_max_bytes, "multicast", spec.multicast,
               "any_dtype", options.any_dtype);
  }
  const WithoutGil unlocked;
  return (client.*kJoin)(name, spec, options);
}

void resize(Buffer& buffer, const Keywords& given) {
  NewSizes sizes;
  read_items(given, "max_tokens", sizes.max_tokens, "hidden", sizes.hidden, "dtype", sizes.dtype,
             "arena_bytes", sizes.arena_bytes, "num_experts", sizes.num_experts, "top_k",
             sizes.top_k, "role", sizes.role);
  const WithoutGil unlocked;
  buffer.resize(sizes);
}

void init_client(Client* self, nb::handle socket, nb::handle name_space, nb::handle wait) {
  const ClientOptions options{scalar<std::string>("socket", socket),
                              scalar<std::string>("namespace", name_space),
                              scalar<std::optional<double>>("wait", wait), allow_interrupt};
  const WithoutGil unlocked;
  new (self) Client(options);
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
      .def("reject_call", on_stream(&Buffer::reject_call), Unlocked())
      .def("empty", &empty)
      .def("check", &Buffer::check, Unlocked())
      .def("set_timeout", &Buffer::set_timeout, Unlocked())
      .def("resize", &resize)
      .def("suspend", &Buffer::suspend, Unlocked())
      .def("resume", &Buffer::resume, Unlocked())
      .def("checkpoint_prepare", &Buffer::checkpoint_prepare, Unlocked())
      .def("checkpoint_restore", &checkpoint_restore, "join_token"_a, "group_token"_a,
           any("timeout"), Unlocked())
      .def("reset", &reset, "join_token"_a, "group_token"_a, any("step"), Unlocked())
      .def(
          "stops", [](const Buffer& self) { return as_tuples(self.stops()); }, Unlocked())
      .def("synchronize", on_stream(&Buffer::synchronize), Unlocked())
      .def("close", &close_buffer)
      .def_prop_ro("device", &Buffer::device)
      .def_prop_ro("shares_gpu", &Buffer::shares_gpu)
      .def_prop_ro("join_timeout", &Buffer::join_timeout_s)
      .def_prop_ro("launch", [](const Buffer& self) { return name_of(self.launch()); });
  bind_all_reduce(module);
  bind_arena_pool(module);
  bind_moe(module);

  nb::class_<Client>(module, "Client")
      .def("__init__", &init_client, "socket"_a, "namespace"_a, any("wait"))
      .def_prop_ro("backend", [](const Client& self) { return name_of(self.backend()); })
      .def_prop_ro("socket", [](const Client& self) { return self.options().socket; })
      .def_prop_ro("namespace", [](const Client& self) { return self.options().name_space; })
      .def("make_join_token", &Client::make_join_token, Unlocked())
      .def("daemon_id", &Client::daemon_id, "wait"_a.none(), Unlocked())
      .def("destroy", &Client::destroy, Unlocked())
      .def("all_reduce_buffer", &join<AllReduceSpec, &Client::all_reduce_buffer>)
      .def("moe_buffer", &join<MoeSpec, &Client::moe_buffer>);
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
