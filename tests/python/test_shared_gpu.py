"""A rank that waits on a shared GPU leaves its peers room to reach the same call."""

import itertools
import time

import pytest

from pool import run_workers
from worker import torch


def a_late_rank_can_run_its_matmul(w):
    tp = w.join(max_tokens=2048, hidden=4096, timeout=5)
    # Llama-3-8B's. Some of their kernels need most of the GPU at once.
    for rows, columns in [(3072, 4096), (4096, 2048), (14336, 4096), (4096, 7168)]:
        weight = torch.zeros(rows, columns, dtype=torch.bfloat16, device="cuda")
        for tokens, norms in itertools.product([64, 96, 120, 128, 256, 2048], [False, True]):
            x, a = (weight.new_ones(tokens, width) for width in (4096, columns))
            a @ weight.T  # Loading a kernel would wait for the whole GPU.
            w.sync()
            w.meet()
            if w.rank == 0:
                time.sleep(0.02)
                a @ weight.T
            total = tp.all_reduce_rmsnorm(x, None, x[0])[1] if norms else tp.all_reduce(x)
            assert (total == w.world_size).all()
    tp.check()


@pytest.mark.parametrize("world_size", [2, 4, 8])
def test_waiting_ranks_do_not_starve_a_peer(mps_node, world_size):
    run_workers(mps_node, "inline", world_size, [a_late_rank_can_run_its_matmul])
