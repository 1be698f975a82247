"""The little that commd needs to know of each tensor library. It imports none unasked."""

import functools
import importlib
import sys
from abc import ABC, abstractmethod
from typing import Any, Literal

from commd._arguments import choice
from commd.errors import InvalidArgumentError

FrameworkName = Literal["torch", "paddle", "numpy"]


class Framework(ABC):
    def __init__(self, module: Any) -> None:
        self.module = module

    @abstractmethod
    def export(self, tensor: Any) -> object:
        """Something that the extension can read through DLPack, made without synchronising."""

    @abstractmethod
    def adopt(self, array: Any) -> Any:
        """A tensor over the memory of an object that has __dlpack__."""

    @abstractmethod
    def stream(self, device: int) -> int:
        """The calling thread's current CUDA stream."""


class _Torch(Framework):
    def export(self, tensor: Any) -> object:
        # Unlike __dlpack__, this takes parameters that require a gradient.
        return self.module.utils.dlpack.to_dlpack(tensor)

    def adopt(self, array: Any) -> Any:
        return self.module.utils.dlpack.from_dlpack(array.__dlpack__())

    def stream(self, device: int) -> int:
        return int(self.module.cuda.current_stream(device).cuda_stream)


class _Paddle(_Torch):
    def stream(self, device: int) -> int:
        return int(self.module.device.current_stream(f"gpu:{device}").stream_base.cuda_stream)


class _NumPy(Framework):
    def export(self, tensor: Any) -> object:
        return tensor

    def adopt(self, array: Any) -> Any:
        try:
            return self.module.from_dlpack(array)
        except (RuntimeError, BufferError) as error:
            raise InvalidArgumentError(
                f"NumPy cannot hold bfloat16 or GPU memory: {error}"
            ) from None

    def stream(self, device: int) -> int:
        return 0


# With each one's tensor class, in order of preference.
_KNOWN: dict[str, tuple[type[Framework], str]] = {
    "torch": (_Torch, "Tensor"),
    "paddle": (_Paddle, "Tensor"),
    "numpy": (_NumPy, "ndarray"),
}


@functools.cache
def _named(name: str) -> Framework:
    choice("framework", name, tuple(_KNOWN))
    try:
        return _KNOWN[name][0](importlib.import_module(name))
    except ImportError as error:
        raise InvalidArgumentError(f"framework {name!r} cannot be imported: {error}") from None


def named(name: FrameworkName | None) -> Framework:
    """By default, the first that the program has imported."""
    return _named(name or next((known for known in _KNOWN if known in sys.modules), "numpy"))


@functools.cache
def _of_type(kind: type) -> Framework | None:
    for name, (_, tensor_class) in _KNOWN.items():
        if issubclass(kind, getattr(sys.modules.get(name), tensor_class, ())):
            return _named(name)
    return None


def of(name: str, tensor: object) -> Framework:
    kind: type = type(tensor)
    framework = _of_type(kind)
    if framework is None:
        raise InvalidArgumentError(
            f"{name} is a {kind.__name__}, not a PyTorch, Paddle or NumPy tensor"
        )
    return framework


def export(name: str, tensor: object) -> object:
    framework = of(name, tensor)
    try:
        return framework.export(tensor)
    except (RuntimeError, BufferError, ValueError) as error:
        raise InvalidArgumentError(f"{name} cannot be read through DLPack: {error}") from None


def empty_like(tensor: Any) -> Any:
    return of("input", tensor).module.empty_like(tensor)
