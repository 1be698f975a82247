"""vLLM's own communicator classes, unmodified, on the drop-in modules."""

import contextlib
import importlib
import os
import runpy
import sys
import types
import weakref
from unittest import mock

import pytest

import commd.compat
import engine_parts
from backends import FAST_KINDS
from commd.compat import _vllm_moe
from daemon import commctl, shared_bytes
from exact_tokens import EXPERTS, Tokens
from fused_reference import assert_is_norm
from pool import cases
from worker import EPS, assert_identical, torch

pytestmark = pytest.mark.skipif(not engine_parts.SITE.exists(), reason="tests/run fetches vLLM")
load = importlib.import_module
COMMUNICATORS = "vllm.distributed.device_communicators"
MOE = "vllm.model_executor.layers.fused_moe"
WORKER = "vllm.v1.worker.gpu_worker"
FILES = ["all2all", "all_reduce_utils", "base_device_communicator", "cuda_communicator"]
FILES += ["custom_all_reduce", "flashinfer_all_reduce"]
REAL = {f"{COMMUNICATORS}.{name}" for name in FILES}
REAL |= {f"{MOE}.prepare_finalize.deepep_{name}" for name in ("ht", "ll", "v2")}
REAL |= {f"{MOE}.prepare_finalize.flashinfer_nvlink_one_sided"}
REAL |= {f"{MOE}.topk_weight_and_reduce", "vllm.models.beam.nvidia.allreduce"}
REAL |= {"vllm.envs", "vllm.utils.math_utils", "vllm.v1.worker.ubatching", WORKER}
UNQUANTISED = types.SimpleNamespace(
    **dict.fromkeys(
        ["quant_dtype", "block_shape", "a1_scale", "a2_scale", "a1_gscale", "mx_alignment"]
    ),
    **dict.fromkeys(["is_block_quantized", "per_act_token_quant", "is_scale_swizzled"], False),
    act_scale_is_tensor_wide=lambda scale: False,
)


