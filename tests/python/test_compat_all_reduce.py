"""FlashInfer's, Beam's and the one-call all-reduce, as their callers use them."""

import contextlib
import os
import sys
import types

import pytest

import commd
import commd.compat
from backends import FAST_KINDS
from commd.compat import beam, vllm
from commd.compat import flashinfer_comm as comm
from daemon import shared_bytes, wait_until
from fused_reference import assert_is_norm, assert_is_quantised, finalize, rank_order_sum, times
from pool import cases, run_group
from worker import EPS, assert_identical, torch

FORMATS = {2: "fp8_static", 3: "nvfp4", 8: "fp8_group", 10: "fp8_token"}
FORMATS |= {4: "fp8_static", 5: "nvfp4", 9: "fp8_group", 11: "fp8_token"}
UNUSED = dict.fromkeys(["allreduce_out", "residual_in", "residual_out", "norm_out", "quant_out"])
UNUSED |= dict.fromkeys(["scale_out", "rms_gamma", "rms_eps", "scale_factor", "layout_code"])
UNUSED |= {"use_oneshot": None}


def nans(like):
    return torch.full_like(like, torch.nan)


@contextlib.contextmanager
def ipc_workspace(w, **options):
    handles, table, *rest = comm.trtllm_create_ipc_workspace_for_all_reduce_fusion(
        w.rank, w.world_size, 8, 256, group=w.group, **options
    )
    yield table, *rest
    comm.trtllm_destroy_ipc_workspace_for_all_reduce(handles, group=w.group)


def unified_workspace(w, **options):
    sizes = {"max_token_num": 8, "hidden_dim": 256, "dtype": torch.bfloat16}
    place = {"world_size": w.world_size, "rank": w.rank, "group": w.group}
    return comm.create_allreduce_fusion_workspace(**sizes | place | options)


def trtllm(w, table, x, pattern, shape=None, **given):
    tokens, hidden = shape or x.shape
    place = {"world_size": w.world_size, "world_rank": w.rank, "workspace_ptrs": table}
    modes = {"launch_with_pdl": True, "trigger_completion_at_end": False, "fp32_acc": False}
    sizes = {"token_num": tokens, "hidden_dim": hidden, "pattern_code": pattern}
    comm.trtllm_allreduce_fusion(allreduce_in=x, **place | modes | sizes | UNUSED | given)


