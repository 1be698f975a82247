"""One worker's device, process groups and test data."""

import datetime
import functools
import os
from typing import Any

import torch
import torch.distributed as dist

import commd
from commd.qualify._steps import Plan


class Rank:
    def __init__(self, rank: int, plan: Plan, folder: str) -> None:
        self.rank, self.world_size, self.on_gpu = rank, plan.ranks, plan.gpus > 0
        self.device = torch.device("cuda", rank % plan.gpus) if self.on_gpu else torch.device("cpu")
        self.shares_gpu = 0 < plan.gpus < plan.ranks
        if self.shares_gpu:
            # NCCL refuses two ranks on a GPU unless it takes them for two machines.
            os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
            os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        if self.on_gpu:
            torch.cuda.set_device(self.device)
        torch.set_num_threads(1)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(
            "gloo", f"file://{folder}/store", datetime.timedelta(minutes=5), plan.ranks, rank
        )
        self.group = dist.group.WORLD
        self.client = commd.connect()
        self._generator = torch.Generator(self.device).manual_seed(1)

    @functools.cached_property
    def nccl_group(self) -> Any:
        """On the host, gloo's."""
        return dist.new_group(backend="nccl") if self.on_gpu else self.group

    def integers(self, low: int, high: int, *shape: int, dtype: Any = torch.bfloat16) -> Any:
        """The same on every rank. Small ones add up exactly, in any order."""
        values = torch.randint(
            low, high + 1, shape, generator=self._generator, device=self.device, dtype=torch.int8
        )
        return values.to(dtype)

    def choices(self, tokens: int, experts: int, top_k: int) -> Any:
        """Every rank's [tokens, top_k] distinct experts."""
        shape = self.world_size, tokens, experts
        return torch.rand(shape, generator=self._generator, device=self.device).topk(top_k).indices

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def greatest(self, value: float) -> float:
        """Over the ranks."""
        tensor = torch.tensor([value], dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return float(tensor)


def rms_norm(rows: Any, weight: Any) -> Any:
    """In float32, with commd's default epsilon."""
    rows = rows.float()
    return rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + 1e-6) * weight.float()


def require_close(what: str, got: Any, wanted: Any, tolerance: float = 0) -> None:
    """`tolerance` is relative to each value."""
    if got.shape != wanted.shape:
        raise AssertionError(f"{what} has shape {list(got.shape)}, not {list(wanted.shape)}")
    got, wanted = got.float(), wanted.float()
    wrong = ~((got - wanted).abs() <= tolerance * wanted.abs())
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{what} is wrong in {int(wrong.sum())} of {wrong.numel()} values; at {list(at)} it is "
            f"{float(got[at])}, not {float(wanted[at])}"
        )
