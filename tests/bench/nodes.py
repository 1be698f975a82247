"""Buffers that span daemons, over NCCL on loopback: their time, and the bytes that cross."""

import argparse
import functools
import json
import math
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

sys.path.append(str(Path(__file__).parents[1] / "support"))

import torch
import torch.distributed as dist

import commd
from cell import EPS, MAX_TOKENS, TOKEN_COUNTS, Cell, Operands, Problem
from cluster import LOOPBACK, Cluster
from daemon import BIN, commctl_json
from mps import Mps
from ranks import run_ranks
from timing import capture, line_up, time_replays

LANES, HIDDEN, EXPERTS, TOP_K = 2, 7168, 256, 8
MOE_TOKENS = (1, 128, 2048)
FP8_ROW_BYTES = HIDDEN + HIDDEN // 128 * 4


def time_graph(step, steps):
    step()
    line_up()
    graph, _ = capture(SimpleNamespace(step=step, spinning_kernel=None), steps, None)
    return time_replays(graph, steps, replays=7, warm_ups=1)


def bytes_sent(name, step):
    """By each node, on average: as its daemon counts, and as loopback does, if that is shown."""

    def counters():
        line_up()
        relay = commctl_json("describe", name)["buffer"]["relay"]
        lines = Path("/proc/net/dev").read_text().splitlines()
        wire = sum(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")
        line_up()
        return torch.tensor([int(relay["sent_bytes"]), wire], dtype=torch.float64)

    before = counters()
    step()
    counted = counters() - before
    dist.all_reduce(counted)
    given, wire = (counted / dist.get_world_size()).tolist()
    return given, wire * LANES / dist.get_world_size()


def nccl_and_norm(o, group):
    dist.all_reduce(o.input, group=group)
    torch.add(o.input, o.residual, out=o.residual_out)
    o.out = torch.rms_norm(o.residual_out, o.weight.shape, o.weight, EPS)


def all_reduce(client, rank, ranks):
    everyone = dist.new_group(backend="nccl")
    leaders = dist.new_group(range(0, ranks, LANES), backend="nccl")
    spec = {"group": dist.group.WORLD, "max_tokens": MAX_TOKENS, "hidden": HIDDEN, "timeout": 30}
    with client.all_reduce_buffer("tp", **spec) as tp:
        for tokens in TOKEN_COUNTS:
            cell, steps = Cell(ranks, HIDDEN, tokens), 20 if tokens <= 128 else 3
            o, problem = Operands.allocate(cell, "cuda"), Problem(cell, rank, "cuda", 1)
            contenders = {
                "commd": functools.partial(o.run, tp),
                "nccl": functools.partial(nccl_and_norm, o, everyone),
            }
            row = {"nodes": tp.nodes, "tokens": tokens}
            for name, step in contenders.items():
                row[f"{name}_us"] = time_graph(step, steps)
                problem.load(o)
                step()
                problem.error(o)
            lead = functools.partial(nccl_and_norm, o, leaders)
            row["nccl_one_a_node_us"] = time_graph(o.out.zero_ if rank % LANES else lead, steps)
            row["bytes"], row["loopback_bytes"] = bytes_sent("tp", contenders["commd"])
            yield row


def other_nodes_of_a_token(nodes):
    """How many it goes to on average, with uniform routing."""
    return (nodes - 1) * (
        1 - math.comb(EXPERTS - EXPERTS // nodes, TOP_K) / math.comb(EXPERTS, TOP_K)
    )


def moe_bytes(nodes, lanes, tokens):
    """What a node should send in a dispatch, and in a combine with the dispatched weights."""
    rows = lanes * tokens * other_nodes_of_a_token(nodes)
    return rows * FP8_ROW_BYTES + lanes * tokens * TOP_K * 8 * (nodes - 1), rows * 2 * HIDDEN


def moe(client, rank):
    spec = {"hidden": HIDDEN, "num_experts": EXPERTS, "top_k": TOP_K, "role": "prefill"}
    with client.moe_buffer("ep", group=dist.group.WORLD, max_tokens=MAX_TOKENS, **spec) as ep:
        for tokens in MOE_TOKENS:
            torch.manual_seed(rank)
            x = torch.randint(-4, 5, (tokens, HIDDEN), device="cuda").bfloat16()
            ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K).indices
            weights = torch.ones(tokens, TOP_K, device="cuda")
            got = ep.dispatch(x, ids, weights, quantise="fp8_block_pow2", max_tokens=tokens)
            rows = (got.x.float() * got.scales.repeat_interleave(128, 1)).bfloat16()
            y = torch.empty_like(x)
            spare = ep.dispatch(x, ids, weights, quantise="fp8_block_pow2", max_tokens=tokens)
            steps = {
                "dispatch": functools.partial(
                    ep.dispatch, x, ids, weights, quantise="fp8_block_pow2", out=spare
                ),
                "combine": functools.partial(ep.combine, rows, got.handle, "dispatched", out=y),
            }
            row = {"nodes": ep.nodes, "tokens": tokens}
            expected = moe_bytes(ep.nodes, LANES, tokens)
            for (name, step), formula in zip(steps.items(), expected, strict=True):
                row[f"{name}_us"] = time_graph(step, 20 if tokens <= 128 else 3)
                row[f"{name}_bytes"], row[f"{name}_loopback_bytes"] = bytes_sent("ep", step)
                row[f"{name}_formula_bytes"] = formula
            assert torch.equal(y, TOP_K * x), "wrong result"
            yield row


def rank_main(rank, sockets, store):
    ranks, gpus = LANES * len(sockets), torch.cuda.device_count()
    # NCCL takes two ranks on one GPU only if they seem to be on different hosts.
    host = rank // LANES if gpus >= ranks else rank
    os.environ.update(COMMD_SOCKET=str(sockets[rank // LANES]), NCCL_HOSTID=f"worker{host}")
    torch.cuda.set_device(rank % gpus)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    client = commd.connect()
    results = {"all_reduce": list(all_reduce(client, rank, ranks)), "moe": list(moe(client, rank))}
    line_up()
    dist.destroy_process_group()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=BIN.parent / "bench")
    parser.add_argument("--nodes", type=int, nargs="+", default=[2, 3])
    options = parser.parse_args()
    results = {"all_reduce": [], "moe": []}
    for nodes in options.nodes:
        with (
            Mps() as mps,
            Cluster("cuda", nodes, mps) as cluster,
            tempfile.TemporaryDirectory() as tmp,
        ):
            limits = {"env": LOOPBACK | {"GLOO_SOCKET_IFNAME": "lo"}, "mps": mps, "timeout": 180}
            found = run_ranks(rank_main, LANES * nodes, cluster.sockets, f"{tmp}/store", **limits)
        for name, rows in found[0].items():
            results[name] += rows
    for name, rows in results.items():
        print(f"\n{name}\n" + " | ".join(rows[0]))
        for row in rows:
            print(" | ".join(f"{value:.0f}" for value in row.values()))
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "nodes.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
