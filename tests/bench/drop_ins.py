"""Measures the CPU time of an eager call on one rank, and what each drop-in layer adds to it."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

import torch
import torch.distributed as dist

import commd
from commd._groups import members_of
from commd.compat import _switch, beam, deep_ep, flashinfer_comm
from commd.compat._fallback import Offer
from commd.compat._reducer import Reducer
from commd.moe import LayerConfig, ParallelConfig, make_prepare_finalize
from daemon import Daemon
from report import markdown

HIDDEN, EXPERTS, TOP_K = 256, 4, 2
CALLS, BATCHES = 50, 60
ALONE = {"rank": 0, "world_size": 1, "max_tokens": 4, "hidden": HIDDEN, "launch": "inline"}


def all_reduce_pairs(client, x):
    """Each layer's call, and the native one that does the same."""
    tp, comm, group = client.all_reduce_buffer("tp", **ALONE), flashinfer_comm, dist.group.WORLD
    residual, out, summed, weight = x.clone(), x.clone(), x.clone(), x[0].clone()
    outputs = {"out": out, "residual_out": summed}

    def norm():
        tp.all_reduce_rmsnorm(x, residual, weight, **outputs)

    _, table = comm.trtllm_create_ipc_workspace_for_all_reduce_fusion(0, 1, 4, HIDDEN)
    tensors = None, residual, summed, out, None, None, weight, 1e-6, None, None
    call = x, 1, 0, len(x), HIDDEN, table, False, True, True, 1, None, *tensors
    yield "trtllm_allreduce_fusion", lambda: comm.trtllm_allreduce_fusion(*call), norm

    workspace = comm.create_allreduce_fusion_workspace("auto", 1, 0, 4, HIDDEN)
    given = {"residual_in": residual, "rms_gamma": weight, "residual_out": summed}
    yield (
        "allreduce_fusion",
        lambda: comm.allreduce_fusion(x, workspace, 1, norm_out=out, **given),
        norm,
    )

    how = commd.Quantise("fp8_static", x.new_ones(1, dtype=torch.float32))
    narrow = commd.Quantised(x.to(torch.float8_e4m3fn))
    yield (
        "allreduce_fusion, FP8",
        lambda: comm.allreduce_fusion(
            x, workspace, 2, quant_out=narrow.codes, scale_factor=how.factor, **given
        ),
        lambda: tp.all_reduce_rmsnorm(
            x, residual, weight, quantise=how, out=narrow, residual_out=summed
        ),
    )

    handle = comm.init_custom_ar(comm.create_shared_buffer(4096), None, 0, True)
    yield (
        "vllm_all_reduce",
        lambda: comm.all_reduce(handle, x, out, 0, 0, 36),
        lambda: tp.all_reduce(x, out=out),
    )

    # Its create() makes nothing for one rank.
    offer = Offer(members_of(group), "the benchmark", lambda: None)
    sandwich = beam.BeamAllReduceWorkspace(members_of(group), HIDDEN, 4, None)
    _switch.attach(offer, Reducer(offer, 4, HIDDEN, x.dtype), sandwich, shares=False)
    norms = {"post_norm": commd.Norm(weight), "next_norm": commd.Norm(weight), "scales": (1.0, 1.0)}
    yield (
        "beam_allreduce_norm_residual_norm",
        lambda: beam.beam_allreduce_norm_residual_norm(
            x, residual, weight, 1e-6, weight, 1e-6, (1.0, 1.0), sandwich
        ),
        lambda: tp.all_reduce_sandwich(x, residual, **norms),
    )


