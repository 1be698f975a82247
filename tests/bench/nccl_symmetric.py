"""NCCL's all-reduce in registered windows, which makes it take its symmetric kernels."""

import ctypes
import os
import types

import torch
import torch.distributed as dist

from gpu_contenders import MAX_BYTES, Variant, check, pointers, stream

BFLOAT16, SUM, SYMMETRIC = 9, 0, 1


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Nccl:
    """`path` is of release 2.30 or later, which takes several ranks on one GPU."""

    def __init__(self, path):
        ranks = dist.get_world_size()
        blocks = min(torch.cuda.get_device_properties(0).multi_processor_count // ranks, 64)
        os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_MAX_CTAS=str(blocks))
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_NVLS_ENABLE="0")
        # PyTorch has loaded its own.
        self.library = ctypes.CDLL(str(path), os.RTLD_LOCAL | os.RTLD_DEEPBIND)
        made, self.comm = UniqueId(), ctypes.c_void_p()
        if dist.get_rank() == 0:
            check(self.library.ncclGetUniqueId(ctypes.byref(made)))
        dist.broadcast(torch.frombuffer(made, dtype=torch.uint8), 0)
        check(self.library.ncclCommInitRank(ctypes.byref(self.comm), ranks, made, dist.get_rank()))
        self.memory = self._make_window(), self._make_window()

    def operands(self, like):
        """An input and an output."""
        return [each[: like.nbytes].view(like.dtype).view(like.shape) for each in self.memory]

    def variants(self, o):
        def step():
            call = [*pointers(o.input, o.out), ctypes.c_size_t(o.out.numel()), BFLOAT16, SUM]
            check(self.library.ncclAllReduce(*call, self.comm, stream()))

        return [Variant("defaults", o, step)]

    def _make_window(self):
        address, window, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(MAX_BYTES)
        check(self.library.ncclMemAlloc(ctypes.byref(address), size))
        register = self.library.ncclCommWindowRegister
        check(register(self.comm, address, size, ctypes.byref(window), SYMMETRIC))
        if not window:
            raise RuntimeError("NCCL has no symmetric memory here")
        array = {"shape": (MAX_BYTES,), "typestr": "|u1", "data": (address.value, False)}
        return torch.as_tensor(
            types.SimpleNamespace(__cuda_array_interface__=array | {"version": 3})
        )
