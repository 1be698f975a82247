"""One rank's handle on an all-reduce buffer."""

from typing import TypeVar

from commd import _arguments, _frameworks, _native
from commd._arguments import Algorithm
from commd._frameworks import export
from commd._native import CallOptions
from commd.buffer import Buffer, operation

Tensor = TypeVar("Tensor")


class AllReduceBuffer(Buffer):
    """Made by `Client.all_reduce_buffer`."""

    _native: _native.AllReduceBuffer

    @operation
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

    @operation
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
        self._resize(max_tokens, hidden, dtype, arena_bytes)

    def _options(self, x: object, algorithm: str, sm_budget: int, pdl: bool) -> CallOptions:
        return CallOptions(
            self._stream("input", x),
            _arguments.choice("algorithm", algorithm, _arguments.ALGORITHMS),
            _arguments.integer("sm_budget", sm_budget, 32),
            bool(pdl),
        )