def set_up(w):
    """Gives the mocks the answers of one CUDA node."""
    os.environ |= {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
    commd.compat.install()
    engine_parts.install(engine_parts.SITE, REAL)
    if not hasattr(load("flashinfer"), "__version__"):  # A stand-in has only commd's names.
        sys.modules["flashinfer.comm.mnnvl"] = mnnvl = load("vllm.a_mock")
        backends = runpy.run_path(engine_parts.SITE / "flashinfer/comm/comm_backend.py")
        mnnvl.TorchDistBackend = backends["TorchDistBackend"]
    platform = load("vllm.platforms").current_platform
    platform.is_rocm.return_value = False
    platform.get_device_capability.return_value = None
    load("vllm._aiter_ops").rocm_aiter_ops.is_custom_all_reduce_enabled.return_value = False
    load(f"{COMMUNICATORS}.pynccl_allocator").is_symmetric_memory_enabled.return_value = False
    load("vllm.config").get_current_vllm_config_or_none.return_value = None
    load("vllm.config.compilation").PassConfig.default_fi_allreduce_fusion_max_size_mb = lambda: {
        2: 4
    }
    load("vllm.forward_context").is_forward_context_available.return_value = False
    state = load("vllm.distributed.parallel_state")
    state._groups = {}
    state._node_count.return_value = 1
    state.in_the_same_node_as.return_value = [True]
    kernels = load("vllm")._custom_ops
    kernels.meta_size.return_value = 64
    kernels.allocate_shared_buffer_and_handle.return_value = 1, b""
    kernels.get_graph_buffer_ipc_meta.return_value = [], []
    platform.visible_device_id_to_physical_device_id.return_value = w.rank
    platform.is_fully_connected.return_value = True
    fabric = load(f"{COMMUNICATORS}.nvlink_fabric")
    fabric.get_symmetric_memory_topology.return_value = fabric.SymmetricMemoryTopology.INTRA_NODE
    custom = load(f"{COMMUNICATORS}.custom_all_reduce")
    custom._can_p2p, custom.torch_symm_mem = lambda *_: True, None
    triton = load("vllm.triton_utils")
    if w.on_gpu:
        triton.triton, triton.tl = load("triton"), load("triton.language")
    kernel = load(f"{MOE}.modular_kernel")
    kernel.FusedMoEPrepareAndFinalizeModular = kernel.TopKWeightAndReduce = object
    load(f"{MOE}.utils").moe_kernel_quantize_input = lambda x, *_, **__: (x, None)


def the_cuda_communicator_sums_gathers_and_scatters(w):
    communicator = load(f"{COMMUNICATORS}.cuda_communicator").CudaCommunicator(
        w.group, torch.device(w.device), unique_name="tp:0"
    )
    cases = [
        w.case(7, 4096),
        w.case(2, 3, 40, dtype=torch.float16),
        w.case(64, dtype=torch.float32),
    ]
    totals = []

    def step():
        totals[:] = [communicator.all_reduce(case.x) for case in cases]

    with communicator.ca_comm.capture():
        replay = w.replayable(step)
    replay()
    for case, total in zip(cases, totals, strict=True):
        case.check_sum(total)
    part = communicator.custom_reduce_scatter(cases[1].x)
    assert_identical(part, cases[1].total[w.rank : w.rank + 1])
    cases[1].check_sum(communicator.custom_all_gather(part))
    for left_to_nccl in (torch.empty(4 << 20, dtype=torch.bfloat16), torch.empty(8).int()):
        assert communicator.ca_comm.custom_all_reduce(left_to_nccl.to(w.device)) is None
    communicator.ca_comm.close()
    assert communicator.ca_comm.custom_all_reduce(cases[0].x) is None


def commd_takes_what_the_kernel_would_have_had(w):
    make, kernels = (
        load(f"{COMMUNICATORS}.custom_all_reduce").CustomAllreduce,
        load("vllm")._custom_ops,
    )
    small, large = w.case(31, 4096), w.case(32, 4096)
    reducer = make(w.group, w.device, max_size=256 << 10)
    assert (reducer.fully_connected, reducer.max_size, len(reducer.meta_ptrs)) == (
        True,
        256 << 10,
        2,
    )
    small.check_sum(reducer.custom_all_reduce(small.x))
    assert reducer.custom_all_reduce(large.x) is None
    with mock.patch.dict(os.environ, COMMD_MAX_MIB=" 0.25"):
        large.check_sum(make(w.group, w.device, max_size=1024).custom_all_reduce(large.x))
    assert not kernels.all_reduce.called

    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        reducer, case = make(w.group, w.device, max_size=1024), w.case(1100, 4096)
    case.check_sum(reducer.custom_all_reduce(case.x))
    assert_identical(reducer.custom_all_reduce(case.x[:3]), case.total[:3])


def the_default_moe_path_reaches_commd(w):
    communicator = load(f"{COMMUNICATORS}.cuda_communicator").CudaCommunicator(
        w.group, torch.device(w.device), unique_name="dp:0"
    )
    nccl = communicator.pynccl_comm = mock.Mock(disabled=False)
    for sizes in ([5, 0], [3, 3], [1, 200]):
        t, results = Tokens(w, sizes, 2048), []
        case = w.case(sum(sizes), 2048)

        def step(t=t, case=case, sizes=sizes, results=results):
            results[:] = communicator.all_gatherv([t.x, t.weights, t.ids], 0, sizes)
            results.append(communicator.reduce_scatterv(case.x, 0, sizes))

        step()
        w.replayable(step)()
        wanted = [torch.cat(each) for each in (t.all_x, t.all_weights, t.all_ids)]
        for got, right in zip(results, [*wanted, case.total.split(sizes)[w.rank]], strict=True):
            assert torch.equal(got.cpu(), right)
    assert not nccl.method_calls
    t = Tokens(w, [1, 600], 2048)
    communicator.all_gatherv(t.x, 0, [1, 600])
    communicator.reduce_scatterv(w.case(601, 2048).x, 0, [1, 600])
    assert nccl.all_gatherv.called
    assert nccl.reduce_scatterv.called
    w.sync()
    communicator.destroy()


def its_flashinfer_class_falls_back_to_trtllm(w):
    module, case = load(f"{COMMUNICATORS}.flashinfer_all_reduce"), w.case(5, 1024)
    reducer = module.FlashInferAllReduce(w.group, w.device)
    assert reducer._ensure_workspace(1024, torch.bfloat16)
    assert reducer.should_use_fi_ar(case.x) == w.on_gpu
    module.checkpoint_prepare_fi_ar_workspaces(w.group)
    module.checkpoint_restore_fi_ar_workspaces(w.group)
    case.check_sum(reducer.all_reduce(case.x))
    reducer.destroy()


def flashinfers_communicator_can_stand_for_the_group(w):
    comm, case = load("flashinfer.comm"), w.case(5, 1024)
    backend = load("flashinfer.comm.mnnvl").TorchDistBackend(w.group)
    workspace = comm.create_allreduce_fusion_workspace(
        "trtllm", 2, w.rank, 8, 1024, torch.bfloat16, comm_backend=backend
    )
    case.check_sum(comm.allreduce_fusion(case.x, workspace, 0))
    workspace.destroy()


def its_beam_module_is_taken_over(w):
    module, case = load("vllm.models.beam.nvidia.allreduce"), w.case(5, 1024)
    arguments = w.group, 1024, 8, torch.bfloat16
    if w.on_gpu:  # The model's kernel is not there, so it would take its plain all-reduce.
        assert module.BeamAllReduceWorkspace.create(*arguments) is None
    with mock.patch.dict(os.environ, COMMD_MAX_MIB="1" * w.on_gpu):
        workspace = module.BeamAllReduceWorkspace.create(*arguments)
    hidden, normed = module.beam_allreduce_norm_residual_norm(
        case.x, case.residual, None, None, case.weight, EPS, (1.0, 1.0), workspace=workspace
    )
    assert_identical(hidden, case.hidden)
    assert_is_norm(normed, case.hidden, case.weight.cpu(), 0)


def make_group(w, name):
    """As vLLM's coordinator, which it knows by name."""
    group = mock.Mock(cpu_group=torch.distributed.new_group(backend="gloo"))
    load("vllm.distributed.parallel_state")._groups[name] = weakref.ref(group)
    group.device_communicator = load(f"{COMMUNICATORS}.cuda_communicator").CudaCommunicator(
        group.cpu_group, torch.device(w.device), unique_name=name
    )
    group.device_communicator.all2all_manager = None
    return group


def its_communicator_lets_go_for_a_sleep_or_a_checkpoint(w):
    before, group, case = shared_bytes(os.getpid()), make_group(w, "tp:0"), w.case(7, 4096)
    communicator, totals = group.device_communicator, []
    replay = w.replayable(lambda: totals.append(communicator.all_reduce(case.x)))
    for leave, come_back in [("suspend", "resume"), ("checkpoint_prepare", "checkpoint_restore")]:
        getattr(communicator, leave)()
        assert shared_bytes(os.getpid()) == before
        with pytest.raises(commd.ConflictError, match="checkpoint_restore"):
            communicator.all_reduce(case.x)
        getattr(communicator, come_back)()
        replay()
        case.check_sum(totals[-1])
    communicator.ca_comm.close()
    communicator.suspend()
    communicator.resume()


def its_worker_sleeps_without_what_no_other_engine_shares(w):
    load("vllm.v1.worker.worker_base").WorkerBase = type("WorkerBase", (), {})
    load("vllm.sequence").IntermediateTensors = object
    worker_class, case = load(WORKER).Worker, w.case(2, 4096)
    # vLLM adds a user's worker extension like this.
    worker_class.__bases__ += (type("Extension", (), {}),)
    worker = object.__new__(worker_class)
    groups = [make_group(w, name) for name in ("tp:0", "dp:0")]
    calls = [
        lambda: case.check_sum(groups[0].device_communicator.all_reduce(case.x)),
        lambda: groups[1].device_communicator.all_gatherv(case.x, 0, [2, 2]),
    ]

    def work():
        outcomes = []
        for call in calls:
            try:
                call()
                outcomes.append("served")
            except commd.ConflictError:
                outcomes.append("left")
        return outcomes

    own = mock.patch.multiple(worker_class.__bases__[1], sleep=mock.DEFAULT, wake_up=mock.DEFAULT)
    with own as own_calls:
        for engines, asleep in [(1, ["left", "left"]), (2, ["left", "served"])]:
            worker.parallel_config = types.SimpleNamespace(data_parallel_size=engines)
            assert work() == ["served", "served"]
            worker.sleep(level=2)
            assert work() == asleep
            worker.wake_up(["weights"])
            worker.wake_up(["kv_cache"])
    assert work() == ["served", "served"]
    own_calls["sleep"].assert_called_with(level=2)
    own_calls["wake_up"].assert_called_with(["kv_cache"])
    w.sync()
    for group in groups:
        group.device_communicator.destroy()


def run_layer(w, exchange, graph):
    t = Tokens(w, [7, 5], 2048)
    y = torch.empty_like(t.x)
    delegate = load(f"{MOE}.topk_weight_and_reduce").TopKWeightAndReduceDelegate()
    reduced = load(f"{MOE}.topk_weight_and_reduce").TopKWeightAndReduceNoOP()

    def step():
        x, _, _, ids, weights = exchange.prepare(
            t.x, t.weights, t.ids, EXPERTS, None, False, UNQUANTISED
        )
        if ids is not None:
            mine = (ids >= t.local.start) & (ids < t.local.stop)
            x = (x * (weights * mine).sum(-1, keepdim=True)).bfloat16()
        how = delegate if ids is None else reduced
        done = exchange.finalize_async(y, x, t.weights, t.ids, False, how)
        for wait in done if isinstance(done, tuple) else [done]:
            wait()

    step()
    if graph:
        replay = w.replayable(step)
        y.zero_()
        replay()
    t.assert_summed(y, t.weight_sums())


def its_deep_ep_managers_and_adapters_run_a_layer(w):
    managers, adapters = load(f"{COMMUNICATORS}.all2all"), f"{MOE}.prepare_finalize"
    first = w.rank * EXPERTS // 2
    manager = managers.DeepEPHTAll2AllManager(w.group)
    manager.set_num_sms(16)
    buffer = manager.get_handle({})
    run_layer(
        w, load(f"{adapters}.deepep_ht").DeepEPHTPrepareAndFinalize(buffer, 2, 2, first), False
    )
    manager.destroy()

    manager = managers.DeepEPLLAll2AllManager(w.group)
    sizes = {"max_num_tokens_per_dp_rank": 8, "token_hidden_size": 2048, "num_ep_ranks": 2}
    manager.support_fault_tolerance = True
    buffer = manager.get_handle(sizes | {"num_global_experts": EXPERTS, "num_local_experts": 6})
    if w.on_gpu:
        manager.clean_buffers()
        assert not manager.query_fault()
    run_layer(w, load(f"{adapters}.deepep_ll").DeepEPLLPrepareAndFinalize(buffer, 8, 2), True)
    manager.destroy()

    manager = managers.DeepEPV2All2AllManager(w.group)
    manager._gin_checked = True  # That probe asks NCCL.
    sizes = {
        "num_max_tokens_per_rank": 64,
        "hidden": 2048,
        "num_topk": 3,
        "use_fp8_dispatch": False,
    }
    buffer, module = manager.get_handle(sizes), load(f"{adapters}.deepep_v2")
    if not w.on_gpu:  # It is a Triton kernel.
        module._globalize_recv_topk_idx = lambda ids, _, first, __: ids + first * (ids >= 0)
    run_layer(w, module.DeepEPV2PrepareAndFinalize(buffer, 2, 2, first, EXPERTS, 3), True)
    manager.destroy()


def its_one_sided_manager_and_adapter_run_a_layer(w):
    load("vllm.distributed.parallel_state").get_node_count.return_value = 1
    backends = load("flashinfer.comm.comm_backend")
    load(f"{COMMUNICATORS}.mnnvl_compat").CustomCommunicator = backends.TorchDistBackend
    load(f"{MOE}.utils").restore_dispatched_scale_layout = lambda scales, *_: scales
    manager = load(f"{COMMUNICATORS}.all2all").FlashInferNVLinkOneSidedManager(w.group)
    load("vllm.distributed").get_ep_group().device_communicator.all2all_manager = manager
    sizes = load("vllm.forward_context").get_forward_context().dp_metadata
    module = load(f"{MOE}.prepare_finalize.flashinfer_nvlink_one_sided")
    reduced = load(f"{MOE}.topk_weight_and_reduce").TopKWeightAndReduceNoOP()
    on_cpu = {"current_device_index": lambda: 0, "synchronize": w.sync, "empty_cache": w.sync}
    with contextlib.nullcontext() if w.on_gpu else mock.patch.multiple(torch.accelerator, **on_cpu):
        # A later layer that is larger makes vLLM replace the object.
        for most in (8, 900):
            exchange = module.FlashInferNVLinkOneSidedPrepareAndFinalize(most, 3, EXPERTS, 2048)

    def run_step(tokens):
        t = Tokens(w, tokens, 2048)
        y = torch.empty_like(t.x)
        sizes.get_chunk_sizes_across_dp_rank.return_value = tokens

        def step():
            x, _, _, ids, weights = exchange.prepare(
                t.x, t.weights, t.ids, EXPERTS, None, False, UNQUANTISED
            )
            results = exchange.allocate_fused_expert_output(x.shape, x.dtype, x.device, reduced)
            mine = (ids >= t.local.start) & (ids < t.local.stop)
            results.copy_(x * (weights * mine).sum(-1, keepdim=True))
            exchange.finalize(y, results, t.weights, t.ids, False, reduced)

        step()
        replay = w.replayable(step)
        y.zero_()
        replay()
        t.assert_summed(y, t.weight_sums())

    for tokens in ([7, 0], [100, 120], [900, 3]):
        run_step(tokens)
    w.sync()
    manager.checkpoint_prepare()
    manager.checkpoint_restore()
    run_step([2, 5])
    w.sync()
    manager.cleanup()


@cases(
    [
        the_cuda_communicator_sums_gathers_and_scatters,
        commd_takes_what_the_kernel_would_have_had,
        the_default_moe_path_reaches_commd,
        its_flashinfer_class_falls_back_to_trtllm,
        flashinfers_communicator_can_stand_for_the_group,
        its_beam_module_is_taken_over,
        its_communicator_lets_go_for_a_sleep_or_a_checkpoint,
        its_worker_sleeps_without_what_no_other_engine_shares,
        its_deep_ep_managers_and_adapters_run_a_layer,
    ],
    FAST_KINDS,
)
def test_its_classes(pool, kind, scenario, monkeypatch):
    monkeypatch.setenv("LSAN_OPTIONS", "detect_leaks=0")  # Mocks keep their arguments for good.
    pool.run(scenario, kind, "inline", 2, group=True, set_up=set_up)


def set_up_with_flashinfer(w):
    commd.compat.install()
    sys.path.append(str(engine_parts.SITE))  # It has what FlashInfer imports.
    load("flashinfer.moe_ep")
    sys.path.pop()
    set_up(w)


@cases([its_one_sided_manager_and_adapter_run_a_layer], FAST_KINDS)
def test_its_one_sided_classes(pool, kind, scenario, monkeypatch):
    monkeypatch.setenv("LSAN_OPTIONS", "detect_leaks=0")
    pool.run(scenario, kind, "inline", 2, group=True, set_up=set_up_with_flashinfer)


def describe_its_buffer(w):
    group = make_group(w, "tp:0")
    shown = commctl("describe", "vllm:tp-0:vllm-custom-all-reduce").stdout
    w.meet()
    group.device_communicator.destroy()
    return shown


def test_a_buffer_says_which_group_it_serves(pool, monkeypatch):
    monkeypatch.setenv("LSAN_OPTIONS", "detect_leaks=0")
    shown, _ = pool.run(describe_its_buffer, "host", "inline", 2, group=True, set_up=set_up)
    assert "vllm, group tp-0, through vllm-custom-all-reduce" in shown


@pytest.mark.parametrize(
    ("gpus", "has_nvlink", "max_mib", "objects"),
    [
        ([0, 1, 2, 3], False, "", True),
        ([0, 1, 2, 3], True, "", False),
        ([0, 1], False, "", False),
        ([0, 1, 2, 3], False, "8", False),
    ],
)
def test_more_than_two_pcie_cards_keep_vllms_moe_path(gpus, has_nvlink, max_mib, objects):
    offer, platforms = mock.Mock(), mock.Mock()
    offer.peers.configure_mock(world_size=len(gpus), too_wide=None, gather=lambda _: gpus)
    platforms.current_platform.is_fully_connected.return_value = has_nvlink
    with (
        mock.patch.dict(sys.modules, {"vllm.platforms": platforms}),
        mock.patch.dict(os.environ, COMMD_MAX_MIB=max_mib),
    ):
        objection = _vllm_moe._find_pcie_objection(offer, torch.device("cuda", 0))
    assert ("without NVLink" in (objection or "")) == objects
