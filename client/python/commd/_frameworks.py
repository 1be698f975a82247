"""The little that commd needs to know of each tensor library. It imports none unasked."""

import contextlib
import functools
import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

from commd import _native
from commd._arguments import DTYPES, choice, dtype_name
from commd.errors import ConflictError, InvalidArgumentError

FrameworkName = Literal["torch", "paddle", "numpy"]

_ITEM_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"), 1),
    **dict.fromkeys(("bfloat16", "float16", "int16"), 2),
    **dict.fromkeys(("float32", "int32"), 4),
    **dict.fromkeys(("float64", "int64"), 8),
}
_CARRIERS = {1: "bytes", 2: "float16", 4: "int32", 8: "int64"}


def _known_name(dtype: object) -> str:
    name = dtype if isinstance(dtype, str) and dtype in _ITEM_BYTES else dtype_name(dtype)
    if name not in _ITEM_BYTES:
        choice("dtype", name, tuple(_ITEM_BYTES))
    return name


def item_bytes(dtype: object) -> int:
    return _ITEM_BYTES[_known_name(dtype)]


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
    def stream(self, device: int | None) -> int:
        """The calling thread's current CUDA stream, or 0 for the host."""

    @abstractmethod
    def device(self, tensor: Any) -> int | None:
        """The ordinal of the tensor's GPU."""

    def empty(self, shape: Sequence[int], dtype: Any, like: Any) -> Any:
        """On the device of `like`."""
        return like.new_empty(shape, dtype=dtype)

    def contiguous(self, tensor: Any) -> Any:
        return tensor.contiguous()

    def user_counter(self, tensor: Any) -> Callable[[], int] | None:
        """What counts the tensors that share this one's memory, if the library can."""
        return None

    def tensor(self, values: Sequence[int], dtype: str, device: int | None) -> Any:
        """Not during graph capture."""
        place = "cpu" if device is None else f"cuda:{device}"
        return self.module.tensor(list(values), dtype=self.dtype(dtype), device=place)

    def current_device(self) -> int:
        return int(self.module.cuda.current_device())

    def uses_gpu(self) -> bool:
        """Whether this process has begun to. Asking does not make it."""
        return False

    def inference_mode(self, is_on: bool) -> AbstractContextManager[object]:
        """Off, to make tensors that any later code may change. On, to change any tensor."""
        return contextlib.nullcontext()

    def is_capturing(self, device: int | None) -> bool:
        return device is not None and bool(self.module.cuda.is_current_stream_capturing())

    def to_list(self, tensor: Any, buffer: _native.Buffer) -> Any:
        """For an output of `buffer`. A copy that waited for it could not be interrupted, and would
        keep the buffer from growing meanwhile."""
        device = self.device(tensor)
        if self.is_capturing(device):
            raise ConflictError("reading counts waits for the GPU, and so cannot be captured")
        if device is not None:
            buffer.synchronize(self.stream(device))
        return tensor.tolist()

    def current_stream(self, device: int) -> Any:
        """The calling thread's, as the library's own object."""
        return self.module.cuda.current_stream(device)

    def use_stream(self, stream: Any) -> Any:
        """A context in which that object is the current stream."""
        return self.module.cuda.stream(stream)

    def dtype(self, dtype: object) -> Any:
        """This library's, from a name or any library's."""
        return getattr(self.module, _known_name(dtype))

    def in_arena(self, buffer: _native.Buffer, shape: Sequence[int], dtype: Any) -> Any:
        return self.wrap(lambda carrier: buffer.empty(shape, carrier), dtype)

    def wrap(self, make: Callable[[str], object], dtype: Any) -> Any:
        """`make` takes the name of one of commd's dtypes, which is as wide as `dtype`."""
        name = dtype_name(dtype)
        carrier = name if name in DTYPES else _CARRIERS[item_bytes(name)]
        tensor = self.adopt(make(carrier))
        return tensor if tensor.dtype == dtype else tensor.view(dtype)


class _TorchLike(Framework):
    def export(self, tensor: Any) -> object:
        # Unlike __dlpack__, this takes parameters that require a gradient.
        return self.module.utils.dlpack.to_dlpack(tensor)

    def adopt(self, array: Any) -> Any:
        return self.module.utils.dlpack.from_dlpack(array.__dlpack__())


