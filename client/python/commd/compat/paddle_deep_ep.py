"""In place of `paddle.distributed.communication.deep_ep`."""

import importlib
import re
from typing import Any

from commd._arguments import Quantisation
from commd.compat._takeover import PADDLE_DEEP_EP
from commd.compat.deep_ep import _buffer, _events
from commd.compat.deep_ep._config import Config
from commd.compat.deep_ep._events import EventOverlap
from commd.compat.deep_ep._joining import collective, need_rows
from commd.errors import InvalidArgumentError

HELPERS = ("Config", "EventHandle", "EventOverlap")

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap"]


class EventHandle(_events.EventHandle):
    def __init__(self) -> None:
        super().__init__("paddle")


class Buffer(_buffer.Buffer):
    _module = PADDLE_DEEP_EP
    _framework = "paddle"

    def __init__(self, group: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(group, *arguments, **options)
        numbers = re.findall(r"\d+", importlib.import_module("paddle").__version__)[:3]
        self._has_short_handles = (0, 0, 0) < tuple(map(int, numbers)) <= (3, 1, 0)

    @collective
    def low_latency_dispatch(  # type: ignore[override]
        self,
        x: Any,
        topk_idx: Any,
        expertwise_scale: Any,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        use_fp8: bool = True,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        num_per_channel: int = 128,
    ) -> tuple[Any, ...]:
        """With `expertwise_scale`, rows are FP8 or else int8, and have no scales."""
        quantise: Quantisation | None = "fp8_block" if use_fp8 else None
        if expertwise_scale is not None:
            quantise = "fp8_by_expert" if use_fp8 else "int8_by_expert"
        elif use_fp8 and num_per_channel != 128:
            raise InvalidArgumentError(
                f"num_per_channel {num_per_channel} is not supported; use 128"
            )
        need_rows("x", x)
        hidden = () if self._has_short_handles else (x.shape[-1],)
        sizes = num_max_dispatch_tokens_per_rank, *hidden, num_experts
        return self._dispatch_batched(
            x, topk_idx, sizes, quantise, expertwise_scale, None, async_finish, return_recv_hook
        )

    @collective
    def low_latency_combine(  # type: ignore[override]
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        handle: Any,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Any = None,
    ) -> tuple[Any, ...]:
        return super().low_latency_combine(
            x, topk_idx, topk_weights, handle, False, zero_copy, async_finish, return_recv_hook, out
        )

    @collective
    def barrier_all(self) -> None:
        self._channel.barrier()
