"""Every operation against PyTorch's arithmetic, with the GPU busy and ranks delayed at random.

A case is a generator with three parts: it makes its data, makes its calls, and compares. A round
runs each part for all cases in turn, so that the calls follow each other with no wait on the host.
"""

import functools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import commd
from commd.qualify._rank import Rank, require_close, rms_norm

Case = Iterator[None]

_TOP_K = 4
_EXPERTS_EACH = 4
_ROUNDING = 2**-7  # Of bfloat16.
_FP8_ROUNDING = 2**-3


class _Cases:
    def __init__(self, me: Rank, launch: Any) -> None:
        self.me = me
        self.most_tokens, self.hidden = (1024, 4096) if me.on_gpu else (24, 256)
        self.experts = _EXPERTS_EACH * me.world_size
        sizes: dict[str, Any] = {"group": me.group, "hidden": self.hidden, "launch": launch}
        self.tp = me.client.all_reduce_buffer(f"tp-{launch}", max_tokens=self.most_tokens, **sizes)
        self.ep = me.client.moe_buffer(
            f"ep-{launch}",
            max_tokens=self.most_tokens // 8,
            num_experts=self.experts,
            top_k=_TOP_K,
            **sizes,
        )
        self.weights = None
        if self.ep._native.spec().peer_access:
            self.weights = self.ep.expert_weights([256], slots=2, framework="torch")
            for index, expert in enumerate(self.ep.local_experts):
                self.weights.local[index] = expert

    def all(self) -> list[Callable[[int], Case]]:
        sums = [functools.partial(self.sum, name) for name in ("one_shot", "two_shot")]
        layouts = ("flat", "rank_major", "grouped", "batched")
        trips = [functools.partial(self.round_trip, layout) for layout in layouts]
        fused = [
            self.norm,
            self.quantised_norm,
            self.finalize,
            self.sandwich,
            self.scatter_and_gather,
        ]
        moe = [self.fp8_dispatch_with_hook, self.router]
        return [*sums, *fused, *trips, *moe, *([self.balanced] if self.weights else [])]

    def _rows(self, tokens: int) -> tuple[Any, Any, Any]:
        """Every rank's input, a residual and a weight."""
        draw = functools.partial(self.me.integers, -2, 2)
        return (
            draw(self.me.world_size, tokens, self.hidden),
            draw(tokens, self.hidden),
            draw(self.hidden),
        )

    def sum(self, algorithm: Any, tokens: int) -> Case:
        x, _, _ = self._rows(tokens)
        yield
        total = self.tp.all_reduce(x[self.me.rank], algorithm=algorithm, pdl=True)
        self.tp.barrier(framework="torch")
        yield
        require_close(f"a {algorithm} sum", total, x.sum(0))

    def norm(self, tokens: int) -> Case:
        x, residual, weight = self._rows(tokens)
        yield
        normed, total = self.tp.all_reduce_rmsnorm(x[self.me.rank], residual, weight)
        yield
        require_close("a norm's residual", total, x.sum(0) + residual)
        require_close("a norm", normed, rms_norm(total, weight), _ROUNDING)

    def quantised_norm(self, tokens: int) -> Case:
        x, residual, weight = self._rows(tokens)
        yield
        to_fp8 = commd.Quantise("fp8_token")
        got, _ = self.tp.all_reduce_rmsnorm(x[self.me.rank], residual, weight, quantise=to_fp8)
        yield
        wanted = rms_norm(x.sum(0) + residual, weight)
        require_close("an FP8 norm", got.codes.float() * got.scales, wanted, _FP8_ROUNDING)

    def finalize(self, tokens: int) -> Case:
        x, residual, weight = self._rows(tokens)
        index = torch.arange(tokens, dtype=torch.int32, device=self.me.device)
        row_map = torch.stack([index, index.flip(0)], 1)
        yield
        _, total = self.tp.all_reduce_rmsnorm(
            commd.ExpertRows(x[self.me.rank], row_map), residual, weight
        )
        yield
        require_close("a sum of expert rows", total, (x + x.flip(1)).sum(0) + residual)

    def sandwich(self, tokens: int) -> Case:
        x, residual, weight = self._rows(tokens)
        yield
        normed, total = self.tp.all_reduce_sandwich(
            x[self.me.rank], residual, scales=(0.5, 2), next_norm=commd.Norm(weight)
        )
        yield
        require_close("a sandwich's residual", total, x.sum(0) / 2 + 2 * residual)
        require_close("a sandwich", normed, rms_norm(total, weight), _ROUNDING)

    def scatter_and_gather(self, tokens: int) -> Case:
        x, residual, _ = self._rows(tokens)
        counts = [len(part) for part in residual.tensor_split(self.me.world_size)]
        yield
        part = self.tp.reduce_scatter(x[self.me.rank], counts)
        whole = self.tp.all_gather(part, counts)
        _, total = self.tp.all_gather_sandwich(part, residual, counts)
        yield
        require_close("a scatter", part, x.sum(0).split(counts)[self.me.rank])
        require_close("a gather", whole, x.sum(0))
        require_close("a gather with a residual", total, x.sum(0) + residual)

    def _routed(self, tokens: int) -> tuple[Any, Any, Any]:
        """Every rank's tokens and their experts, and weights for this rank's."""
        tokens = max(tokens // 8, 1)
        weights = self.me.integers(1, 2, tokens, _TOP_K, dtype=torch.float32)
        return self._rows(tokens)[0], self.me.choices(tokens, self.experts, _TOP_K), weights

    def round_trip(self, layout: Any, tokens: int) -> Case:
        """Rank r's experts multiply by r % 3 + 1."""
        (x, ids, weights), rank = self._routed(tokens), self.me.rank
        by_expert = layout in ("grouped", "batched")
        yield
        got = self.ep.dispatch(x[rank], ids[rank], layout=layout, arena=layout == "flat")
        out = self.ep.combine(got.x.mul_(rank % 3 + 1), got.handle, weights if by_expert else None)
        yield
        owners = ids[rank] // _EXPERTS_EACH
        factors = ((owners % 3 + 1) * weights).sum(1)
        if not by_expert:
            factors = sum((owners == r).any(1) * (r % 3 + 1) for r in range(self.me.world_size))
        require_close(f"a {layout} round trip", out, x[rank] * factors[:, None])

    def fp8_dispatch_with_hook(self, tokens: int) -> Case:
        (x, ids, _), rank = self._routed(tokens), self.me.rank
        yield
        counts = self.ep.count_rows(ids[rank])
        got = self.ep.dispatch(x[rank], ids[rank], quantise="fp8_block", hook=True)
        assert got.hook is not None
        got.hook()
        yield
        wanted = x[(ids // _EXPERTS_EACH == rank).any(2)]
        rows = got.x[: counts.read().rows]
        values = rows.float() * got.scales[: len(rows)].repeat_interleave(128, 1)
        require_close("an FP8 dispatch", values, wanted, _FP8_ROUNDING)

    def balanced(self, tokens: int) -> Case:
        (x, ids, weights), rank = self._routed(tokens), self.me.rank
        assert self.weights is not None
        yield
        got = self.ep.dispatch(
            x[rank], ids[rank], weights, layout="balanced", prefetch=[self.weights]
        )
        slots = self.weights.slots[:, -1].clone()
        out = self.ep.combine(got.x, got.handle, "dispatched")
        yield
        require_close("a balanced round trip", out, x[rank] * weights.sum(1, keepdim=True))
        assert got.plan is not None
        lent = got.plan.slot_experts
        require_close("a prefetch", slots[lent >= 0], lent[lent >= 0])

    def router(self, tokens: int) -> Case:
        # Each token's logits differ, so that there are no ties.
        logits = self.me.choices(tokens, self.experts, self.experts)[0].float() / 8
        yield
        ids, weights = commd.route_softmax(logits, _TOP_K, normalise=False)
        yield
        wanted = logits.softmax(1).topk(_TOP_K)
        require_close("the router's experts", ids.sort().values, wanted.indices.sort().values)
        require_close(
            "the router's weights", weights.sort().values, wanted.values.sort().values, 1e-4
        )


class _Disturbance:
    """Delays that differ from rank to rank, and other work that competes for the GPU's memory."""

    def __init__(self, me: Rank) -> None:
        self._random, self._on_gpu = random.Random(me.rank), me.on_gpu
        if me.on_gpu:
            self._stream = torch.cuda.Stream()
            self._memory = torch.zeros(64 << 20, device=me.device)

    def __call__(self) -> None:
        seconds = 10 ** self._random.uniform(-6, -3) if self._random.random() < 0.5 else 0
        if not self._on_gpu:
            return time.sleep(seconds)
        with torch.cuda.stream(self._stream):
            self._memory.add_(1)
        torch.cuda._sleep(int(seconds * 1.5e9))


def run(me: Rank, launch: str, seconds: float) -> str:
    cases, disturb, shared = _Cases(me, launch), _Disturbance(me), random.Random(0)
    deadline, count = time.monotonic() + seconds, 0
    with cases.tp, cases.ep:
        while count == 0 or me.greatest(time.monotonic() - deadline) < 0:
            started = [make(round(cases.most_tokens ** shared.random())) for make in cases.all()]
            shared.shuffle(started)
            for case in started:
                next(case)
            for case in started:
                disturb()
                next(case)
            me.synchronize()
            cases.tp.check()
            cases.ep.check()
            for case in started:
                next(case, None)
            count += len(started)
        path = f"{cases.tp.launch} launch" + ("" if cases.weights else " over NCCL")
    return f"{count} cases on each rank match the reference, under {path}"
