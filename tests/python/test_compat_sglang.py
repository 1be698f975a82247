"""SGLang's own fusion, all-reduce and dispatcher modules, unmodified, on the drop-in modules."""

import importlib
import os
import types
from unittest import mock

import pytest

import commd_plugin
import engine_parts
from backends import FAST_KINDS
from exact_tokens import EXPERTS, Tokens
from pool import cases
from worker import EPS, torch

pytestmark = pytest.mark.skipif(
    not engine_parts.SOURCES.exists(), reason="tests/run fetches SGLang"
)
COMMUNICATORS, DISPATCHERS = "distributed.device_communicators", "layers.moe.token_dispatcher"
REAL = ["environ", "layers.flashinfer_comm_fusion", "layers.moe.utils"]
REAL += [f"{DISPATCHERS}.{name}" for name in ("base", "deepep", "deepep_v2")]
REAL += [f"{COMMUNICATORS}.{part}custom_all_reduce_v2" for part in ("", "configs.")]
REAL += [f"{COMMUNICATORS}.custom_all_reduce"]


def load(name):
    return importlib.import_module(f"sglang.srt.{name}")


def set_up(w):
    """Gives the mocks the answers of one Hopper node."""
    os.environ["COMMD_ENABLE"] = "1"
    commd_plugin.activate()
    engine_parts.install(engine_parts.SOURCES, [f"sglang.srt.{name}" for name in REAL])
    utils, context = load("utils"), load("runtime_context")
    for question in ("is_hip", "is_npu", "is_musa", "is_blackwell", "get_bool_env_var"):
        getattr(utils, question).return_value = False
    load("utils.custom_op").register_custom_op = lambda **_: lambda function: function
    load("distributed.parallel_state").in_the_same_node_as.return_value = [True] * w.world_size
    context.get_resources().buffers = {}
    context.get_platform().configure_mock(is_sm90=True, is_sm100=False)
    group = types.SimpleNamespace(device_group=w.group, cpu_group=w.group, world_size=w.world_size)
    place = {"attn_tp_size": w.world_size, "attn_tp_rank": w.rank, "attn_tp_group": group}
    context.get_parallel().configure_mock(nnodes=1, tp_group=group, **place)
    if not w.on_gpu:
        torch.cuda.get_device_capability = lambda: (9, 0)
        torch.cuda.get_device_properties = lambda **_: mock.Mock(multi_processor_count=132)
        torch.cuda.is_current_stream_capturing = bool


def its_fusion_stays_on(w):
    fusion = load("layers.flashinfer_comm_fusion")
    fusion._preflight_check_workspace_memory = lambda **_: (
        True
    )  # It asks the driver about multicast.
    for backend, dtype in [
        ("auto", torch.bfloat16),
        ("mnnvl", torch.half),
        ("auto", torch.float32),
    ]:
        load("runtime_context").get_exec().comm.flashinfer_allreduce_fusion_backend = backend
        for tokens in (5, 300):
            case, results = w.case(tokens, 1024, dtype=dtype), []

            def step(case=case, results=results):
                operands = case.x, case.residual, case.weight, EPS
                results[:] = fusion.flashinfer_allreduce_residual_rmsnorm(*operands)

            step()
            w.replayable(step)()
            case.check_norm(*results)
        groups = {"expected_world_size": w.world_size, "expected_group_key": (w.group, w.group)}
        assert fusion.can_use_flashinfer_allreduce(case.x, use_attn_tp_group=True, **groups)
        case.check_sum(fusion.flashinfer_allreduce(case.x, use_attn_tp_group=True))
        fusion.cleanup_flashinfer_workspace()
    assert not fusion.is_flashinfer_allreduce_unavailable()


def its_first_custom_all_reduce_is_served(w):
    module = load(f"{COMMUNICATORS}.custom_all_reduce")
    module.can_use_custom_all_reduce_with_nvlink.return_value = True
    module.ops.get_graph_buffer_ipc_meta.return_value = [], []
    module.CustomAllreduce.create_shared_buffer = lambda *_, **__: [0] * w.world_size
    reducer = module.CustomAllreduce(w.group, w.device, max_size=1 << 20)
    case, results = w.case(128, 4096), []
    with reducer.capture():
        replay = w.replayable(lambda: results.append(reducer.custom_all_reduce(case.x)))
    replay()
    case.check_sum(results[-1])
    assert not reducer.should_custom_ar(w.case(129, 4096).x)
    assert not module.ops.all_reduce.called
    reducer.close()


