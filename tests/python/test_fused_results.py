"""The quantisers, the sandwich norm, MoE finalize, gather and scatter give the right numbers."""

import itertools
import time

import pytest

from commd import Norm, Quantise
from fused_reference import Fused, assert_is_quantised
from moe_reference import assert_same
from pool import cases
from worker import EPS, assert_identical, torch

STATIC = Quantise("fp8_static", torch.tensor(0.011))
TOKEN = Quantise("fp8_token")
GROUP = Quantise("fp8_group")
NVFP4 = Quantise("nvfp4", torch.tensor([37.5]))
FORMATS = (STATIC, TOKEN, GROUP, NVFP4)

SANDWICH = Fused(sandwich=True, post_norm=True, scales=(0.41, 0.91))
FINALIZE = Fused(experts="mapped", shared=True)
EVERY_STAGE = SANDWICH.but(experts="mapped", shared=True, quantise=TOKEN, bias=1.0)
MAIN_CALLS = [
    *(Fused(quantise=how) for how in FORMATS),
    SANDWICH,
    FINALIZE,
    SANDWICH.but(experts="dense", top_k=2),
    EVERY_STAGE,
]

# Between them, these reach every shape of GPU kernel.
SHAPES = [
    {"tokens": 0, "hidden": 128},
    {"tokens": 1, "hidden": 7168},
    {"tokens": 18, "hidden": 4224, "options": {"algorithm": "one_shot"}},
    {"tokens": 5, "hidden": 1152, "options": {"algorithm": "two_shot", "pdl": True}},
    {"tokens": 13, "hidden": 1152, "options": {"algorithm": "one_shot", "sm_budget": 2}},
    {"tokens": 131, "hidden": 128, "options": {"algorithm": "two_shot", "sm_budget": 2}},
    {"tokens": 3, "hidden": 8320, "options": {"algorithm": "two_shot"}},
    {"tokens": 2, "hidden": 32768, "options": {"algorithm": "one_shot", "sm_budget": 1}},
]


def check_all(w, calls, place=None, **spec):
    with w.join(**spec) as tp:
        for call in calls:
            try:
                call.on(w, tp, place and place(tp)).check()
            except AssertionError as error:
                raise AssertionError(f"{call} in {tp.dtype}: {error}") from error


def every_stage_in_every_shape(w):
    check_all(w, [call.but(**shape) for call in MAIN_CALLS for shape in SHAPES])


def large_calls_in_the_arena(w):
    calls = [SANDWICH, Fused(quantise=GROUP), Fused(quantise=TOKEN), FINALIZE.but(top_k=1)]
    check_all(
        w,
        [call.but(tokens=514, hidden=4096) for call in calls],
        lambda tp: lambda tensor: tp.empty(tensor.shape, tensor.dtype).copy_(tensor),
        max_tokens=1024,
        hidden=4096,
        arena_bytes=64 << 20,
    )


def other_dtypes(w):
    for dtype, first in [("float16", 1), ("float32", 2)]:
        calls = [call.but(**shape) for call in MAIN_CALLS for shape in SHAPES[first::3]]
        check_all(w, calls, dtype=dtype)


def every_scale_layout_and_group_size(w):
    layouts = ("linear", "128x4", "8x4", "packed")
    calls = [
        Fused(tokens, 1152 + 16 * (how is NVFP4), quantise=how._replace(layout=layout))
        for how, layout, tokens in itertools.product((GROUP, NVFP4), layouts, (1, 129))
    ]
    for hidden, size in [(2880, 64), (2880, 96), (2048, 1024), (2304, 1), (1001, 7), (8200, 8200)]:
        how = GROUP._replace(group_size=size)
        calls += [Fused(3, hidden, quantise=how, options={"sm_budget": sms}) for sms in (0, 1)]
    check_all(w, [*calls, Fused(quantise=Quantise("nvfp4"))])


