"""One rank's handle on an all-reduce buffer."""

from collections.abc import Iterable
from typing import Any, TypeVar

from commd import _frameworks, _fused, _native
from commd._arguments import Algorithm, Pdl
from commd._native import CallOptions
from commd._refusals import operation
from commd.buffer import Buffer
from commd.stages import ExpertRows, Norm, Quantise, Quantised

Tensor = TypeVar("Tensor")


class AllReduceBuffer(Buffer):
    """Made by `Client.all_reduce_buffer`. `Buffer` lists the errors of its operations."""

    _native: _native.AllReduceBuffer

    @property
    def one_shot_max_bytes(self) -> int | None:
        """The largest input that is summed in one shot, or None if commd chooses."""
        return self._native.spec().one_shot_max_bytes

    @operation
    def all_reduce(
        self,
        x: Tensor,
        *,
        out: Tensor | None = None,
        algorithm: Algorithm = "auto",
        sm_budget: int = 0,
        pdl: Pdl = None,
    ) -> Tensor:
        """Returns the sum of `x` over the ranks, added in float32 and rank order, and rounded once.

        Args:
            x: [..., hidden], of the same shape on all ranks.
            out: Receives the sum, and may be `x`. By default, a new tensor.
            algorithm: "one_shot", "two_shot" or "auto"; the same on all ranks. It changes no bits.
            sm_budget: The most SMs to use, the same on all ranks. 0 uses up to half the GPU.
            pdl: Programmatic dependent launch. False is a plain launch. Otherwise this kernel may
                start before the previous one ends. The next kernel, if it is a dependent launch
                too, may start once every rank's kernel is running (None), at once (True), or only
                when this one ends ("start").
        """
        options = self._options(x, algorithm, sm_budget, pdl)
        result: Tensor = _frameworks.empty_like(x) if out is None else out
        self._native.all_reduce(x, result, options)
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
        pdl: Pdl = None,
    ) -> tuple[Any, Tensor]:
        """Sums `x` over the ranks, adds the residual and normalises, in one kernel.

        The arguments that are not listed are those of `all_reduce`.

        Args:
            x: [..., hidden], or an MoE layer's `ExpertRows`.
            residual: Like the sum, or None.
            weight: [hidden], in the dtype of `x` or float32.
            eps: Added to the mean square.
            weight_bias: Added to the weight; 1 gives Gemma's norm.
            quantise: Makes the first result a `Quantised`.
            out: Receives the first result. It may be `x` or `residual`.
            residual_out: Likewise for the second.

        Returns:
            `(rms_norm(h) * (weight_bias + weight), h)`, where `h = all_reduce(x) + residual`.
        """
        options = self._options(x, algorithm, sm_budget, pdl)
        result, narrow, normed, summed = _fused.outputs(x, None, True, quantise, out, residual_out)
        self._native.all_reduce_rmsnorm(
            x, residual, weight, eps, weight_bias, narrow, normed, summed, options
        )
        return result, summed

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
        pdl: Pdl = None,
    ) -> tuple[Any, Tensor]:
        """Like `all_reduce_rmsnorm`, for models that also normalise or scale before the residual.

        Each step that is asked for rounds to the dtype.

        Args:
            post_norm: Applied to the sum.
            scales: Factors for that result and for the residual.
            next_norm: Applied to `h`.
            weight_bias: Added to both norms' weights.

        Returns:
            `(next_norm(h), h)`, where `h = post_norm(all_reduce(x)) * scales[0] + residual *
            scales[1]`. Without a `next_norm`, the first is None.
        """
        stages = _fused.Stages(post_norm, scales, next_norm, weight_bias, quantise)
        options = self._options(x, algorithm, sm_budget, pdl)
        return self._sandwich(x, residual, None, stages, out, residual_out, options)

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
        pdl: Pdl = None,
    ) -> tuple[Any, Tensor]:
        """`all_reduce_sandwich`, with `all_gather(x, counts)` in place of the sum.

        `x` has this rank's tokens. `residual` and both results have every rank's.
        """
        stages = _fused.Stages(post_norm, scales, next_norm, weight_bias, quantise)
        options = self._options(x, "auto", sm_budget, pdl)
        split = _fused.token_counts(counts, self.world_size)
        _fused.check_own_tokens(x, split[self.rank] if split else None)
        return self._sandwich(x, residual, split, stages, out, residual_out, options)

    @operation
    def all_gather(
        self,
        x: Tensor,
        counts: Iterable[int] | None = None,
        *,
        out: Tensor | None = None,
        sm_budget: int = 0,
        pdl: Pdl = None,
    ) -> Tensor:
        """Returns every rank's tokens in rank order, as [tokens, hidden].

        Args:
            x: This rank's tokens. It may be this rank's slice of `out`.
            counts: How many each rank has; the same list on all. By default, as many as this one.
            out: Receives the result. By default, a new tensor.
            sm_budget: As in `all_reduce`, and so is `pdl`.
        """
        options = self._options(x, "auto", sm_budget, pdl)
        split = _fused.token_counts(counts, self.world_size)
        if out is None:
            out = _fused.new_rows(x, _fused.gathered_tokens(x, split, self.world_size))
        self._native.all_gather(x, out, split, options)
        return out

    @operation
    def reduce_scatter(
        self,
        x: Tensor,
        counts: Iterable[int] | None = None,
        *,
        out: Tensor | None = None,
        sm_budget: int = 0,
        pdl: Pdl = None,
    ) -> Tensor:
        """Returns this rank's tokens of `all_reduce(x)`, as [tokens, hidden].

        Args:
            x: Every rank's tokens, in rank order.
            counts: How many each rank gets; the same list on all. By default, equal shares.
            out: Receives the result, and may be this rank's slice of `x`.
            sm_budget: As in `all_reduce`, and so is `pdl`.
        """
        options = self._options(x, "auto", sm_budget, pdl)
        split = _fused.token_counts(counts, self.world_size)
        if out is None:
            tokens = split[self.rank] if split else _fused.own_tokens(x) // self.world_size
            out = _fused.new_rows(x, tokens)
        self._native.reduce_scatter(x, out, split, options)
        return out

    @operation
    def barrier(self, *, framework: _frameworks.FrameworkName | None = None) -> None:
        """Holds later work on the current stream until every rank's stream has come here.

        The stream is that of `framework`, whose default is as in `empty`. On the host, it blocks.
        """
        self._native.barrier(CallOptions(_frameworks.named(framework).stream(self.device)))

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
        shrink it or change its dtype, every rank must call this between the same two calls. If
        NCCL relays the buffer, that holds for growing it too.

        Raises:
            OutOfMemoryError: There is no room. Nothing has changed.
            DeadlineError: It needed every rank, and one did not call it in time.
        """
        self._native.resize(locals())

    def _sandwich(
        self,
        x: object,
        residual: object,
        counts: list[int] | None,
        stages: _fused.Stages,
        out: object,
        residual_out: object,
        options: CallOptions,
    ) -> tuple[Any, Any]:
        stages.check()
        tokens = None if counts is None else _fused.gathered_tokens(x, counts, self.world_size)
        result, narrow, normed, summed = _fused.outputs(
            x, tokens, stages.next_norm is not None, stages.quantise, out, residual_out
        )
        self._native.sandwich(x, residual, stages, narrow, normed, summed, counts, options)
        return result, summed

    def _options(self, x: object, algorithm: str, sm_budget: int, pdl: Pdl) -> CallOptions:
        stream = 0 if self.device is None else _fused.framework_of(x).stream(self.device)
        return CallOptions(stream, algorithm, sm_budget, pdl)