def its_second_leaves_the_switch_its_sizes(w):
    module = load(f"{COMMUNICATORS}.custom_all_reduce_v2")
    module.can_use_custom_all_reduce_with_nvlink.return_value = True
    module.get_all_reduce_module().all_reduce.return_value = own = torch.zeros(1)
    module._KERNEL_API_LOG_LEVEL = 0
    # Its own workspace needs a GPU for each rank.
    module.CustomAllReduceV2._init_workspace = lambda self: vars(self).update(obj=None)
    eight_ranks = module.get_all_reduce_config(8)
    module.get_all_reduce_config = lambda ranks: eight_ranks
    reducer = module.CustomAllReduceV2(w.group, torch.device(w.device))
    small, large = w.case(4, 4096), w.case(256, 4096)
    assert reducer._pick_config(large.x.nbytes, False).use_multicast
    assert reducer.should_custom_ar(small.x)
    small.check_sum(reducer.custom_all_reduce(small.x))
    assert reducer.should_custom_ar(large.x)
    assert reducer.custom_all_reduce(large.x) is own
    reducer.close()


def run_layer(w, dispatcher, experts, is_prefill):
    load("layers.dp_attention").get_is_extend_in_batch.return_value = is_prefill
    t, results = Tokens(w, [7, 0] if is_prefill else [7, 5], 2048), []
    routing = types.SimpleNamespace(topk_ids=t.ids, topk_weights=t.weights)

    def step():
        results[:] = [dispatcher.combine(experts(dispatcher.dispatch(t.x, routing)))]

    step()
    if not is_prefill:
        w.replayable(step)()
    t.assert_summed(results[0], t.weight_sums())


def its_deep_ep_dispatchers_run_a_layer(w):
    utils, first, second = (
        load(name)
        for name in ("layers.moe.utils", f"{DISPATCHERS}.deepep", f"{DISPATCHERS}.deepep_v2")
    )
    first.get_deepep_config = str
    first.get_deepep_output_dtype = lambda _: utils.DispatcherOutputDtype.BF16
    first.is_flashinfer_available = bool
    sizes = {"router_topk": 3, "num_experts": EXPERTS, "num_local_experts": EXPERTS // 2}
    sizes |= {"group": w.group, "hidden_size": 2048, "params_dtype": torch.bfloat16}

    def experts(got):
        x, weights = got.hidden_states, got.topk_weights
        if x.ndim == 2:
            x = (x * (weights * (got.topk_ids >= 0)).sum(-1, keepdim=True)).bfloat16()
        return x, got.topk_ids, weights

    modes = {"deepep_mode": utils.DeepEPMode.AUTO, "async_finish": True, "return_recv_hook": True}
    dispatcher = first.DeepEPDispatcher(**sizes, **modes)
    for is_prefill in (True, False, True):
        run_layer(w, dispatcher, experts, is_prefill)

    def expanded_experts(got):
        x = (got.hidden_states * got.topk_weights[:, None]).bfloat16()
        return second.DeepEPv2CombineInput(x, got.topk_weights)

    second.get_deepep_v2_fp8_scale_format = lambda: mock.Mock(ue8m0=False)
    dispatcher = second.DeepEPv2Dispatcher(**sizes, use_fp8_dispatch=False)
    for is_prefill in (True, False):
        run_layer(w, dispatcher, expanded_experts, is_prefill)


@cases(
    [
        its_fusion_stays_on,
        its_first_custom_all_reduce_is_served,
        its_second_leaves_the_switch_its_sizes,
        its_deep_ep_dispatchers_run_a_layer,
    ],
    FAST_KINDS,
)
def test_its_modules(pool, kind, scenario, monkeypatch):
    monkeypatch.setenv("LSAN_OPTIONS", "detect_leaks=0")  # Mocks keep their arguments for good.
    pool.run(scenario, kind, "inline", 2, group=True, set_up=set_up)
