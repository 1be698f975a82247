"""One rank's handle on an all-reduce buffer."""

import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

from commd import _arguments, _frameworks, _native
from commd._arguments import Algorithm, Launch
from commd._frameworks import FrameworkName, export
from commd.errors import InvalidArgumentError

Tensor = TypeVar("Tensor")


class AllReduceBuffer:
    """Made by `Client.all_reduce_buffer`. Every rank makes the same calls in the same order.

    Tensors are contiguous, with the hidden size last. On a GPU a call enqueues work on the current
    stream and can be captured in a graph; on the host it blocks. A failed operation fills its
    outputs with NaN, and every call raises until `reset`.
    """

    def __init__(
        self, native: _native.AllReduceBuffer, name: str, rank: int, world_size: int
    ) -> None:
        self.name = name
        self.rank = rank
        self.world_size = world_size
        self.launch: Launch = _arguments.LAUNCHES[native.launch]
        self.device: int | None = native.device if native.device >= 0 else None
        self._native = native
        # Also runs at exit, so that peers do not take the end of a script for a crash.
        weakref.finalize(self, native.close)

    @property
    def max_tokens(self) -> int:
        return self._native.sizes()[0]

    @property
    def hidden(self) -> int:
        return self._native.sizes()[1]

    @property
    def dtype(self) -> str:
        return _arguments.DTYPES[self._native.sizes()[2]]

    def all_reduce(
        self,
        x: Tensor,
        *,
        out: Tensor | None = None,
        algorithm: Algorithm = "auto",
        sm_budget: int = 0,
        pdl: bool = False,
    ) -> Tensor:
        """Sums `x` over the ranks, in float32 and rank order. `out` may be `x`.

        `sm_budget` caps the SMs used; 0 uses half the GPU. `pdl` allows programmatic dependent
        launch. All ranks must pass the same `algorithm` and `sm_budget`.
        """
        try:
            options = self._options(x, algorithm, sm_budget, pdl)
            source = export("input", x)
            result: Tensor = _frameworks.empty_like(x) if out is None else out
            target = export("out", result)
        except Exception as error:
            self._reject(x, error)
        self._native.all_reduce(source, target, options)
        return result

    def all_reduce_rmsnorm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float = 1e-6,
        *,
        out: Tensor | None = None,
        residual_out: Tensor | None = None,
        algorithm: Algorithm = "auto",
        sm_budget: int = 0,
        pdl: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Returns `(rms_norm(h) * weight, h)`, where `h` is `all_reduce(x) + residual`.

        `weight` has the dtype of `x`, or float32. `out` and `residual_out` receive the two results,
        and each may be `x` or `residual`. The other options are those of `all_reduce`.
        """
        try:
            options = self._options(x, algorithm, sm_budget, pdl)
            inputs = (
                export("input", x),
                None if residual is None else export("residual", residual),
                export("weight", weight),
                _arguments.real("eps", eps),
            )
            normed: Tensor = _frameworks.empty_like(x) if out is None else out
            summed: Tensor = _frameworks.empty_like(x) if residual_out is None else residual_out
            outputs = export("out", normed), export("residual_out", summed)
        except Exception as error:
            self._reject(x, error)
        self._native.all_reduce_rmsnorm(*inputs, *outputs, options)
        return normed, summed

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: object = None,
        *,
        framework: FrameworkName | None = None,
    ) -> Any:
        """An uninitialised tensor in the arena, which daemon launch uses with no staging copy.

        Its memory is reused once it is dropped, so keep it for as long as a graph or another stream
        uses it. `dtype` defaults to the buffer's, and `framework` to the first one imported of
        PyTorch, Paddle and NumPy.
        """
        sizes = [
            _arguments.integer("size", size)
            for size in (shape if isinstance(shape, Sequence) else [shape])
        ]
        index = _arguments.dtype_index(self.dtype if dtype is None else dtype)
        return _frameworks.named(framework).adopt(self._native.empty(sizes, index))

    def check(self) -> None:
        """Raises if a finished operation failed. Never blocks."""
        self._native.check()

    def set_timeout(self, seconds: float) -> None:
        """Changes this rank's deadline, for running and captured operations too."""
        self._native.set_timeout(_arguments.real("timeout", seconds))

    def resize(
        self,
        *,
        max_tokens: int | None = None,
        hidden: int | None = None,
        dtype: object = None,
        arena_bytes: int | None = None,
    ) -> None:
        """Changes the sizes that are given. Addresses stay the same, so graphs stay valid.

        Any one rank may grow the buffer, under traffic, and gets at least what it asks for. To
        shrink it or change its dtype, every rank must call this between the same two calls.
        """
        self._native.resize(
            _arguments.optional_integer("max_tokens", max_tokens),
            _arguments.optional_integer("hidden", hidden),
            None if dtype is None else _arguments.dtype_index(dtype),
            _arguments.optional_integer("arena_bytes", arena_bytes),
        )

    def suspend(self) -> None:
        """Returns all memory but the control words. Every rank calls it.

        Arena tensors lose their values, and must not be touched until `resume`.
        """
        self._native.suspend()

    def resume(self) -> None:
        """Restores the memory at the same addresses. Every rank calls it.

        If there is none to be had, it raises, and the buffer stays suspended.
        """
        self._native.resume()

    def reset(self) -> None:
        """Clears a fault. Every surviving rank calls it, and their graphs stay valid.

        Waits for workers to join in place of those that have gone. Each rank's next call then pairs
        with every other's.
        """
        self._native.reset()

    def close(self) -> None:
        """Waits for this process's GPU work, then leaves. Do not replay its graphs afterwards."""
        self._native.close()

    def __enter__(self) -> "AllReduceBuffer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.world_size}"
        return f"<AllReduceBuffer {self.name!r}: {place}, {self.dtype}, {self.launch} launch>"

    def _options(self, x: object, algorithm: str, sm_budget: int, pdl: bool) -> _native.CallOptions:
        return _native.CallOptions(
            0 if self.device is None else _frameworks.of("input", x).stream(self.device),
            _arguments.choice("algorithm", algorithm, _arguments.ALGORITHMS),
            _arguments.integer("sm_budget", sm_budget, 32),
            bool(pdl),
        )

    def _reject(self, x: object, error: Exception) -> NoReturn:
        """Counts the call that could not be made, so that no peer waits for it."""
        try:
            options = self._options(x, "auto", 0, False)
        except InvalidArgumentError:
            stream = 0 if self.device is None else _frameworks.named(None).stream(self.device)
            options = _native.CallOptions(stream, 0, 0, False)
        self._native.reject_call(options)
        if isinstance(error, InvalidArgumentError):
            raise InvalidArgumentError(f'buffer "{self.name}": {error}') from None
        raise error
