"""In place of `deep_ep`."""

import importlib.util
from typing import Any

from commd import _frameworks
from commd._groups import members_of
from commd.compat.deep_ep._buffer import Buffer
from commd.compat.deep_ep._config import Config
from commd.compat.deep_ep._elastic import ElasticBuffer
from commd.compat.deep_ep._ep_handle import EPHandle
from commd.compat.deep_ep._events import EventHandle, EventOverlap

__version__ = "2.1.0"

HELPERS = (
    *("Config", "EPHandle", "EventHandle", "EventOverlap", "__version__", "topk_idx_t"),
    *("get_logical_domain_size", "get_physical_domain_size"),
)

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "__version__",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
]


def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """The nodes, and the ranks on each."""
    return 1, members_of(group).world_size


def get_logical_domain_size(group: Any, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    return get_physical_domain_size(group)


def __getattr__(name: str) -> Any:
    if name == "topk_idx_t":
        has_torch = importlib.util.find_spec("torch") is not None
        return _frameworks.named("torch" if has_torch else None).dtype("int64")
    raise AttributeError(f"commd's deep_ep has no {name!r}")