class _Torch(_TorchLike):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        # Paddle can put a likeness of itself under this name.
        self._is_torch = module.Tensor.__module__.startswith("torch")
        self._is_read_directly = self._is_torch and _native.read_directly(module.Tensor)
        # It takes a twentieth of the time of making a Stream, but is not public.
        self._raw_stream: Callable[[int], int] | None = (
            getattr(module._C, "_cuda_getCurrentRawStream", None) if self._is_torch else None
        )

    def export(self, tensor: Any) -> object:
        if self._is_read_directly:
            return tensor
        if self._is_torch and (tensor.is_conj() or tensor.is_neg()):
            raise BufferError("it is a conjugated or negated view; clone it")
        return super().export(tensor)

    def stream(self, device: int | None) -> int:
        if device is None:
            return 0
        if self._raw_stream is not None:
            return self._raw_stream(device)
        return int(self.current_stream(device).cuda_stream)

    def device(self, tensor: Any) -> int | None:
        return int(tensor.device.index) if tensor.is_cuda else None

    def user_counter(self, tensor: Any) -> Callable[[], int] | None:
        if not self._is_torch:
            return None
        return functools.partial(self.module._C._storage_Use_Count, tensor.untyped_storage()._cdata)

    def uses_gpu(self) -> bool:
        return bool(self.module.cuda.is_initialized())

    def inference_mode(self, is_on: bool) -> AbstractContextManager[object]:
        return self.module.inference_mode(is_on) if self._is_torch else contextlib.nullcontext()


class _Paddle(_TorchLike):
    def device(self, tensor: Any) -> int | None:
        return int(tensor.place.gpu_device_id()) if tensor.place.is_gpu_place() else None

    def uses_gpu(self) -> bool:
        return bool(self.module.device.get_device().startswith("gpu"))

    def tensor(self, values: Sequence[int], dtype: str, device: int | None) -> Any:
        place = "cpu" if device is None else f"gpu:{device}"
        return self.module.to_tensor(list(values), self.dtype(dtype), place)

    def current_stream(self, device: int) -> Any:
        return self.module.device.current_stream(f"gpu:{device}")

    def use_stream(self, stream: Any) -> Any:
        return self.module.device.stream_guard(stream)

    def stream(self, device: int | None) -> int:
        return 0 if device is None else int(self.current_stream(device).stream_base.cuda_stream)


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

    def stream(self, device: int | None) -> int:
        return 0

    def device(self, tensor: Any) -> int | None:
        return None

    def empty(self, shape: Sequence[int], dtype: Any, like: Any) -> Any:
        return self.module.empty(shape, dtype)

    def tensor(self, values: Sequence[int], dtype: str, device: int | None) -> Any:
        return self.module.array(values, dtype)

    def contiguous(self, tensor: Any) -> Any:
        return self.module.ascontiguousarray(tensor)

    def dtype(self, dtype: object) -> Any:
        name = dtype_name(dtype)
        if name == "bfloat16":
            raise InvalidArgumentError("NumPy cannot hold bfloat16")
        return super().dtype("uint8" if name.startswith("float8") else name)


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


@functools.cache
def _earlier_of_torch_and_paddle() -> str:
    """Paddle may import PyTorch on its way, but only after some of its own modules."""
    packages = (name.partition(".")[0] for name in list(sys.modules))
    return next(package for package in packages if package in ("torch", "paddle"))


def named(name: FrameworkName | None) -> Framework:
    """By default, the first that the program has imported."""
    if name is None and "torch" in sys.modules and "paddle" in sys.modules:
        return _named(_earlier_of_torch_and_paddle())
    return _named(name or next((known for known in _KNOWN if known in sys.modules), "numpy"))


def chosen_gpu() -> int | None:
    """A framework may have chosen a GPU without opening a context there."""
    loaded = (_named(name) for name in ("torch", "paddle") if name in sys.modules)
    return next((library.current_device() for library in loaded if library.uses_gpu()), None)


_BY_TYPE: dict[type, Framework] = {}


def of(name: str, tensor: object) -> Framework:
    kind = type(tensor)
    return _BY_TYPE.get(kind) or _learn(name, kind)


def _learn(name: str, kind: type) -> Framework:
    for known, (_, tensor_class) in _KNOWN.items():
        if issubclass(kind, getattr(sys.modules.get(known), tensor_class, ())):
            return _BY_TYPE.setdefault(kind, _named(known))
    raise InvalidArgumentError(
        f"{name} is a {kind.__name__}, not a PyTorch, Paddle or NumPy tensor"
    )


def export(name: str, tensor: object) -> object:
    """The extension calls this for any tensor that it cannot read directly."""
    framework = of(name, tensor)
    try:
        return framework.export(tensor)
    except (RuntimeError, BufferError, ValueError) as error:
        raise InvalidArgumentError(f"{name} cannot be read through DLPack: {error}") from None


def empty_like(tensor: Any) -> Any:
    return of("input", tensor).module.empty_like(tensor)