def each_sandwich_option(w):
    choices = itertools.product([False, True], [None, (0.5, -1.7)], [False, True], [0, 1])
    calls = [
        SANDWICH.but(post_norm=post, scales=scales, next_norm=last, options={"sm_budget": sms})
        for post, scales, last, sms in choices
    ]
    calls += [SANDWICH.but(weights=kind, bias=1.0) for kind in (None, "same", "wide")]
    calls += [Fused(bias=1.0), Fused(bias=1.0, weights="wide"), SANDWICH.but(residual=False)]
    check_all(w, calls)


def each_finalize_option(w):
    choices = itertools.product(["mapped", "dense"], [None, "same", "wide"], [1, 10, 70])
    calls = [
        Fused(7, experts=form, expert_weights=kind, top_k=top_k, shared=top_k == 10)
        for form, kind, top_k in choices
    ]
    check_all(w, [*calls, FINALIZE.but(quantise=NVFP4)])


def gathered_sandwiches(w):
    calls = [
        call.but(tokens=tokens, hidden=hidden, options={"sm_budget": sms})
        for call in (SANDWICH, SANDWICH.but(experts="dense"), EVERY_STAGE.but(quantise=GROUP))
        for tokens, hidden, sms in [([0], 128, 0), ([2, 0, 1], 7168, 0), ([1, 11], 1152, 2)]
    ]
    check_all(w, [*calls, SANDWICH.but(tokens=[3, 1], hidden=1001, experts="mapped")])


def operands_lie_anywhere(w):
    def shifted(tensor):
        room = torch.empty(tensor.numel() + 8, dtype=tensor.dtype, device=w.device)
        step = 4 if tensor.dtype == torch.uint8 else 1  # Tiled scales are written as words.
        return room[w.rank % 2 * step :][: tensor.numel()].view(tensor.shape).copy_(tensor)

    def in_arena(tp):
        if w.rank == 1:
            return lambda tensor: tensor.to(w.device)
        return lambda tensor: tp.empty(tensor.shape, tensor.dtype).copy_(tensor)

    calls = [call.but(**shape) for call in MAIN_CALLS for shape in SHAPES[3:5]]
    calls += [EVERY_STAGE.but(tokens=[2, 5])]
    check_all(w, calls, in_arena)
    check_all(w, calls, lambda tp: shifted)
    check_all(
        w, [call.but(hidden=1001) for call in (SANDWICH, EVERY_STAGE, Fused(quantise=STATIC))]
    )


def more_than_staging_holds(w):
    calls = [Fused(quantise=how) for how in (GROUP, NVFP4)] + [
        FINALIZE.but(experts="dense", top_k=2)
    ]
    calls = [call.but(tokens=133, hidden=4096) for call in calls]
    check_all(w, [*calls, EVERY_STAGE.but(tokens=[90, 3, 50], hidden=4096)], max_tokens=1)


def zeros_ties_and_saturation_quantise_as_defined(w):
    """A row of ones has the weight as its norm, so this chooses what the quantiser gets."""
    patterns = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]).bfloat16().repeat(2)
    ties[8:] *= -1
    x = torch.tensor([[1.0], [-1.0], [0.0], [-0.0]]).bfloat16() * (w.rank == 0)
    with w.join() as tp:
        for weight in (patterns, patterns[0x3C00:0x4080], ties.repeat(8)):
            rows = x.expand(-1, len(weight)).contiguous().to(w.device)
            for how in (*FORMATS, Quantise("nvfp4")):
                factor = None if how.factor is None else how.factor.to(w.device)
                placed = how._replace(factor=factor, keep_unquantised=True)
                got, _ = tp.all_reduce_rmsnorm(
                    rows, None, weight.to(w.device), EPS, quantise=placed
                )
                assert (got.unquantised[0].cpu() == weight).all()
                assert_is_quantised(got, got.unquantised, how)


