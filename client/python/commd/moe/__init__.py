"""For engine authors: vLLM's MoE backends by name, and prefill and decode runners."""

from commd.moe.backends import BACKENDS, bytes_per_token, round_up_hidden
from commd.moe.configs import LayerConfig, ParallelConfig, QuantConfig
from commd.moe.prepare_finalize import Prepared, PrepareFinalize, make_prepare_finalize
from commd.moe.runners import DecodeRunner, ExpertParallel, PrefillRunner, Router

__all__ = [
    "BACKENDS",
    "DecodeRunner",
    "ExpertParallel",
    "LayerConfig",
    "ParallelConfig",
    "PrefillRunner",
    "PrepareFinalize",
    "Prepared",
    "QuantConfig",
    "Router",
    "bytes_per_token",
    "make_prepare_finalize",
    "round_up_hidden",
]
