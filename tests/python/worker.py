"""What the tests' worker processes share: PyTorch tensors, and results to expect."""

import itertools
import os

import pytest

import commd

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

    def with_first_seed(self):
        """So that a scenario gets the same cases whichever ran before it."""
        self.seeds = itertools.count()
        return self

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
