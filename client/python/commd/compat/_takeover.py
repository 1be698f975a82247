"""Puts commd's names in other libraries' modules as those are imported."""

import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from commd._peers import Peers
from commd.errors import InvalidArgumentError

FLASHINFER = "flashinfer.comm"
DEEP_EP = "deep_ep"
PADDLE_DEEP_EP = "paddle.distributed.communication.deep_ep"
VLLM = "vllm.distributed.device_communicators.custom_all_reduce"
BEAM = "vllm.models.beam.nvidia.allreduce"


class _Target(NamedTuple):
    library: str
    ours: str | None
    stands_in: bool = True  # If there is no such module, or it cannot be imported.
    patches: bool = True  # Otherwise.


_TARGETS = {
    "flashinfer": _Target("flashinfer", None, patches=False),
    FLASHINFER: _Target("flashinfer", "flashinfer_comm"),
    DEEP_EP: _Target("deep_ep", "deep_ep"),
    f"{DEEP_EP}.buffer": _Target("deep_ep", "deep_ep", patches=False),
    f"{DEEP_EP}.utils": _Target("deep_ep", "deep_ep", patches=False),
    PADDLE_DEEP_EP: _Target("deep_ep", "paddle_deep_ep"),
    VLLM: _Target("vllm", "vllm", stands_in=False),
    BEAM: _Target("beam", "beam", stands_in=False),
}
_STARTUP = str(Path(__file__).with_name("_startup"))
_NO_FALLBACK = "_COMMD_NO_FALLBACK"

replaced: dict[tuple[str, str], Any] = {}
"""What each module had under each name."""


def install(*, fallback: bool | None = None) -> None:
    """Makes this process, and the Python processes that it starts, use commd's drop-in modules.

    Call it before the engine is imported. A group that one daemon cannot serve goes to the original
    library, unless `fallback` is False. COMMD_DISABLE lists libraries to leave alone, or is "1".
    """
    disabled = disabled_libraries()
    pass_to_children(fallback)
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    targets = {name: target for name, target in _TARGETS.items() if target.library not in disabled}
    if "flashinfer" in targets and importlib.util.find_spec("vllm") is not None:
        del targets["flashinfer"]  # It would take a stand-in for all of FlashInfer.
    sys.meta_path.insert(0, _Finder(targets))
    for name, target in targets.items():
        if name in sys.modules and target.patches:
            _patch(sys.modules[name], target)


def pass_to_children(fallback: bool | None) -> None:
    if fallback is not None:
        os.environ[_NO_FALLBACK] = "" if fallback else "1"
    folders = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    if _STARTUP not in folders:
        os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *folders])


def original(module: str, name: str) -> Any:
    """The library's own, or None if it is not installed."""
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None
    found = replaced.get((module, name), found)
    return None if getattr(found, "__module__", "").startswith("commd.") else found


def fallback_for(peers: Peers, module: str, name: str) -> Any:
    """The library's own if the group is to be left to it, or else None."""
    if not peers.too_wide or os.environ.get(_NO_FALLBACK):
        return None
    found = original(module, name)
    if found is not None:
        log(f"rank {peers.rank} leaves {name} to {module}: {peers.too_wide}")
    return found


def owner_of_foreign(module: str, name: str, argument: str) -> Any:
    """The library's own function, for a call on something that commd did not make."""
    found = original(module, name)
    if found is None:
        raise InvalidArgumentError(f"{name}: {argument} was not made by commd's drop-in")
    return found


def drop_in_options(peers: Peers) -> dict[str, Any]:
    """An engine that only replays graphs would never hear of a fault."""
    return peers.options() | {"on_fault": None if os.environ.get("COMMD_ON_FAULT") else "exit"}


def log(message: str) -> None:
    sys.stderr.write(f"commd: {message}\n")


def disabled_libraries() -> set[str]:
    libraries = {target.library for target in _TARGETS.values()}
    listed = {word.strip() for word in os.environ.get("COMMD_DISABLE", "").split(",")} - {"", "0"}
    if "1" in listed:
        return libraries
    if unknown := listed - libraries:
        raise InvalidArgumentError(
            f"COMMD_DISABLE has {min(unknown)!r}, not 1 or any of {', '.join(sorted(libraries))}"
        )
    return listed


def _patch(module: ModuleType, target: _Target) -> None:
    if target.ours is None:
        return
    ours = importlib.import_module(f"commd.compat.{target.ours}")
    # The library's own helpers stay, since a group that falls back to it needs them.
    helpers = getattr(ours, "HELPERS", ())
    for name in ours.__all__:
        if hasattr(module, name) and name in helpers:
            continue
        if hasattr(module, name):
            replaced[module.__name__, name] = getattr(module, name)
        setattr(module, name, getattr(ours, name))


class _Loader(importlib.abc.Loader):
    def __init__(self, target: _Target, real: Any) -> None:
        self._target, self._real = target, real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        target, real = self._target, self._real
        if real is not None:
            blank = dict(vars(module))
            try:
                real.exec_module(module)
            except ImportError as error:
                if not target.stands_in:
                    raise
                log(f"standing in for {module.__name__}, which cannot be imported: {error}")
                vars(module).clear()
                vars(module).update(blank, __path__=[])
                real = None
        if real is None or target.patches:
            _patch(module, target)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, targets: dict[str, _Target]) -> None:
        self._targets = targets
        self._asking: set[str] = set()  # Another finder may ask all the rest, as this one does.

    def find_spec(
        self, name: str, path: Sequence[str] | None, module: ModuleType | None = None
    ) -> ModuleSpec | None:
        target = self._targets.get(name)
        if target is None or name in self._asking:
            return None
        self._asking.add(name)
        try:
            specs = (finder.find_spec(name, path, module) for finder in list(sys.meta_path))
            spec = next((spec for spec in specs if spec is not None), None)
        finally:
            self._asking.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(target, spec.loader)
            return spec
        if not target.stands_in:
            return None
        return ModuleSpec(name, _Loader(target, None), is_package=True)
