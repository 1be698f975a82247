"""Times one library's operations. Each is checked first, and a library's best variant counts."""

import contextlib
import functools
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from commd.compat import deep_ep as commd_deep_ep
from commd.qualify._rank import Rank, require_close, rms_norm
from commd.qualify._report import MOE, NORM, SUM, sizes_of
from commd.qualify._steps import NotHereError

_TOP_K = 8
_EXPERTS_EACH = 32


class Variant(NamedTuple):
    operation: str
    tokens: int
    call: Callable[[], Any]
    """Returns its result. The first call finds the input whole; later ones may not."""
    wanted: Any
    tolerance: float = 2**-7


class _Rows(NamedTuple):
    x: Any
    residual: Any
    weight: Any
    total: Any
    normed: Any


def _all_rows(me: Rank) -> Iterator[tuple[int, _Rows]]:
    hidden, counts = sizes_of(me.on_gpu)[:2]
    for tokens in counts:
        x = me.integers(-2, 2, me.world_size, tokens, hidden)
        residual, weight, total = (
            me.integers(-2, 2, tokens, hidden),
            me.integers(1, 2, hidden),
            x.sum(0),
        )
        yield (
            tokens,
            _Rows(x[me.rank].clone(), residual, weight, total, rms_norm(total + residual, weight)),
        )


def _unfused(tokens: int, rows: _Rows, place: Any, reduce: Callable[[], Any]) -> Iterator[Variant]:
    """For a sum of `place`, which may overwrite it. Filling it is not timed."""

    def then_norm() -> Any:
        return torch.rms_norm(reduce() + rows.residual, rows.weight.shape, rows.weight, 1e-6)

    place.copy_(rows.x)
    yield Variant(SUM, tokens, reduce, rows.total)
    place.copy_(rows.x)
    yield Variant(NORM, tokens, then_norm, rows.normed, 2**-6)


def _low_latency(me: Rank, deep_ep: Any, group: Any) -> Iterator[Variant]:
    """DeepEP's decode calls, FP8 out and bfloat16 back, with no experts' work in between."""
    hidden, _, counts = sizes_of(me.on_gpu)
    most, experts = counts[-1], _EXPERTS_EACH * me.world_size
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(most, hidden, me.world_size, experts)
    buffer = deep_ep.Buffer(group, 0, size, True, _EXPERTS_EACH, explicitly_destroy=True)
    shape = _EXPERTS_EACH, me.world_size * most, hidden
    results = torch.ones(shape, dtype=torch.bfloat16, device=me.device)

    def round_trip(x: Any, ids: Any, weights: Any) -> Any:
        handle = buffer.low_latency_dispatch(x, ids, most, experts, use_fp8=True)[2]
        return buffer.low_latency_combine(results, ids, weights, handle)[0]

    for tokens in counts:
        x, ids = me.integers(-2, 2, tokens, hidden), me.choices(tokens, experts, _TOP_K)[me.rank]
        weights = me.integers(1, 2, tokens, _TOP_K, dtype=torch.float32)
        wanted = weights.sum(1, keepdim=True).expand(tokens, hidden)
        yield Variant(MOE, tokens, functools.partial(round_trip, x, ids, weights), wanted)
    buffer.destroy()


def _commd(me: Rank) -> Iterator[Variant]:
    hidden, counts, _ = sizes_of(me.on_gpu)
    with me.client.all_reduce_buffer(
        "timed", group=me.group, max_tokens=counts[-1], hidden=hidden
    ) as tp:
        for tokens, rows in _all_rows(me):
            yield Variant(SUM, tokens, functools.partial(tp.all_reduce, rows.x), rows.total)
            fused = functools.partial(tp.all_reduce_rmsnorm, *rows[:3])
            yield Variant(NORM, tokens, functools.partial(_first, fused), rows.normed)
        has_peer_access = tp._native.spec().peer_access
    if has_peer_access:
        yield from _low_latency(me, commd_deep_ep, me.group)


def _first(call: Callable[[], Any]) -> Any:
    return call()[0]


def _nccl(me: Rank) -> Iterator[Variant]:
    if not me.on_gpu:
        raise NotHereError("it needs a GPU")

    def reduce(place: Any) -> Any:
        dist.all_reduce(place, group=me.nccl_group)
        return place

    for tokens, rows in _all_rows(me):
        place = torch.empty_like(rows.x)
        yield from _unfused(tokens, rows, place, functools.partial(reduce, place))


