"""What one rank's process does in the host benchmark."""

import dataclasses
import functools
import os
import re
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist

import commd
from cell import EPS, MAX_HIDDEN, MAX_TOKENS, Operands, Problem, grid


def processor():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else 'CPU'}, {len(os.sched_getaffinity(0))} cores"


def gloo(o):
    dist.all_reduce(o.input)
    torch.add(o.input, o.residual, out=o.residual_out)
    o.out = torch.rms_norm(o.residual_out, o.weight.shape, o.weight, EPS)


def time_calls(step, operands, problem, calls):
    """The median microseconds a call on the slowest rank. Inputs are restored outside the clock."""
    times = []
    for _ in range(calls):
        operands.input.copy_(problem.input)
        start = time.perf_counter()
        step(operands)
        times.append(time.perf_counter() - start)
    slowest = torch.tensor(statistics.median(times) * 1e6)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def run(rank, ranks, options):
    spec = {"rank": rank, "world_size": ranks, "max_tokens": MAX_TOKENS, "hidden": MAX_HIDDEN}
    inline, daemon = (
        commd.connect().all_reduce_buffer(launch, **spec, launch=launch)
        for launch in ("inline", "daemon")
    )
    fused = {
        "commd inline": (functools.partial(Operands.run, buffer=inline), None),
        "commd daemon": (functools.partial(Operands.run, buffer=daemon), daemon.empty),
        "commd daemon, staged": (functools.partial(Operands.run, buffer=daemon), None),
        "gloo": (gloo, None),
    }
    sums = {
        "commd inline, sum only": lambda o: inline.all_reduce(o.input, out=o.input),
        "gloo, sum only": lambda o: dist.all_reduce(o.input),
    }
    rows = []
    for cell in grid(ranks, options):
        problem = Problem(cell, rank, "cpu", seed=1)
        calls = max(15, 500 // cell.tokens)
        for name, (step, empty) in (
            fused | {name: (step, None) for name, step in sums.items()}
        ).items():
            operands = Operands.allocate(cell, "cpu", empty)
            problem.load(operands)
            us = time_calls(step, operands, problem, calls)
            if name in sums:
                operands.residual_out = operands.input.double() + operands.residual
                operands.out = torch.rms_norm(
                    operands.residual_out, [cell.hidden], operands.weight.double(), EPS
                )
            rows.append(
                {
                    **dataclasses.asdict(cell),
                    "contender": name,
                    "us": us,
                    "error": problem.error(operands),
                }
            )
            del operands
    return rows
