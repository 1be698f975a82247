"""Times each kind of all-reduce call on odd float16 shapes, through C++, Python and the drop-ins.

Ranks are processes that share one GPU under a private MPS server.
"""

import argparse
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.append(str(Path(__file__).parents[1] / "support"))

import torch

import commd
from cell import EPS, Cell, relative_error, rms_norm
from commd.compat import flashinfer_comm as comm
from daemon import Daemon
from mps import Mps
from report import markdown
from sharing import run_group
from timing import capture, line_up, steps_for, time_replays


def calls_of(tp, workspace, handle, cell):
    """Each call, its output, and what that must hold."""
    torch.manual_seed(0)
    inputs = torch.randn(cell.ranks + 1, cell.tokens, cell.hidden, device="cuda").half()
    x, residual, weight = inputs[tp.rank], inputs[-1], inputs[0, 0]
    total, out, summed = inputs[:-1].double().sum(0), torch.empty_like(x), torch.empty_like(x)
    normed, outputs = rms_norm(total + residual, weight), {"out": out, "residual_out": summed}
    norms = {"post_norm": commd.Norm(weight, EPS), "next_norm": commd.Norm(weight, EPS)}
    given = {"residual_in": residual, "rms_gamma": weight, "residual_out": summed, "rms_eps": EPS}
    counts = [len(part) for part in x.tensor_split(cell.ranks)]
    own, own_total, part = (t.split(counts)[tp.rank] for t in (residual, total, summed))
    return {
        "floor": (lambda: torch.add(x, residual, out=out), out, x.double() + residual),
        "sum": (lambda: tp.all_reduce(x, out=out), out, total),
        "sum, drop-in": (lambda: comm.all_reduce(handle, x, out, 0, 0, 36), out, total),
        "gather": (lambda: tp.all_gather(own, counts, out=out), out, residual.double()),
        "scatter": (lambda: tp.reduce_scatter(x, counts, out=part), part, own_total),
        "sandwich": (
            lambda: tp.all_reduce_sandwich(x, residual, **norms, **outputs),
            out,
            rms_norm(rms_norm(total, weight) + residual, weight),
        ),
        "norm": (lambda: tp.all_reduce_rmsnorm(x, residual, weight, EPS, **outputs), out, normed),
        "norm, drop-in": (
            lambda: comm.allreduce_fusion(x, workspace, 1, True, norm_out=out, **given),
            out,
            normed,
        ),
    }


def rank_main(rank, ranks, options):
    tokens, hidden = max(options.tokens), max(options.hidden)
    spec = {"rank": rank, "world_size": ranks, "max_tokens": tokens, "hidden": hidden}
    tp = commd.connect().all_reduce_buffer(f"tp{ranks}", **spec, dtype="float16", timeout=10)
    workspace = comm.create_allreduce_fusion_workspace(
        "trtllm", ranks, rank, tokens, hidden, torch.float16
    )
    handle = comm.init_custom_ar(comm.create_shared_buffer(2 * tokens * hidden), None, rank, True)
    rows = []
    for shape in itertools.product(options.hidden, options.tokens):
        cell, row = Cell(ranks, *shape), {"ranks": ranks, "hidden": shape[0], "tokens": shape[1]}
        for name, (step, got, wanted) in calls_of(tp, workspace, handle, cell).items():
            got.fill_(torch.nan)
            graph, _ = capture(
                SimpleNamespace(step=step, spinning_kernel=None), steps_for(cell), None
            )
            row[name] = round(time_replays(graph, steps_for(cell)), 1)
            relative_error(got, wanted)
            line_up()
        rows.append(row)
    return rows


def time_in_cpp(daemon, ranks, options):
    for hidden in options.hidden:
        flags = ["--world-size", ranks, "--hidden", hidden, "--dtype=float16", "--launch=inline"]
        found = daemon.json("bench", *flags, "--tokens", ",".join(map(str, options.tokens)))
        yield from (round(result["latency_us"], 1) for result in found["results"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[3, 6])
    parser.add_argument("--hidden", type=int, nargs="+", default=[2880, 16384])
    parser.add_argument("--tokens", type=int, nargs="+", default=[7, 333])
    options, rows = parser.parse_args(), []
    with Mps() as mps, Daemon("cuda", mps) as daemon:
        for ranks in options.ranks:
            in_python = run_group(daemon, rank_main, ranks, options)
            for row, us in zip(in_python, time_in_cpp(daemon, ranks, options), strict=True):
                rows.append(row | {"norm, C++": us})
    print(markdown(list(rows[0]), [row.values() for row in rows]))


if __name__ == "__main__":
    main()
