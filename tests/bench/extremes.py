"""Times what the other benchmarks' grids leave out: very large calls, and the first after a pause.

Ranks are processes that share one GPU under a private MPS server.
"""

import dataclasses
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

import torch
import torch.distributed as dist

import commd
import moe
import moe_contenders
from cell import MAX_HIDDEN, Cell, Operands, Problem
from daemon import commctl_json
from gpu_contenders import OPERANDS, Commd, Variant
from report import markdown
from sharing import run_sharing_a_gpu
from timing import capture, line_up, time_replays

TOKEN_COUNTS = (2048, 20480)
PAUSES_S = (0.05, 0.3, 1.3)


def join(kind, name, **spec):
    place = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    return getattr(commd.connect(), kind)(
        f"{name}{place['world_size']}", **place, **spec, timeout=30
    )


def time_all_reduce(tokens):
    """Returns microseconds, and MiB of protocol memory. A large call repeats a small one's rows."""
    cell = Cell(dist.get_world_size(), MAX_HIDDEN, TOKEN_COUNTS[0])
    problem = Problem(cell, dist.get_rank(), "cuda", 1)
    whole = Operands.allocate(dataclasses.replace(cell, tokens=tokens), "cuda")
    rows = [
        t.split(cell.tokens) for t in (whole.input, whole.residual, whole.out, whole.residual_out)
    ]
    parts = [
        Operands(x, residual, whole.weight, *outputs)
        for x, residual, *outputs in zip(*rows, strict=True)
    ]
    spec = {"max_tokens": tokens, "hidden": MAX_HIDDEN, "arena_bytes": 0, "launch": "inline"}
    with join("all_reduce_buffer", f"tp{tokens}-", **spec) as tp:
        for part in parts:
            problem.load(part)
        variant = Variant("defaults", whole, lambda: whole.run(tp))
        us = time_replays(capture(variant, 3, None)[0], 3)
        for part in parts:
            problem.error(part)
        memory = commctl_json("describe", tp.name)["buffer"]["memory"]
        line_up()
    return us, int(memory["protocol_bytes"]) / 2**20


def time_moe(tokens):
    case = moe_contenders.Case("inline", "flat", tokens)
    spec = {"num_experts": moe_contenders.EXPERTS, "top_k": moe_contenders.TOP_K}
    spec |= {"max_tokens": tokens, "hidden": moe_contenders.HIDDEN, "launch": "inline"}
    torch.cuda.empty_cache()
    with join("moe_buffer", f"ep{tokens}-", **spec) as ep:
        given = moe_contenders.Tokens(case)
        line_up()
        return moe.measure(case, given, moe_contenders.Commd(ep, case, given), None)


def time_after_pauses():
    """On the rank that came last, and so waited only for the daemon."""
    cell = Cell(dist.get_world_size(), 4096, 1)
    problem, medians = Problem(cell, dist.get_rank(), "cuda", 1), []
    with join("all_reduce_buffer", "idle", max_tokens=1, hidden=4096, launch="daemon") as tp:
        variant = next(Commd(tp, OPERANDS).variants(cell))
        problem.load(variant.operands)
        graph, _ = capture(variant, 1, None)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for pause in PAUSES_S:
            times = []
            for _ in range(6):
                line_up()
                start.record(), graph.replay(), end.record()
                end.synchronize()
                times.append(torch.tensor(1000 * start.elapsed_time(end)))
                dist.all_reduce(times[-1], dist.ReduceOp.MIN)
                time.sleep(pause)
            medians.append(
                [pause, *(round(f(t.item() for t in times[1:])) for f in (statistics.median, max))]
            )
        problem.error(variant.operands)
    return medians


def rank_main(rank, ranks):
    (small, small_mib), (large, large_mib) = map(time_all_reduce, TOKEN_COUNTS)
    times = [("all-reduce", small, large, f"{small_mib:.0f} and {large_mib:.0f}")]
    if ranks == moe_contenders.RANKS:
        small, large = map(time_moe, TOKEN_COUNTS)
        times += [
            (call, small[f"{call}_us"], large[f"{call}_us"], "") for call in ("dispatch", "combine")
        ]
    rows = [[call, ranks, round(a), round(b), f"{b / a:.2f}", mib] for call, a, b, mib in times]
    return rows, time_after_pauses() if ranks == 2 else []


def main():
    (few, pauses), (many, _) = run_sharing_a_gpu(rank_main, [2, moe_contenders.RANKS])
    sizes = [f"{tokens} tokens" for tokens in TOKEN_COUNTS]
    print(
        markdown(["call", "ranks", *sizes, "ratio", "protocol memory, MiB"], few + many), end="\n\n"
    )
    print(markdown(["pause, s", "median", "worst"], pauses))


if __name__ == "__main__":
    main()
