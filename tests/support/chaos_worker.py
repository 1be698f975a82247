"""One rank of the chaos test: checked calls for ever, and a reset after every fault.

Usage: chaos_worker.py RANK WORLD_SIZE KIND LAUNCH COUNTS_FILE

SIGURG interrupts its call, and SIGWINCH makes its next call a bad one. Both are harmless to a
process that is still starting.
"""

import itertools
import mmap
import os
import signal
import sys
import time

import numpy as np

import commd

SHAPES = [(8, 64), (1, 1001), (300, 1024), (0, 16), (8, 64), (70, 4096)]
MOE_SHAPES = [(8, 64), (1, 1001), (0, 16), (7, 1024), (3, 8)]


class HostCalls:
    def __init__(self, tp):
        self.tp = tp

    def run(self, x, out):
        self.tp.all_reduce(x, out=out)


class GpuCalls:
    """The first of the shapes goes through a graph that is captured once."""

    def __init__(self, tp):
        import torch

        self.torch, self.tp = torch, tp
        self.x, self.out = (torch.zeros(SHAPES[0], device="cuda") for _ in range(2))
        self.graph = torch.cuda.CUDAGraph()
        while error_of(self.capture):  # While it has failed or is suspended.
            self.graph = torch.cuda.CUDAGraph()
            persist(tp.reset)

    def capture(self):
        with self.torch.cuda.graph(self.graph):
            self.tp.all_reduce(self.x, out=self.out)

    def run(self, x, out):
        torch = self.torch
        if x.shape != SHAPES[0]:
            total = self.tp.all_reduce(torch.from_numpy(x).cuda())
        else:
            self.x.copy_(torch.from_numpy(x))
            self.graph.replay()
            total = self.out
        out[...] = total.cpu().numpy()
        self.tp.check()


class MoeCalls:
    """Every token goes to every rank, whose expert multiplies it by rank + 1."""

    def __init__(self, ep):
        self.ep, self.there, self.back = ep, np.asarray, np.asarray
        if ep.device is not None:
            import torch

            self.there, self.back = lambda a: torch.from_numpy(a).cuda(), lambda t: t.cpu().numpy()

    def run(self, x, out):
        ep, base = self.ep, x / (self.ep.rank + 1)
        step = int(base[0, 0]) if len(x) else 0
        ids = self.there(np.tile(np.arange(ep.world_size), (len(x), 1)))
        steps = self.there(np.full((len(x), 1), step, np.float32))
        layout = ("flat", "batched", "grouped", "rank_major")[step % 4]
        options = {"layout": layout, "max_tokens": 8, "extras": [steps], "hook": step % 3 == 0}
        got = ep.dispatch(self.there(base), ids, **options)
        if got.hook:
            got.hook()
        with np.errstate(all="ignore"):
            rows = got.x * (ep.rank + 1) + (got.extras[0] - step)
        out[...] = self.back(ep.combine(rows, got.handle))
        ep.check()


class Signals:
    may_interrupt = False
    spoils_next_call = False

    def interrupt(self, *_):
        if self.may_interrupt:
            self.may_interrupt = False
            raise commd.AbortedError("interrupted")

    def spoil(self, *_):
        self.spoils_next_call = True

    def allow_interrupt(self, action, *args):
        try:
            self.may_interrupt = True
            return action(*args)
        finally:
            self.may_interrupt = False


SIGNALS = Signals()


def persist(action):
    while True:
        try:
            return SIGNALS.allow_interrupt(action)
        except commd.Error as error:
            print(f"{os.getpid()} tries again after: {error}", flush=True)
            time.sleep(0.01)


def error_of(action, *args):
    try:
        SIGNALS.allow_interrupt(action, *args)
    except commd.Error as error:
        return error
    return None


def run_until_fault(tp, calls, shapes, counts):
    """Inputs depend on the step, so calls that are paired wrongly give a wrong sum."""
    for step in itertools.count():
        shape = shapes[step % len(shapes)]
        base = (np.arange(shape[0] * shape[1], dtype=np.float32) % 251).reshape(shape) + step % 9973
        expected = base * sum(range(1, tp.world_size + 1))
        out = np.full(shape, np.nan, np.float32)
        if SIGNALS.spoils_next_call:
            SIGNALS.spoils_next_call = False
            refusal = error_of(tp.dispatch if shapes is MOE_SHAPES else tp.all_reduce, None)
            if isinstance(refusal, commd.InvalidArgumentError):
                continue  # It is now a step ahead.
            return
        error = error_of(calls.run, base * (tp.rank + 1), out)
        if error is None:
            assert (out == expected).all(), f"a wrong sum at step {step}"
            counts[tp.rank] += 1
        else:
            assert ((out == expected) | np.isnan(out)).all(), f"garbage at step {step}: {error}"
            is_suspended = isinstance(error, commd.ConflictError) and "suspended" in str(error)
            if not is_suspended or error_of(tp.check):
                return
        time.sleep(0.001)


def join(client, rank, world_size, kind, **options):
    spec = {"max_tokens": 64, "hidden": 1024, "dtype": "float32"} | options
    spec |= {"rank": rank, "world_size": world_size}
    if kind == "moe":
        return client.moe_buffer("tp", num_experts=world_size, top_k=world_size, **spec)
    return client.all_reduce_buffer("tp", **spec)


def main(rank, world_size, kind, launch, counts_path):
    with open(counts_path, "r+b") as file:
        counts = np.frombuffer(mmap.mmap(file.fileno(), 0), np.int64)
    tp = persist(lambda: join(commd.connect(), rank, world_size, kind, launch=launch, job="chaos"))
    if kind == "moe":
        calls, shapes = MoeCalls(tp), MOE_SHAPES
    else:
        calls, shapes = HostCalls(tp) if tp.device is None else GpuCalls(tp), SHAPES
    signal.signal(signal.SIGURG, SIGNALS.interrupt)
    signal.signal(signal.SIGWINCH, SIGNALS.spoil)
    while True:
        run_until_fault(tp, calls, shapes, counts)
        persist(tp.reset)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
