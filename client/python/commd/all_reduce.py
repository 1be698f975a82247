"""One rank's handle on an all-reduce buffer."""

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

from commd import _arguments, _frameworks, _fused, _native
from commd._arguments import Algorithm, Pdl
from commd._frameworks import export
from commd._native import CallOptions
from commd._refusals import operation
from commd.buffer import Buffer
from commd.errors import InvalidArgumentError
from commd.stages import ExpertRows, Norm, Quantise, Quantised

Tensor = TypeVar("Tensor")


class AllReduceBuffer(Buffer):
    """Made by `Client.all_reduce_buffer`."""

    _native: _native.AllReduceBuffer

    @property
    def one_shot_max_bytes(self) -> int | None:
        return self._native.one_shot_max_bytes()

    @operation
    def all_reduce(
        self,
        x: Tensor,
        *,
        out: Tensor | None = None,
        algorithm: Algorithm = "auto",
        sm_budget: int = 0,
        pdl: Pdl = False,
    ) -> Tensor:
        """Sums `x` over the ranks, in float32 and rank order. `out` may be `x`.

        `sm_budget` caps the SMs used; 0 uses half the GPU. `pdl` allows programmatic dependent
        launch; with "start", this kernel may start early but the next may not. All ranks must pass
        the same `algorithm` and `sm_budget`.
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
        x: Tensor | ExpertRows,
        residual: Tensor | None,
        weight: Tensor,
        eps: float = 1e-6,
        *,
        weight_bias: float = 0.0,
        quantise: Quantise | None = None,
        out: Tensor | Quantised | None = None,
        residual_out: Tensor | None = None,
        algorithm: Algorithm = "auto",
        sm_budget: int = 0,
        pdl: Pdl = False,
    ) -> tuple[Any, Tensor]:
        """Returns `(rms_norm(h) * (weight_bias + weight), h)` for `h = all_reduce(x) + residual`.

        `weight` has the dtype of `x`, or float32. `out` and `residual_out` receive the two results,
        and each may be `x` or `residual`. With `quantise`, the first is a `Quantised`. The other
        options are those of `all_reduce`.
        """
        plain_bias = isinstance(weight_bias, float) and weight_bias == 0
        if weight is not None and (
            quantise is not None or isinstance(x, ExpertRows) or not plain_bias
        ):
            norm = Norm(weight, eps)
            call = _fused.Call(
                x, residual, None, None, norm, weight_bias, quantise, out, residual_out
            )
            return self._run_fused(call, (algorithm, sm_budget, pdl), sandwich=False)
        try:
            options = self._options(x, algorithm, sm_budget, pdl)
            inputs = (
                export("input", x),
                None if residual is None else export("residual", residual),
                export("weight", weight),
                _arguments.real("eps", eps),
            )
            normed = _frameworks.empty_like(x) if out is None else out
            summed: Tensor = _frameworks.empty_like(x) if residual_out is None else residual_out
            outputs = export("out", normed), export("residual_out", summed)
        except Exception as error:
            self._reject(x, error)
        self._native.all_reduce_rmsnorm(*inputs, *outputs, options)
        return normed, summed

    @operation
    def all_reduce_sandwich(
        self,
        x: Tensor | ExpertRows,
        residual: Tensor | None,
        *,
        post_norm: Norm | None = None,
        scales: tuple[float, float] | None = None,
        next_norm: Norm | None = None,
        weight_bias: float = 0.0,
        quantise: Quantise | None = None,
        out: Tensor | Quantised | None = None,
        residual_out: Tensor | None = None,
        algorithm: Algorithm = "auto",
        sm_budget: int = 0,
        pdl: Pdl = False,
    ) -> tuple[Any, Tensor]:
        """Returns `(next_norm(h), h)`, or `(None, h)` if there is no next norm.

        `h` is `post_norm(all_reduce(x)) * scales[0] + residual * scales[1]`, with a rounding to the
        dtype after each step that is asked for. The rest is as in `all_reduce_rmsnorm`.
        """
        call = _fused.Call(
            x, residual, post_norm, scales, next_norm, weight_bias, quantise, out, residual_out
        )
        return self._run_fused(call, (algorithm, sm_budget, pdl))

    @operation
    def all_gather_sandwich(
        self,
        x: Tensor | ExpertRows,
        residual: Tensor | None,
        counts: Iterable[int] | None = None,
        *,
        post_norm: Norm | None = None,
        scales: tuple[float, float] | None = None,
        next_norm: Norm | None = None,
        weight_bias: float = 0.0,
        quantise: Quantise | None = None,
        out: Tensor | Quantised | None = None,
        residual_out: Tensor | None = None,
        sm_budget: int = 0,
        pdl: Pdl = False,
    ) -> tuple[Any, Tensor]:
        """`all_reduce_sandwich` with `all_gather(x, counts)` in place of the sum."""
        call = _fused.Call(
            x, residual, post_norm, scales, next_norm, weight_bias, quantise, out, residual_out
        )
        return self._run_fused(call, ("auto", sm_budget, pdl), gathers=True, counts=counts)

    @operation
    def all_gather(
        self,
        x: Tensor,
        counts: Iterable[int] | None = None,
        *,
        out: Tensor | None = None,
        sm_budget: int = 0,
        pdl: Pdl = False,
    ) -> Tensor:
        """Returns every rank's tokens, in rank order. `x` may be this rank's slice of `out`.

        `counts` says how many each rank has; by default, as many as this one.
        """
        return self._exchange(True, x, counts, out, sm_budget, pdl)

    @operation
    def reduce_scatter(
        self,
        x: Tensor,
        counts: Iterable[int] | None = None,
        *,
        out: Tensor | None = None,
        sm_budget: int = 0,
        pdl: Pdl = False,
    ) -> Tensor:
        """Returns this rank's tokens of `all_reduce(x)`. `out` may be that slice of `x`.

        `counts` says how many each rank gets, in rank order; by default, equal shares.
        """
        return self._exchange(False, x, counts, out, sm_budget, pdl)

    @operation
    def barrier(self, *, framework: _frameworks.FrameworkName | None = None) -> None:
        """Holds later work on the current stream until every rank's stream has come here.

        The stream is that of `framework`, whose default is as in `empty`. On the host, it blocks.
        """
        try:
            library = _frameworks.named(framework)
            stream = 0 if self.device is None else library.stream(self.device)
        except InvalidArgumentError as error:
            self._reject(None, error)
        self._native.barrier(CallOptions(stream, 0, 0, False, False))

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

    def _run_fused(
        self,
        call: _fused.Call,
        choices: tuple[str, int, Pdl],
        *,
        sandwich: bool = True,
        gathers: bool = False,
        counts: object = None,
    ) -> tuple[Any, Any]:
        leading = _fused.leading_tensor(call.x)
        try:
            options = self._options(leading, *choices)
            split = _fused.token_counts(counts, self.world_size) if gathers else None
            exported, results = _fused.prepare(call, split, self.rank, self.world_size)
        except Exception as error:
            self._reject(leading, error)
        self._native.fused(exported, sandwich, split, options)
        return results

    def _exchange(
        self,
        gathers: bool,
        x: Tensor,
        counts: object,
        out: Tensor | None,
        sm_budget: int,
        pdl: Pdl,
    ) -> Tensor:
        like: Any = x
        try:
            options = self._options(x, "auto", sm_budget, pdl)
            source = export("input", x)
            split = _fused.token_counts(counts, self.world_size)
            shape = (
                _fused.gathered_shape(like.shape, split, self.world_size)
                if gathers
                else _fused.scattered_shape(like.shape, split, self.rank, self.world_size)
            )
            library = _frameworks.of("input", x)
            result: Tensor = library.empty(shape, like.dtype, like) if out is None else out
            target = export("out", result)
        except Exception as error:
            self._reject(x, error)
        self._native.exchange(gathers, source, target, split, options)
        return result

    def _options(self, x: object, algorithm: str, sm_budget: int, pdl: Pdl) -> CallOptions:
        stream = 0 if self.device is None else _frameworks.of("input", x).stream(self.device)
        # Only values of these types are sure to hash, and to stay as they are.
        is_plain = type(algorithm) is str and type(sm_budget) is int and type(pdl) in (bool, str)
        make = _known_options if is_plain else _make_options
        return make(stream, algorithm, sm_budget, pdl)


def _make_options(stream: int, algorithm: str, sm_budget: int, pdl: Pdl) -> CallOptions:
    return CallOptions(
        stream,
        _arguments.choice("algorithm", algorithm, _arguments.ALGORITHMS),
        _arguments.integer("sm_budget", sm_budget, 32),
        *_arguments.pdl_flags(pdl),
    )


_known_options = functools.lru_cache(_make_options)
