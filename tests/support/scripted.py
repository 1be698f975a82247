"""A worker process that a test drives line by line, and may stop or kill."""

import json
import os
import select
import subprocess
import sys

PROGRAM = """
import json, os, signal, sys, threading, time, numpy as np, commd
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.path.append(sys.argv[2])
if sys.argv[1] == "cuda":
    import torch
def total(value=1.0):
    x = np.full((2, 16), value, tp.dtype)
    last = float(tp.all_reduce(x if tp.device is None else torch.from_numpy(x).cuda())[-1, -1])
    if last != last:
        tp.check()
    return last
def for_every_rank(value=1.0, tokens=2):
    x = np.full((tokens, 16), value, "float32")
    ids = np.tile(np.arange(tp.world_size), (tokens, 1))
    if tp.device is not None:
        x, ids = torch.from_numpy(x).cuda(), torch.from_numpy(ids).cuda()
    return x, ids
def send():
    return tp.dispatch(*for_every_rank(), hook=True)
def round_trip(value=1.0, tokens=2):
    got = tp.dispatch(*for_every_rank(value, tokens), arena=True)
    last = float(tp.combine(got.x, got.handle)[-1, -1])
    tp.check()
    return last
def wait_for_counts():
    ids = np.zeros((1, 1), "int64")
    counts = tp.count_rows(ids if tp.device is None else torch.from_numpy(ids).cuda())
    return counts.read().rows
def make_steps():
    from elastic_steps import Steps
    return Steps(tp)
def replay_for_ever():
    x, out = torch.ones(2, 16, device="cuda"), torch.empty(2, 16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tp.all_reduce(x, out=out)
    while True:
        graph.replay()
        got = out.cpu()
        assert ((got == tp.world_size) | got.isnan()).all()
for line in sys.stdin:
    scope = globals()
    try:
        exec(f"result = {line}", scope)
        reply = scope["result"] if isinstance(scope["result"], (float, int, str, list)) else None
    except commd.Error as error:
        reply = f"{type(error).__name__}: {error}"
    except KeyboardInterrupt:
        reply = "KeyboardInterrupt"
    print(json.dumps(reply), flush=True)
"""


class Scripted:
    """`tp` is its buffer, and `total(value)` sums a value over the ranks. If that is for MoE,
    `round_trip(value)` sends a value to every rank, and sums what it reads back from their arenas.
    """

    def __init__(self, daemon, prefix=()):
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-c", PROGRAM, daemon.backend, os.path.dirname(__file__)],
            env=os.environ | daemon.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def begin(self, expression):
        self.process.stdin.write(f"{expression}\n".encode())
        return self

    def begin_join(self, rank=0, world_size=1, name="tp", **options):
        spec = {"max_tokens": 8, "hidden": 16, "dtype": "float32", "timeout": 30} | options
        place = f"{name!r}, rank={rank}, world_size={world_size}"
        kind = "moe" if "num_experts" in spec else "all_reduce"
        return self.begin(f"tp = commd.connect().{kind}_buffer({place}, **{spec})")

    def result(self):
        """The expression's value, or its error as text."""
        assert select.select([self.process.stdout], [], [], 60)[0], "the worker hangs"
        return json.loads(self.process.stdout.readline())

    def do(self, expression):
        return self.begin(expression).result()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


def together(workers, expression):
    return [worker.result() for worker in [worker.begin(expression) for worker in workers]]
