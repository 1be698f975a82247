"""Runs a benchmark's ranks as processes that share one GPU, under a private MPS server."""

import sys
import tempfile

import torch
import torch.distributed as dist

from daemon import Daemon
from mps import Mps
from ranks import run_ranks

ENV = {
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    "TORCH_SYMMMEM_IMPLICIT_POOL": "0",  # So that each tensor starts at its buffer's address.
}


def _main(rank, ranks, store, function, args):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    result = function(rank, ranks, *args)
    dist.destroy_process_group()
    return result


def run_group(daemon, function, ranks, *args, timeout=600):
    """Rank 0's `function(rank, ranks, *args)`. The ranks are in a gloo group."""
    print(f"measuring {ranks} ranks", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        limits = {"env": ENV | daemon.env, "mps": daemon.mps, "timeout": timeout}
        return run_ranks(_main, ranks, ranks, f"{folder}/store", function, args, **limits)[0]


def run_sharing_a_gpu(function, rank_counts, config=""):
    """The same for each count, on a daemon of its own."""
    if not Mps.available():
        sys.exit("this benchmark needs a GPU and MPS")
    with Mps() as mps, Daemon("cuda", mps, f"grace_seconds = 0\n{config}") as daemon:
        return [run_group(daemon, function, ranks) for ranks in rank_counts]
