"""The GPU contenders. Each yields its variants for a cell; the benchmark keeps the fastest."""

import ctypes
import dataclasses
import functools
import itertools
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

from cell import EPS, MAX_HIDDEN, MAX_TOKENS, Operands
from report import traffic

MAX_BYTES = MAX_TOKENS * MAX_HIDDEN * 2
OPERANDS = [field.name for field in dataclasses.fields(Operands)]
PEER_RANKS = (2, 4, 8)  # What most of their kernels are compiled for.
PDL_MODES = ("", ", PDL", ", PDL with an early release")


@dataclasses.dataclass
class Variant:
    name: str
    operands: Operands
    step: Callable[[], None]
    # Part of the name of a kernel that deadlocks unless every rank's blocks are resident.
    spinning_kernel: str | None = None
    resident_grids: int = 1  # Of each rank.
    computes_result: bool = True


def pointers(*tensors):
    return [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]


def stream():
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


def check(error):
    if error != 0:
        raise RuntimeError(f"CUDA error {error}")


def shared_bytes(count):
    """Zeroed memory on each rank, and where this process sees every rank's."""
    tensor = symmetric.empty(count, dtype=torch.uint8, device="cuda:0").zero_()
    return tensor, list(symmetric.rendezvous(tensor, dist.group.WORLD).buffer_ptrs)


class Floor:
    """Reads two tensors and writes two, with no communication."""

    def __init__(self, library):
        self.library = library

    def variants(self, cell):
        o = Operands.allocate(cell, "cuda")
        tensors = pointers(o.input, o.residual, o.out, o.residual_out)
        packets = o.input.nbytes // 16

        def step():
            check(self.library.launch_floor(*tensors, packets, stream()))

        yield Variant("copy", o, step, computes_result=False)


class StagingFloor(Floor):
    """Adds what commd's algorithm writes to its slots, reads from them and erases."""

    def variants(self, cell):
        o = Operands.allocate(cell, "cuda")
        ranks = cell.ranks
        _, trips = traffic(ranks, cell.hidden, cell.tokens)
        share = (ranks - 1, 1) if trips == 1 else (2 * ranks - 1, ranks)
        for ring_kib in (1024, 2048, 4096, 8192):
            ring = torch.zeros(ring_kib << 10, dtype=torch.uint8, device="cuda")

            def step(ring=ring):
                tensors = pointers(o.input, o.residual, o.out, o.residual_out, ring)
                sizes = o.input.nbytes // 16, ring.nbytes // 16, *share
                check(self.library.launch_staging_floor(*tensors, *sizes, stream()))

            yield Variant(f"{ring_kib} KiB of slots", o, step, computes_result=False)


class FlashInfer:
    def __init__(self, library):
        self.library = library
        ranks = dist.get_world_size()
        slot_bytes = ranks * MAX_BYTES
        # Its workspace: a two-shot buffer, barrier flags, and three slots filled with -0.
        self.regions = [shared_bytes(size) for size in (slot_bytes, 1024 * ranks, 3 * slot_bytes)]
        self.regions[2][0].view(torch.bfloat16).fill_(-0.0)
        self.control = torch.tensor([0, 0, 0, slot_bytes, 0], dtype=torch.int32, device="cuda")
        table = [address for _, addresses in self.regions for address in addresses]
        self.table = torch.tensor([*table, self.control.data_ptr()], device="cuda")

    def variants(self, cell):
        return self.pattern_variants(cell, Operands.allocate(cell, "cuda"), 1)

    def pattern_variants(self, cell, o, code, narrow=(None, None, None), group=0):
        """`narrow` is a quantising pattern's codes, scales and factor."""
        launch = getattr(self.library, f"flashinfer_pattern_{code}")
        modes = [(True, 0), (True, 1)] + [(True, 2)] * (cell.tokens <= 16)
        modes += [(False, 0), (False, 1)] * (cell.tokens > cell.ranks)
        return self._variants(launch, cell, o, o.input, narrow, group, modes)

    def expert_variants(self, cell, o, x, top_k):
        """Its MoE fusions have only one-shot. Its finalize takes weights of the rows' type."""
        weights = x.weights if x.row_map is None else x.weights.to(x.rows.dtype)
        others = weights, x.shared, x.row_map
        return self._variants(
            self.library.flashinfer_experts, cell, o, x.rows, others, top_k, [(True, 0), (True, 1)]
        )

    def _variants(self, launch, cell, o, source, others, count, modes):
        """A mode is whether it is one-shot, and one of PDL_MODES."""
        tensors = [source, o.residual, o.weight, o.out, o.residual_out, *others]
        sms = torch.cuda.get_device_properties(0).multi_processor_count
        sm_counts = sorted({sms // cell.ranks, 2 * sms // cell.ranks, sms})
        for (one_shot, pdl), sm_count in itertools.product(modes, sm_counts):

            def step(one_shot=one_shot, sm_count=sm_count, pdl=pdl):
                self.library.flashinfer_set_sms(sm_count)
                addresses = (ctypes.c_void_p * 8)(
                    *(t if t is None else t.data_ptr() for t in tensors)
                )
                shape = [dist.get_rank(), cell.ranks, cell.tokens, cell.hidden]
                options = [ctypes.c_float(EPS), count, ctypes.c_bool(one_shot), pdl]
                check(launch(*pointers(self.table), *shape, addresses, *options, stream()))

            name = f"{'one' if one_shot else 'two'}-shot, {sm_count} SMs{PDL_MODES[pdl]}"
            yield Variant(name, o, step, "allreduce_fusion_kernel", resident_grids=max(pdl, 1))


class TorchSymmetric:
    """Its input already lies in symmetric memory, so it pays for no copy."""

    def __init__(self):
        self.memory, _ = shared_bytes(MAX_BYTES)

    def variants(self, cell):
        o = Operands.allocate(cell, "cuda")
        o.input = self.memory[: o.input.nbytes].view(torch.bfloat16).view(o.input.shape)
        total = torch.empty_like(o.out)
        ops, group = torch.ops.symm_mem, dist.group.WORLD.group_name
        reductions = {
            "one-shot": lambda: ops.one_shot_all_reduce_out(o.input, "sum", group, total),
            "two-shot": lambda: ops.two_shot_all_reduce_out(o.input, "sum", group, total),
            "two-shot in place": lambda: ops.two_shot_all_reduce_(o.input, "sum", group),
        }
        torch.rms_norm(o.residual + o.residual, [cell.hidden], o.weight, EPS)  # Loads its kernels.
        if cell.ranks not in PEER_RANKS:
            reductions = {"one-shot": reductions["one-shot"]}
        for name, reduce in reductions.items():

            def step(reduce=reduce):
                torch.add(reduce(), o.residual, out=o.residual_out)
                o.out = torch.rms_norm(o.residual_out, [cell.hidden], o.weight, EPS)

            yield Variant(name, o, step, spinning_kernel="shot_all_reduce")


class Commd:
    """With no options. `in_arena` names the operands that lie there."""

    def __init__(self, buffer, in_arena=()):
        self.buffer, self.in_arena = buffer, in_arena

    def variants(self, cell):
        o = Operands.allocate(cell, "cuda")
        for name in self.in_arena:
            setattr(o, name, self.buffer.empty(getattr(o, name).shape))
        yield Variant("defaults", o, functools.partial(o.run, self.buffer))
        self.buffer.check()