def moe_pairs(client, x):
    ep, group = client.moe_buffer("ep", **ALONE, num_experts=EXPERTS, top_k=TOP_K), dist.group.WORLD
    ids = torch.arange(TOP_K, device=x.device).repeat(len(x), 1)
    weights, buffer = torch.ones_like(ids).float(), deep_ep.Buffer(group)

    def both(name, dispatch, combine, native_dispatch, *native_weights):
        theirs, ours = dispatch(), native_dispatch()
        rows = torch.zeros_like(ours.x, dtype=x.dtype)
        yield f"{name}: dispatch", dispatch, native_dispatch
        yield (
            f"{name}: combine",
            lambda: combine(rows, theirs),
            lambda: ep.combine(rows, ours.handle, *native_weights),
        )

    def batched():
        got = ep.dispatch(x, ids, layout="batched", quantise="fp8_block", column_major_scales=True)
        got.counts = got.handle.expert_rows
        return got

    yield from both(
        "DeepEP low latency",
        lambda: buffer.low_latency_dispatch(x, ids, 4, EXPERTS),
        lambda rows, got: buffer.low_latency_combine(rows, ids, weights, got[2]),
        batched,
        weights,
    )
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    yield from both(
        "DeepEP high throughput",
        lambda: buffer.dispatch(x, None, per_rank, None, in_rank, per_expert, ids, weights),
        lambda rows, got: buffer.combine(rows, got[4]),
        lambda: ep.dispatch(x, ids, weights, rows="exact"),
    )
    elastic = deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=4)
    yield from both(
        "DeepEP v2",
        lambda: elastic.dispatch(x, ids, weights, num_experts=EXPERTS, do_cpu_sync=False),
        lambda rows, got: elastic.combine(rows, got[3]),
        lambda: ep.dispatch(x, ids, weights),
    )
    exchange = make_prepare_finalize(
        ParallelConfig("deepep_low_latency", group), LayerConfig(HIDDEN, EXPERTS, TOP_K, 4)
    )
    yield from both(
        "commd.moe, low latency",
        lambda: exchange.prepare(x, ids, weights),
        exchange.finalize,
        lambda: ep.dispatch(x, ids, weights, layout="batched"),
        "dispatched",
    )


def native_calls(client, x):
    tp = client.all_reduce_buffer("native", **ALONE)
    residual, out, summed, weight = x.clone(), x.clone(), x.clone(), x[0].clone()
    return {
        "barrier": tp.barrier,
        "all_reduce": lambda: tp.all_reduce(x, out=out),
        "all_reduce, allocating": lambda: tp.all_reduce(x),
        "all_reduce_rmsnorm": lambda: tp.all_reduce_rmsnorm(
            x, residual, weight, out=out, residual_out=summed
        ),
        "all_reduce_rmsnorm, allocating": lambda: tp.all_reduce_rmsnorm(x, residual, weight),
        "torch.add": lambda: torch.add(x, residual, out=out),
    }


def measure(calls, sync):
    """Microseconds for each. Batches alternate, so that all see the same machine."""
    times = {call: [] for call in calls}
    for _ in range(BATCHES):
        for call, taken in times.items():
            sync()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            taken.append((time.perf_counter() - start) / CALLS * 1e6)
    return [statistics.median(taken) for taken in times.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cuda", "host"], default="cuda")
    on_gpu = parser.parse_args().backend == "cuda"
    torch.set_num_threads(1)
    with Daemon("cuda" if on_gpu else "host") as daemon, tempfile.TemporaryDirectory() as folder:
        os.environ |= daemon.env | {"GLOO_SOCKET_IFNAME": "lo"}
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=0, world_size=1)
        client = commd.connect()
        x = torch.ones(2, HIDDEN, dtype=torch.bfloat16, device="cuda" if on_gpu else "cpu")
        sync = torch.cuda.synchronize if on_gpu else lambda: None
        calls = native_calls(client, x)
        times = (f"{us:.1f}" for us in measure(calls.values(), sync))
        print(markdown(["call", "µs"], zip(calls, times, strict=True)), end="\n\n")
        rows = []
        for pairs in (all_reduce_pairs, moe_pairs):
            for name, layer, native in pairs(client, x):
                ours, plain = measure([layer, native], sync)
                rows.append([name, *(f"{us:.1f}" for us in (plain, ours, ours - plain))])
    print(markdown(["call", "native", "drop-in", "added"], rows))


if __name__ == "__main__":
    main()