def narrow_outputs(w, name, tokens, hidden, layout):
    """As FlashInfer's callers make them."""
    codes = torch.empty(tokens, hidden, dtype=torch.float8_e4m3fn, device=w.device)
    if name == "nvfp4":
        rows = {"128x4": 128, "8x4": -(-tokens // 8) * 8, "linear": tokens}[layout]
        scales = torch.empty(rows, hidden // 64, dtype=torch.int32, device=w.device)
        return codes.view(torch.uint8)[:, : hidden // 2].contiguous(), scales
    if name == "fp8_group":
        words = torch.empty(hidden // 256, -(-tokens // 4) * 4, dtype=torch.int32, device=w.device)
        return codes, words.T[:tokens]
    return codes, torch.empty(tokens, 1, device=w.device)


def every_pattern_eagerly_and_replayed(w):
    workspace = unified_workspace(w)
    layouts = {3: [None, 1], 5: [0, 2]}
    patterns = [(code, layout) for code in FORMATS for layout in layouts.get(code, [None])]
    with ipc_workspace(w) as (table,):
        for pattern, code in patterns:
            case, name = w.case(5, 512), FORMATS[pattern]
            layout = ["128x4", "8x4", "linear"][code or 0] if name == "nvfp4" else None
            factor = torch.tensor([0.25]) if name in ("fp8_static", "nvfp4") else None
            how = commd.Quantise(name, factor, 64 if name == "fp8_group" else None, layout)
            y = nans(case.x)
            norm = {"residual_in": case.residual, "rms_gamma": case.weight, "rms_eps": EPS}
            trtllm(w, table, case.x, 1, **norm, norm_out=y, residual_out=nans(y), weight_bias=1)
            assert_is_norm(y, case.hidden, case.weight.cpu(), 1)
            for unified in (False, True):
                codes, scales = narrow_outputs(w, name, 5, 512, layout)
                normed, summed = nans(y), nans(y)
                given = norm | {"norm_out": normed, "residual_out": summed, "weight_bias": 1.0}
                given |= {"quant_out": codes, "scale_out": scales, "layout_code": code}
                given |= {"block_quant_group_size": how.group_size}
                if unified:
                    given["scale_factor"] = None if factor is None else factor.to(w.device)
                    step = lambda: comm.allreduce_fusion(case.x, workspace, pattern, **given)  # noqa: B023, E731
                    w.replayable(step)()
                else:
                    trtllm(w, table, case.x, pattern, scale_factor=0.25, use_oneshot=False, **given)
                assert_identical(summed, case.hidden)
                assert_identical(normed, (y if pattern in (4, 5, 9, 11) else nans(y)).cpu())
                scales = scales.view(torch.uint8) if name == "nvfp4" else scales
                got = commd.Quantised(codes, None if name == "fp8_static" else scales)
                assert_is_quantised(got, y, how)
    workspace.destroy()


def later_calls_may_be_larger_flat_or_of_another_dtype(w):
    with ipc_workspace(w, create_metadata=True) as (table, metadata):
        assert table.shape == (3 * w.world_size + 1,)
        assert metadata["hidden_dim"] == 256
        for shape, dtype in [
            ((0, 256), torch.bfloat16),
            ((300, 7168), torch.bfloat16),
            ((3, 16384), torch.float32),
            ((9, 40), torch.float16),
        ]:
            case = w.case(*shape, dtype=dtype)
            total, normed, summed = (nans(case.x) for _ in range(3))
            flat = {"shape": shape, "metadata": metadata, "allreduce_out": total.view(-1)}
            trtllm(w, table, case.x.view(-1), 0, **flat)
            case.check_sum(total)
            given = {"residual_in": case.residual, "rms_gamma": case.weight, "rms_eps": EPS}
            trtllm(w, table, case.x, 1, **given, norm_out=normed, residual_out=summed)
            case.check_norm(normed, summed)


def outputs_may_be_the_inputs_or_have_room_to_spare(w):
    workspace, case = unified_workspace(w), w.case(4, 256)
    x, residual = case.x.clone(), case.residual.clone()
    norm = {"rms_gamma": case.weight, "rms_eps": EPS, "residual_in": residual}
    assert comm.allreduce_fusion(x, workspace, 1, norm_out=x, residual_out=residual, **norm) is x
    case.check_norm(x, residual)
    case.check_sum(comm.allreduce_fusion(case.x, workspace, 0))

    codes, scales = torch.zeros_like(x), torch.zeros(4096, device=w.device)
    norm["residual_in"] = case.residual
    comm.allreduce_fusion(case.x, workspace, 3, quant_out=codes, scale_out=scales, **norm)
    codes, scales = (t.view(torch.uint8).view(-1) for t in (codes, scales))
    got = commd.Quantised(codes[:512].view(4, 128), scales[:2048].view(128, 16))
    assert_is_quantised(got, x, commd.Quantise("nvfp4"))
    assert not codes[512:].any()


def expert_inputs(w, dense, weight_dtype):
    random = torch.Generator().manual_seed(next(w.seeds))
    every = []
    for _ in range(w.world_size):
        rows, shared = (torch.randn(n, 256, generator=random).bfloat16() for n in (12, 4))
        weights = torch.rand(4, 3, generator=random).to(weight_dtype)
        row_map = torch.randint(-1, 12, (4, 3), generator=random).int()
        if dense:
            rows, row_map, weights = rows.view(3, 4, 256), None, weights.T.contiguous()
        every.append(commd.ExpertRows(rows, row_map, weights, shared))
    return every, [t if t is None else t.to(w.device) for t in every[w.rank][:4]]


def the_moe_fusions(w):
    workspace, case = unified_workspace(w), w.case(4, 256)
    norm = {"residual_in": case.residual, "rms_gamma": case.weight, "rms_eps": EPS}
    place = {"world_rank": w.rank, "world_size": w.world_size, "launch_with_pdl": True}
    place |= {"workspace_ptrs": workspace.workspace_tensor}
    normed, summed, total = (nans(case.x) for _ in range(3))

    def check(every, scale=1.0):
        wanted = rank_order_sum([finalize(x._replace(scale=scale)) for x in every])
        assert_identical(summed, rank_order_sum([wanted, case.residual.cpu()]))
        assert_is_norm(normed, summed.cpu(), case.weight.cpu(), 0)
        return wanted

    every, (rows, row_map, weights, shared) = expert_inputs(w, False, torch.bfloat16)
    experts = {"expanded_idx_to_permuted_idx": row_map, "expert_scale_factor": weights}
    experts |= {"shared_expert_output": shared, "residual_out": summed}
    normed = comm.allreduce_fusion(rows, workspace, 7, **norm, **experts)
    check(every)
    # FlashInfer reads only as many rows of these as there are tokens.
    spare = {name: torch.cat([experts[name]] * 2) for name in list(experts)[:2]}
    summed.zero_()
    normed = comm.allreduce_fusion(rows, workspace, 7, **norm, **experts | spare)
    check(every)
    wide = {"expert_scale_factor": torch.cat([weights] * 2, 1)}
    with pytest.raises(commd.InvalidArgumentError, match="expert_scale_factor has shape"):
        comm.allreduce_fusion(rows, workspace, 7, **norm, **experts | wide)
    codes, scales = narrow_outputs(w, "nvfp4", 4, 256, "128x4")
    comm.trtllm_moe_finalize_allreduce_fusion(
        rows,
        case.residual,
        case.weight,
        norm_out=normed,
        quant_out=codes,
        scale_out=scales,
        eps=EPS,
        routed_scaling_factor=2.5,
        **place,
        **experts,
    )
    check(every, 2.5)
    got = commd.Quantised(codes, scales.view(torch.uint8))
    assert_is_quantised(got, normed, commd.Quantise("nvfp4"))

    for unified in (False, True):
        every, (rows, _, weights, shared) = expert_inputs(w, True, torch.float32)
        given = norm | {"moe_reduction_device_num_experts": 3, "moe_reduction_scale_input": weights}
        given |= {"moe_reduction_active_experts_token_input": rows.view(-1)}
        given |= {"moe_reduction_token_input": shared, "norm_out": normed, "residual_out": summed}
        if unified:
            total = given["moe_reduction_token_input"] = shared.clone()
            assert comm.allreduce_fusion(rows, workspace, 6, output=total, **given) is normed
        else:
            given |= dict.fromkeys(["layout_code", "quant_out", "scale_out"]) | place
            comm.trtllm_moe_allreduce_fusion(
                token_num=4, hidden_dim=256, scale_factor=1.0, moe_allreduce_out=total, **given
            )
        assert_identical(total, check(every))


def a_checkpoint_keeps_graphs(w):
    workspace, case = unified_workspace(w, backend="trtllm"), w.case(4, 256)
    assert workspace.backend == "trtllm"
    assert workspace.metadata["use_fp32_lamport"] is False
    for tokens, hidden, is_enough in [(8, 256, True), (2, 1024, True), (9, 256, False)]:
        sizes = w.world_size, tokens, hidden, torch.float32
        assert workspace.is_buffer_size_sufficient(*sizes) == is_enough
    total = nans(case.x)
    replay = w.replayable(lambda: comm.allreduce_fusion(case.x, workspace, 0, output=total))
    workspace.checkpoint_prepare()
    with pytest.raises(commd.ConflictError, match="checkpoint_restore"):
        comm.allreduce_fusion(case.x, workspace, 0)
    workspace.checkpoint_restore(None)
    replay()
    case.check_sum(total)


def the_custom_all_reduce_registers_and_replays(w):
    meta = comm.create_shared_buffer(comm.vllm_meta_size() + 4096, group=w.group)
    data = comm.create_shared_buffer(4096)
    handle = comm.vllm_init_custom_ar(meta, torch.empty(64, device=w.device), w.rank, False)
    comm.vllm_register_buffer(handle, data)
    shapes = [
        ((8 * 1009,), torch.float16),
        ((3, 5, 512), torch.float32),
        ((70000,), torch.bfloat16),
    ]
    cases = [w.case(*shape, dtype=dtype) for shape, dtype in shapes]
    inputs = [nans(case.x) for case in cases]
    outs = [nans(case.x) for case in cases]

    def step():
        for x, out in zip(inputs, outs, strict=True):
            comm.vllm_all_reduce(handle, x, out, 0, 0, 36)

    replay = w.replayable(step)
    gathered = [None] * w.world_size
    torch.distributed.all_gather_object(gathered, comm.vllm_get_graph_buffer_ipc_meta(handle))
    comm.vllm_register_graph_buffers(handle, *zip(*gathered, strict=True))
    for x, case in zip(inputs, cases, strict=True):
        x.copy_(case.x)
    replay()
    for out, case in zip(outs, cases, strict=True):
        case.check_sum(out)

    turned = cases[1].x.permute(2, 0, 1)
    out = nans(turned)
    comm.all_reduce(handle, turned, out, data[w.rank], 4096, 8)
    cases[1].check_sum(out.permute(1, 2, 0))
    # Each rank lays out its input and its output in its own way.
    x = turned.contiguous() if w.rank == 0 else turned
    out = nans(turned.contiguous() if w.rank < 2 else turned)
    comm.all_reduce(handle, x, out, 0, 0, 8)
    cases[1].check_sum(out.permute(1, 2, 0))
    with pytest.raises(commd.InvalidArgumentError, match="inp has gaps"):
        comm.all_reduce(handle, turned[::2], out[::2], 0, 0, 8)
    with pytest.raises(commd.InvalidArgumentError, match="has 1 entries"):
        comm.register_buffer(handle, [0])
    comm.vllm_dispose(handle)
    with pytest.raises(commd.InvalidArgumentError, match="disposed"):
        comm.all_reduce(handle, turned, out, 0, 0, 8)
    for pointers in (meta, data):
        comm.free_shared_buffer(pointers, w.group)


def beam_calls(w):
    workspace = beam.BeamAllReduceWorkspace.create(w.group, 256, 8, torch.bfloat16)
    assert workspace.small_batch_max_tokens == 6400 // w.world_size
    case = w.case(4, 256)
    every, (rows, row_map, weights, _) = expert_inputs(w, False, torch.float32)
    x = types.SimpleNamespace(
        gemm2_permuted=rows, expanded_idx_to_permuted_idx=row_map, expert_weights=weights
    )
    total = rank_order_sum([finalize(x._replace(shared=None, scale=2.5)) for x in every])
    # With no eps there is no norm, whatever the weight.
    hidden, normed = beam.beam_finalize_allreduce_norm_residual_norm(
        x, case.residual, case.weight, None, case.weight, EPS, (0.5, 0.75), workspace, 2.5
    )
    assert_identical(hidden, rank_order_sum([times(total, 0.5), times(case.residual.cpu(), 0.75)]))
    assert_is_norm(normed, hidden.cpu(), case.weight.cpu(), 0)
    hidden, normed = beam.beam_allreduce_norm_residual_norm(
        case.x, torch.zeros_like(case.x), case.weight, EPS, case.weight, None, None, workspace
    )
    assert normed is None
    assert_is_norm(hidden, case.total, case.weight.cpu(), 0)


def one_call_makes_a_workspace_for_each_group(w):
    groups = [torch.distributed.new_group([rank]) for rank in range(w.world_size)]
    case = w.case(2, 3, 256)
    operands = case.x, case.residual, case.weight, EPS
    assert commd.compat.allreduce_residual_rmsnorm(groups[w.rank], *operands) == (None, None)
    config = types.SimpleNamespace(parallel_config=types.SimpleNamespace(tp_group=w.group))
    for group in (config, None, torch.distributed.new_group(), w.group):
        case.check_norm(*commd.compat.allreduce_residual_rmsnorm(group, *operands))
    commd.compat.cleanup_workspaces()
    case.check_norm(*commd.compat.allreduce_residual_rmsnorm(w.group, *operands))
    commd.compat.cleanup_workspaces()


def calls_compile_into_one_graph(w):
    unified = unified_workspace(w)
    sandwich = beam.BeamAllReduceWorkspace.create(w.group, 256, 8, torch.bfloat16)

    def layer(x, residual, weight):
        x, residual = x * 2, residual + 1
        norm = {"residual_in": residual, "rms_gamma": weight}
        comm.allreduce_fusion(x, unified, 1, norm_out=x, residual_out=residual, **norm)
        x, residual = commd.compat.allreduce_residual_rmsnorm(w.group, x * 2, residual, weight)
        norms = weight, EPS, None, EPS, (0.5, 0.25), sandwich
        return beam.beam_allreduce_norm_residual_norm(x, residual, *norms)

    # Inductor needs a C++ build for the CPU, and the other backend functionalises just as it does.
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if w.on_gpu else "aot_eager")
    for case in (w.case(4, 256), w.case(7, 256)):
        operands = case.x, case.residual, case.weight
        for got, wanted in zip(compiled(*operands), layer(*operands), strict=True):
            assert not wanted.isnan().any()
            assert_identical(got, wanted.cpu())
        commd.compat.cleanup_workspaces()


def a_saved_graph_runs_without_tracing(w, folder):
    """As one from an engine's compile cache does, in a later run of the program."""
    workspace, case, path = unified_workspace(w), w.case(4, 256), folder / f"graph{w.rank}"
    operands = case.x, case.residual, case.weight

    def layer(x, residual, weight):
        total = comm.allreduce_fusion(x, workspace, 0)
        return total, *commd.compat.allreduce_residual_rmsnorm(w.group, x, residual, weight, EPS)

    def save(graph, inputs):
        order = [[given is t for t in operands].index(True) for given in inputs]
        path.write_text(f"{graph.code}\norder = {order}")
        return graph

    if not path.exists():
        torch.compile(layer, fullgraph=True, backend=save)(*operands)
        return
    names = {"torch": torch}
    exec(path.read_text(), names)
    total, *normed = names["forward"](None, *(operands[place] for place in names["order"]))
    case.check_sum(total)
    case.check_norm(*normed)


def what_cannot_be_honoured_is_named(w):
    sys.modules["flashinfer.comm"] = None  # So there is nothing to fall back to.
    for name, options in [("mnnvl-cutedsl", {"backend": "mnnvl-cutedsl"}), ("top_k", {"top_k": 8})]:
        with pytest.raises(commd.UnavailableError, match=name):
            unified_workspace(w, **options)
    with pytest.raises(commd.InvalidArgumentError, match="no kernel for pattern 13"):
        comm.allreduce_fusion(torch.ones(4, 256, device=w.device), unified_workspace(w), 13)
    with pytest.raises(commd.InvalidArgumentError, match=r"rank 1 of .* gave its rank as 0"):
        unified_workspace(w, rank=0)
    with pytest.raises(commd.InvalidArgumentError, match="group is a str"):
        unified_workspace(w, group="tp")
    case = w.case(4, 256)
    norm = {"residual_in": case.residual, "rms_gamma": case.weight, "residual_out": nans(case.x)}
    codes = torch.empty(4, 256, dtype=torch.uint8, device=w.device)
    with ipc_workspace(w) as (table,):
        for pattern, given, message in [
            (0, {}, "pattern 0 needs allreduce_out"),
            (1, norm, "pattern 1 needs norm_out"),
            (7, norm, "pattern 7 is not one"),
            (2, norm | {"quant_out": codes}, "needs scale_factor"),
            (8, norm | {"quant_out": codes}, "needs block_quant_group_size"),
            (3, norm | {"quant_out": codes, "layout_code": 5}, "layout_code 5"),
            (3, norm | {"quant_out": codes, "scale_out": codes}, "scale_out has room for 1024"),
            (0, {"token_num": 5}, "token_num is 5"),
            (0, {"world_size": 7}, "world_size 7"),
        ]:
            with pytest.raises(commd.InvalidArgumentError, match=message):
                trtllm(w, table, case.x, pattern, **given)
        total = nans(case.x)
        trtllm(w, table, case.x, 0, allreduce_out=total)
        case.check_sum(total)
        # A call that only one rank's layer refuses must not leave the others waiting.
        with pytest.raises(commd.Error, match="needs allreduce_out" if w.rank == 0 else "refused"):  # noqa: PT012
            trtllm(w, table, case.x, 0, allreduce_out=total if w.rank else None)
            w.sync()
            trtllm(w, table, case.x, 0, allreduce_out=total)
        w.meet()
    with pytest.raises(commd.AbortedError, match="closed"):
        trtllm(w, table, case.x, 0, allreduce_out=total)


SCENARIOS = [
    every_pattern_eagerly_and_replayed,
    later_calls_may_be_larger_flat_or_of_another_dtype,
    outputs_may_be_the_inputs_or_have_room_to_spare,
    the_moe_fusions,
    a_checkpoint_keeps_graphs,
    the_custom_all_reduce_registers_and_replays,
    beam_calls,
    one_call_makes_a_workspace_for_each_group,
    what_cannot_be_honoured_is_named,
]


@cases(SCENARIOS, FAST_KINDS)
def test_each_librarys_calls(pool, kind, launch, scenario):
    pool.run(scenario, kind, launch, 3, group=True, PYTORCH_ALLOC_CONF="expandable_segments:True")


def test_calls_compile(fast_node):
    run_group(fast_node, 2, [calls_compile_into_one_graph])


def test_compiled_calls_work_in_a_later_run(host, tmp_path):
    for _ in range(2):
        run_group(host, 2, [a_saved_graph_runs_without_tracing], tmp_path)


def dropping_a_workspace_frees_it(w):
    for _ in range(25):
        for make in (
            lambda: unified_workspace(w),
            lambda: comm.trtllm_create_ipc_workspace_for_all_reduce_fusion(w.rank, 2, 8, 256),
            lambda: beam.BeamAllReduceWorkspace.create(w.group, 256, 8, torch.bfloat16),
            lambda: vllm.CustomAllreduce(w.group, "cpu"),
        ):
            workspace = make()
            assert shared_bytes(os.getpid()) > 0
            del workspace
            assert shared_bytes(os.getpid()) == 0


def test_del_frees_the_memory(host):
    run_group(host, 2, [dropping_a_workspace_frees_it])
    wait_until(lambda: not host.json("list").get("buffers"))
