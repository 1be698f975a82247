"""What the tests' worker processes share: PyTorch tensors, and results to expect."""

import itertools
import multiprocessing
import os
import tempfile

import pytest

import commd
from ranks import run_ranks

torch = pytest.importorskip("torch")

EPS = 1e-5
SPREAD = "COMMD_TESTS_SPREAD_RANKS" in os.environ and torch.cuda.device_count() > 1


def rank_order_sum(terms):
    return sum((term.float() for term in terms[1:]), terms[0].float()).to(terms[0].dtype)


class Worker:
    def __init__(self, rank, world_size, launch, barrier):
        torch.set_num_threads(1)
        self.rank, self.world_size, self.launch, self.barrier = rank, world_size, launch, barrier
        self.client = commd.connect()
        self.on_gpu = self.client.backend == "cuda"
        self.device = "cuda" if self.on_gpu else "cpu"
        if self.on_gpu and SPREAD:
            torch.cuda.set_device(rank % torch.cuda.device_count())
        self.seeds = itertools.count()
        self.place = {"rank": rank, "world_size": world_size}
        self.relayed, self.lanes = False, 1

    def join(self, name="tp", **options):
        spec = {"max_tokens": 16, "hidden": 1024, "launch": self.launch, "timeout": 60} | options
        return self.client.all_reduce_buffer(name, **self.place, **spec)

    def join_moe(self, name="ep", **options):
        spec = {"max_tokens": 16, "hidden": 256, "num_experts": 10, "top_k": 3}
        spec |= {"arena_bytes": 16 << 20, "launch": self.launch, "timeout": 60} | options
        return self.client.moe_buffer(name, **self.place, **spec)

    def case(self, *shape, dtype=torch.bfloat16):
        """Ranks that ask in the same order get the same case."""
        return Case(self, shape, dtype, next(self.seeds))

    def islands(self):
        """The runs of ranks whose part of a sum is rounded before it is added to the others."""
        return [range(first, first + self.lanes) for first in range(0, self.world_size, self.lanes)]

    def total(self, terms):
        """NCCL has no order of its own for two islands, but it has for more."""
        return rank_order_sum([rank_order_sum([terms[r] for r in i]) for i in self.islands()])

    def sync(self):
        if self.on_gpu:
            torch.cuda.synchronize()

    def meet(self):
        self.barrier.wait(60)

    def replayable(self, step):
        """A captured graph on the GPU, and the function itself on the host."""
        if not self.on_gpu:
            return step
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        return graph.replay


class Case:
    def __init__(self, worker, shape, dtype, seed):
        generator = torch.Generator().manual_seed(seed)
        draws = torch.randn(worker.world_size + 1, *shape, generator=generator).to(dtype)
        weight = torch.randn(shape[-1], generator=generator).to(dtype)
        self.total = worker.total(draws)
        self.hidden = (self.total.float() + draws[-1].float()).to(dtype)
        self.x, self.residual, self.weight = (
            t.to(worker.device) for t in (draws[worker.rank], draws[-1], weight)
        )

    def check_sum(self, total):
        assert_identical(total, self.total)

    def check_norm(self, normed, hidden, with_residual=True):
        expected = self.hidden if with_residual else self.total
        assert_identical(hidden, expected)
        wide = expected.double()
        wide = (
            wide / (wide.square().mean(-1, keepdim=True) + EPS).sqrt() * self.weight.cpu().double()
        )
        rounding = torch.finfo(hidden.dtype).eps / 2 + 1e-6
        torch.testing.assert_close(normed.cpu().double(), wide, rtol=rounding, atol=1e-7)

    def run(self, buffer, **options):
        return buffer.all_reduce_rmsnorm(self.x, self.residual, self.weight, EPS, **options)


def assert_identical(actual, expected):
    actual = actual.cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert ((actual.signbit() == expected.signbit()) | expected.isnan()).all()


def _main(rank, scenarios, world_size, launch, barrier, sockets, args):
    os.environ["COMMD_SOCKET"] = str(sockets[rank * len(sockets) // world_size])
    worker = Worker(rank, world_size, launch, barrier)
    return [scenario(worker, *args) for scenario in scenarios][-1]


def _in_group(worker, store, env, scenarios, args):
    os.environ.update(env)
    place = {"rank": worker.rank, "world_size": worker.world_size}
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", **place)
    worker.group = torch.distributed.group.WORLD
    result = [scenario(worker, *args) for scenario in scenarios][-1]
    torch.distributed.destroy_process_group()
    return result


def run_group(node, world_size, scenarios, *args, launch="inline", may_die=(), **env):
    """Like `run_workers`, with a gloo group in `worker.group`. Faults raise."""
    usual = {"COMMD_ON_FAULT": "raise", "COMMD_TIMEOUT": "30", "COMMD_JOIN_TIMEOUT": "30"}
    env = usual | {"COMMD_LAUNCH": launch, "GLOO_SOCKET_IFNAME": "lo"} | env
    with tempfile.TemporaryDirectory() as folder:
        shared = f"{folder}/store", env, scenarios, args
        return run_workers(node, launch, world_size, [_in_group], *shared, may_die=may_die)


def run_workers(node, launch, world_size, scenarios, *args, may_die=()):
    """Runs each scenario on every rank. They share processes because starting those is slow."""
    barrier = multiprocessing.get_context("spawn").Barrier(world_size)
    shared = (scenarios, world_size, launch, barrier, node.sockets, args)
    limits = {"mps": node.mps, "may_die": may_die, "timeout": 120 * len(node.sockets)}
    # A drop-in leaves a process that uses a GPU to its engine, if the daemon has none.
    env = node.env | ({"CUDA_VISIBLE_DEVICES": ""} if node.backend == "host" else {})
    return run_ranks(_main, world_size, *shared, env=env, **limits)
