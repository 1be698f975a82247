"""Sharing an engine's workspace with its own kernel, which sums through the NVLink switch."""

from typing import Any

from commd.compat import _settings
from commd.compat._fallback import Offer, describe_bytes
from commd.compat._reducer import Reducer, count_bytes

# Above this size the switch's reduction, which moves fewer bytes, is expected to win.
_SMALL_BYTES = 4 * _settings.MIB


def attach(offer: Offer, reducer: Reducer, workspace: Any, shares: bool) -> None:
    """Gives commd every call on the workspace, or the small ones if it `shares` it."""
    most = max(_SMALL_BYTES, _settings.given_bytes()) if shares else None
    workspace.commd_reducer, workspace.commd_key, workspace.commd_bytes = reducer, reducer.key, most
    calls = "every call on its workspace"
    if most is not None:
        calls = f"calls of up to {describe_bytes(most)}; larger ones stay with the switch"
    offer.announce(reducer.buffer, calls)


def serves(workspace: Any, x: Any) -> bool:
    most = getattr(workspace, "commd_bytes", 0)
    return most is None or (most > 0 and hasattr(x, "shape") and count_bytes(x) <= most)
