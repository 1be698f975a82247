"""Puts commd's names in other libraries' modules as those are imported."""

import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from commd.compat import _imports, _settings
from commd.compat._fallback import log
from commd.errors import InvalidArgumentError

FLASHINFER = "flashinfer.comm"
FLASHINFER_MOE_EP = "flashinfer.moe_ep"
DEEP_EP = "deep_ep"
PADDLE_DEEP_EP = "paddle.distributed.communication.deep_ep"
BEAM = "vllm.models.beam.nvidia.allreduce"

_ENGINES = ("vllm", "sglang")
_VLLM = "vllm.distributed.device_communicators"
_SGLANG = "sglang.srt.distributed.device_communicators"
_STARTUP = str(Path(__file__).with_name("_startup"))


class _Target(NamedTuple):
    library: str
    ours: str | None
    """A module here. It has `EXTENSIONS` for the classes that it extends, or else `__all__`."""
    stands_in: bool = False  # If there is no such module, or it cannot be imported.
    patches: bool = True  # Otherwise.


_TARGETS = {
    "flashinfer": _Target("flashinfer", None, stands_in=True, patches=False),
    FLASHINFER: _Target("flashinfer", "flashinfer_comm", stands_in=True),
    FLASHINFER_MOE_EP: _Target("flashinfer", "flashinfer_moe_ep"),
    DEEP_EP: _Target("deep_ep", "deep_ep", stands_in=True),
    f"{DEEP_EP}.buffer": _Target("deep_ep", "deep_ep", stands_in=True, patches=False),
    f"{DEEP_EP}.utils": _Target("deep_ep", "deep_ep", stands_in=True, patches=False),
    PADDLE_DEEP_EP: _Target("deep_ep", "paddle_deep_ep", stands_in=True),
    f"{_VLLM}.custom_all_reduce": _Target("vllm", "vllm"),
    f"{_VLLM}.cuda_communicator": _Target("vllm", "_vllm_sleep"),
    "vllm.v1.worker.gpu_worker": _Target("vllm", "_vllm_sleep"),
    f"{_SGLANG}.custom_all_reduce": _Target("sglang", "_sglang"),
    f"{_SGLANG}.custom_all_reduce_v2": _Target("sglang", "_sglang"),
    BEAM: _Target("beam", "beam"),
}

replaced: dict[tuple[str, str], Any] = {}
"""What each module had under each name."""

_installed = False


def install(*, fallback: bool | None = None) -> None:
    """Makes this process, and the Python processes that it starts, use commd's drop-in modules.

    A group that commd cannot serve takes the engine's own path, unless `fallback` is False.
    COMMD_DISABLE lists libraries to leave alone, or is "1".
    """
    global _installed
    _settings.check()
    pass_to_children(fallback)
    if _installed:
        return
    _installed = True
    disabled = _settings.disabled_libraries()
    has_engine = any(map(_is_installed, _ENGINES))
    for name, target in _TARGETS.items():
        if target.library in disabled:
            continue
        patch = functools.partial(_patch, target)
        hook = _imports.Hook(patch if target.patches else None)
        if has_engine and target.library == "flashinfer" and target.stands_in:
            # An engine would take a stand-in for all of FlashInfer, and does well without any.
            hook = hook._replace(failed=_report_as_missing)
        elif target.stands_in:
            hook = hook._replace(stand_in=patch, failed=_report_stand_in)
        _imports.watch(name, hook)


def pass_to_children(fallback: bool | None) -> None:
    if fallback is not None:
        os.environ[_settings.NO_FALLBACK] = "" if fallback else "1"
    folders = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    if _STARTUP not in folders:
        os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *folders])


def original(module: str, name: str) -> Any:
    """The library's own, or None if it is not installed or cannot be imported."""
    try:
        found = getattr(importlib.import_module(module), name, None)
    except Exception:
        return None
    found = replaced.get((module, name), found)
    return None if getattr(found, "__module__", "").startswith("commd.") else found


def owner_of_foreign(module: str, name: str, argument: str) -> Any:
    """The library's own function, for a call on something that commd did not make."""
    found = original(module, name)
    if found is None:
        raise InvalidArgumentError(f"{name}: {argument} was not made by commd's drop-in")
    return found


@functools.cache
def extend(base: type, extension: type) -> type:
    """A subclass of `base` with the methods of `extension` in front, under the same name."""
    return type(base.__name__, (extension, base), {"__module__": extension.__module__})


def _is_installed(package: str) -> bool:
    """A mere folder of that name is not."""
    if package in sys.modules:
        return getattr(sys.modules[package], "__file__", None) is not None
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def _report_stand_in(name: str, error: Exception) -> None:
    log(f"standing in for {name}, which cannot be imported: {error or repr(error)}")


def _report_as_missing(name: str, error: Exception) -> None:
    log(f"the engine goes on without {name}, which cannot be imported: {error!r}")
    if not isinstance(error, ImportError):
        raise ImportError(f"{name} cannot be imported: {error!r}", name=name) from error


def _patch(target: _Target, module: ModuleType) -> None:
    if target.ours is None:
        return
    ours = importlib.import_module(f"commd.compat.{target.ours}")
    theirs = vars(module)
    if hasattr(ours, "EXTENSIONS"):
        names = {n: extend(theirs[n], e) for n, e in ours.EXTENSIONS.items() if n in theirs}
    else:
        # The library's own helpers stay, since a group that falls back to it needs them.
        helpers = getattr(ours, "HELPERS", ())
        names = {n: getattr(ours, n) for n in ours.__all__ if n not in helpers or n not in theirs}
    successors = {}
    for name, value in names.items():
        if name in theirs:
            replaced[module.__name__, name] = theirs[name]
            successors[id(theirs[name])] = theirs[name], value
        theirs[name] = value
    _rebind(successors)


def _rebind(successors: dict[int, tuple[Any, Any]]) -> None:
    """Replaces the originals where they are defined too, and where an engine has imported them.

    An engine loads its plugins only after many of its own modules.
    """
    homes = {key: getattr(old, "__module__", None) for key, (old, _) in successors.items()}
    for name, module in list(sys.modules.items()):
        is_engine = name.partition(".")[0] in _ENGINES
        if is_engine or name in homes.values():
            names = getattr(module, "__dict__", {})
            for key, value in list(names.items()):
                if id(value) in successors and (is_engine or homes[id(value)] == name):
                    names[key] = successors[id(value)][1]