def _symmetric(me: Rank) -> Iterator[Variant]:
    if not me.on_gpu or me.world_size not in (2, 4, 8):
        raise NotHereError("it needs GPUs, and 2, 4 or 8 ranks")
    symmetric = _installed("torch.distributed._symmetric_memory")
    hidden, counts, _ = sizes_of(me.on_gpu)
    memory = symmetric.empty(counts[-1], hidden, dtype=torch.bfloat16, device=me.device)
    ops = torch.ops.symm_mem
    reductions = [ops.one_shot_all_reduce, ops.two_shot_all_reduce_]
    if symmetric.rendezvous(memory, me.group).multicast_ptr:
        reductions += [ops.multimem_one_shot_all_reduce, ops.multimem_all_reduce_]
    for tokens, rows in _all_rows(me):
        for reduce in reductions:
            call = functools.partial(reduce, memory[:tokens], "sum", me.group.group_name)
            yield from _unfused(tokens, rows, memory[:tokens], call)


def _flashinfer(me: Rank) -> Iterator[Variant]:
    # Where there is multicast, "auto" is the other backend.
    for backend in ("trtllm", "auto"):
        yield from _flashinfer_backend(me, backend)


def _flashinfer_backend(me: Rank, backend: str) -> Iterator[Variant]:
    comm = _installed("flashinfer.comm")
    hidden, counts, _ = sizes_of(me.on_gpu)
    workspace = comm.create_allreduce_fusion_workspace(
        backend,
        me.world_size,
        me.rank,
        counts[-1],
        hidden,
        torch.bfloat16,
        group=me.group,
        comm_backend=_installed("flashinfer.comm.mnnvl").TorchDistBackend(me.group),
    )
    patterns = comm.AllReduceFusionPattern

    def call(x: Any, pattern: int, result: str, **tensors: Any) -> Any:
        comm.allreduce_fusion(x, workspace, pattern, launch_with_pdl=True, **tensors)
        return tensors[result]

    for tokens, rows in _all_rows(me):
        out, total = torch.empty_like(rows.x), torch.empty_like(rows.x)
        yield Variant(
            SUM,
            tokens,
            functools.partial(call, rows.x, patterns.kAllReduce, "output", output=out),
            rows.total,
        )
        tensors = {"residual_in": rows.residual, "rms_gamma": rows.weight, "residual_out": total}
        fused = functools.partial(
            call, rows.x, patterns.kARResidualRMSNorm, "norm_out", norm_out=out, **tensors
        )
        yield Variant(NORM, tokens, fused, rows.normed)
    workspace.destroy()


def _deep_ep(me: Rank) -> Iterator[Variant]:
    return _low_latency(me, _installed("deep_ep"), me.nccl_group)


def _installed(name: str) -> Any:
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        raise NotHereError("it is not installed")
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise NotHereError(f"it cannot be imported: {error}") from None


_VARIANTS = {
    "commd": _commd,
    "NCCL": _nccl,
    "PyTorch symmetric": _symmetric,
    "FlashInfer": _flashinfer,
    "DeepEP": _deep_ep,
}


def _microseconds(me: Rank, variant: Variant) -> float:
    """On a GPU the calls are replayed from a graph, as an engine's are."""
    calls = 20 if me.on_gpu and variant.tokens <= 256 else 4
    graph = torch.cuda.CUDAGraph() if me.on_gpu else None
    with torch.cuda.graph(graph) if graph else contextlib.nullcontext():
        for _ in range(calls):
            variant.call()
    times = []
    for _ in range(7):
        me.synchronize()
        dist.barrier()
        if graph:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # This one takes up the ranks' different starts.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3)
        else:
            begun = time.perf_counter()
            for _ in range(calls):
                variant.call()
            times.append((time.perf_counter() - begun) * 1e6)
    return me.greatest(statistics.median(times) / calls)


def run(me: Rank, contender: str) -> dict[str, dict[int, float]]:
    times: dict[str, dict[int, float]] = {}
    for variant in _VARIANTS[contender](me):
        me.synchronize()
        dist.barrier()
        require_close(
            f"{variant.operation} of {variant.tokens} tokens",
            variant.call(),
            variant.wanted,
            variant.tolerance,
        )
        known = times.setdefault(variant.operation, {})
        took = _microseconds(me, variant)
        known[variant.tokens] = min(took, known.get(variant.tokens, took))
    return times
