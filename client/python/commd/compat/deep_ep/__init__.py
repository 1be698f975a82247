"""In place of `deep_ep`."""

import importlib.util
from typing import Any

from commd import _frameworks
from commd.compat.deep_ep._buffer import Buffer
from commd.compat.deep_ep._config import Config
from commd.compat.deep_ep._elastic import ElasticBuffer, EPHandle
from commd.compat.deep_ep._events import EventHandle, EventOverlap

HELPERS = ("Config", "EPHandle", "EventHandle", "EventOverlap", "topk_idx_t")

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "topk_idx_t",
]


def __getattr__(name: str) -> Any:
    if name == "topk_idx_t":
        has_torch = importlib.util.find_spec("torch") is not None
        return _frameworks.named("torch" if has_torch else None).dtype("int64")
    raise AttributeError(f"commd's deep_ep has no {name!r}")
