"""A vLLM plugin that lets it run with all ranks on one GPU, or on none, and on an older PyTorch.

Engines with commd and without load it alike.
"""

import functools
import inspect
import os


def choose_platform():
    return "host_platform.Platform" if os.environ.get("TRITON_INTERPRET") else None


def adapt():
    allow_older_libraries()
    if os.environ.get("COMMD_TESTS_ONE_GPU"):
        allow_one_gpu()


def allow_older_libraries():
    import torch
    from torch.fx.passes import split_module as splitting
    from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary

    split = splitting.split_module
    if "tuple_return" not in inspect.signature(split).parameters:
        splitting.split_module = lambda *given, tuple_return=None, **more: split(*given, **more)
    if not hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache = lambda: None
    if not hasattr(torch.Stream, "is_capturing"):
        torch.accelerator.current_stream = lambda device=None: torch.cuda.current_stream(device)
        torch.cuda.Stream.is_capturing = lambda _: torch.cuda.is_current_stream_capturing()
    if torch.cuda.nccl.version() < (2, 29, 7):
        newer = "ncclCommSuspend", "ncclCommResume"
        functions = NCCLLibrary.exported_functions
        functions[:] = [function for function in functions if function.name not in newer]


def allow_one_gpu():
    from vllm.distributed.device_communicators import custom_all_reduce
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform

    EngineArgs._resolve_device_ids = lambda arguments: arguments.device_ids
    # A GPU is not its own peer, so vLLM would turn its kernel off.
    type(current_platform).is_fully_connected = staticmethod(lambda devices: True)
    custom_all_reduce._can_p2p = lambda rank, world_size: True
    # NCCL takes two ranks on a GPU only if it believes them to be on different hosts.
    name_host = functools.partial(os.environ.__setitem__, "NCCL_HOSTID")
    name_host(f"host-{os.getpid()}")
    os.register_at_fork(after_in_child=lambda: name_host(f"host-{os.getpid()}"))