def a_rows_bits_depend_on_nothing_else(w):
    with w.join() as tp:
        trial = SANDWICH.but(tokens=20, hidden=7168).on(w, tp)
        residual, post_weight, weight, _ = trial.operands
        stages = {"post_norm": Norm(post_weight), "next_norm": Norm(weight)}
        whole = tp.all_reduce_sandwich(trial.x, residual, **stages)[0].cpu()
        for tokens, algorithm, sms in itertools.product([1, 7], ["one_shot", "two_shot"], [0, 2]):
            options = {"algorithm": algorithm, "sm_budget": sms} | stages
            part = tp.all_reduce_sandwich(trial.x[:tokens], residual[:tokens], **options)[0]
            assert_same(part, whole[:tokens])
        plain = tp.all_reduce_rmsnorm(trial.x, residual, weight)[0].cpu()
        assert_same(tp.all_reduce_sandwich(trial.x, residual, next_norm=Norm(weight))[0], plain)
        how = TOKEN._replace(keep_unquantised=True)
        assert_same(tp.all_reduce_rmsnorm(trial.x, residual, weight, quantise=how)[0][2], plain)


def gathers_and_scatters(w):
    shapes = [([0], 8, 0), ([2], 64, 0), ([3, 0, 1], 1001, 0), ([1, 70, 33], 4096, 2), ([5], 1, 0)]
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        with w.join(dtype=dtype) as tp:
            for cycle, hidden, sms in shapes:
                counts = [cycle[rank % len(cycle)] for rank in range(w.world_size)]
                given = counts if len(cycle) > 1 else None
                random = torch.Generator().manual_seed(next(w.seeds))
                terms = torch.randn(w.world_size, sum(counts), hidden, generator=random).to(dtype)
                own = slice(sum(counts[: w.rank]), sum(counts[: w.rank + 1]))
                total, x = w.total(terms), terms[w.rank].to(w.device, copy=True)

                part = tp.reduce_scatter(x, given, sm_budget=sms)
                assert_identical(part, total[own])
                assert_identical(tp.all_gather(part, given, sm_budget=sms), total)
                tp.reduce_scatter(x, given, out=x[own], pdl=True)
                assert_identical(tp.all_gather(x[own], given, out=x, pdl=True), total)


def a_barrier_waits_for_the_last_rank(w):
    with w.join(dtype="float32") as tp:
        w.meet()
        time.sleep(0.2 * (w.rank == w.world_size - 1))
        arrived = time.monotonic()
        tp.barrier()
        w.sync()
        left = time.monotonic()
        words = torch.tensor([arrived], dtype=torch.float64).view(torch.uint8).float()
        arrivals = tp.all_gather(words[None].to(w.device)).cpu().byte().view(torch.float64)
        assert left >= arrivals.max()


def graphs_replay_on_new_data(w):
    with w.join() as tp:
        call = EVERY_STAGE.but(quantise=NVFP4)
        trial = call.on(w, tp)
        out, hidden = trial.run()
        part = tp.reduce_scatter(hidden, [3] + [0] * (w.world_size - 1))

        def step():
            trial.run(out=out, residual_out=hidden)
            tp.barrier()
            tp.reduce_scatter(hidden, [3] + [0] * (w.world_size - 1), out=part)

        replay = w.replayable(step)
        for _ in range(2):
            for old, new in zip(trial.x[:4], call.on(w, tp).x, strict=False):
                old.copy_(new)
            replay()
            expected, summed = trial.run()
            assert_same(out.codes, expected.codes.cpu())
            assert_same(out.scales, expected.scales.cpu())
            assert_identical(part, w.total([summed.cpu()] * w.world_size)[: len(part)])


EVERYTHING = [
    every_stage_in_every_shape,
    large_calls_in_the_arena,
    other_dtypes,
    every_scale_layout_and_group_size,
    each_sandwich_option,
    each_finalize_option,
    gathered_sandwiches,
    operands_lie_anywhere,
    more_than_staging_holds,
    zeros_ties_and_saturation_quantise_as_defined,
    a_rows_bits_depend_on_nothing_else,
    gathers_and_scatters,
    a_barrier_waits_for_the_last_rank,
    graphs_replay_on_new_data,
]


@cases(EVERYTHING)
def test_three_ranks_get_every_stage_right(pool, kind, launch, scenario):
    pool.run(scenario, kind, launch, 3)


@cases([every_stage_in_every_shape, gathered_sandwiches, gathers_and_scatters], ["mps"])
@pytest.mark.parametrize("world_size", [1, 2, 8])
def test_other_rank_counts_get_every_shape_right(pool, kind, world_size, scenario):
    pool.run(scenario, kind, "inline", world_size)
