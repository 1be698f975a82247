"""Bad MoE calls give an error that says why, poison their outputs, and pass after a reset."""

import contextlib
import functools

import pytest

import commd
from daemon import commctl, wait_until
from moe_reference import Traffic, torch
from pool import cases


@contextlib.contextmanager
def checked(worker, ep, await_fault=False):
    """A rank's own part may succeed before another's fails."""
    yield
    worker.sync()
    wait_until(ep.check) if await_fault else ep.check()


@contextlib.contextmanager
def fails(worker, ep, error, message):
    worker.meet()
    with pytest.raises(error, match=message), checked(worker, ep, True):
        yield
    worker.meet()
    ep.reset()
    Traffic(worker, ep, 4).round_trip()


def assert_poisoned(got):
    assert got.x.isnan().all()
    assert (got.topk_idx == -1).all()
    assert not got.handle.expert_rows.any()
    assert got.handle.rows.tolist() == [0]


def bad_ids(worker, ep):
    for bad, hook in [(10, False), (-2, True), (2**32 + 1, False)]:
        traffic = Traffic(worker, ep, 9)
        got = traffic.round_trip()
        if worker.rank == 1:
            traffic.ids[7, 1] = bad
        with fails(
            worker, ep, commd.InvalidArgumentError, f"token 7 of rank 1 .* expert id {bad},"
        ):
            traffic.dispatch(out=got, hook=hook)
            if hook:
                got.hook()
        if worker.rank == 1:  # The other may have heard of it before its own call.
            assert_poisoned(got)
    with fails(worker, ep, commd.InvalidArgumentError, "stale: its dispatch failed"):
        ep.combine(got.x, got.handle)

    ids = torch.tensor([[0, 1, 2], [3, 9, 4]], device=worker.device)
    got = ep.dispatch(traffic.x[:2], ids, layout="grouped")
    with fails(
        worker, ep, commd.InvalidArgumentError, "expert id 8 for token 1, where its dispatch"
    ):
        other = ids.masked_fill((ids == 9) & (worker.rank == 1), 8)
        ep.combine(got.x, got.handle, ids.float(), topk_idx=other)

    ids = torch.tensor([[0, 1, 2], [3, 10, 4]], device=worker.device)
    with fails(worker, ep, commd.InvalidArgumentError, "count_tokens failed: token 1 .* id 10,"):
        ep.count_tokens(ids)
    with fails(worker, ep, commd.InvalidArgumentError, "expert id 3, .* placement table"):
        ep.dispatch(traffic.x[:2], ids % 4, placement=ids[0].int())


def too_many_tokens(worker, ep):
    traffic = Traffic(worker, ep, 17)
    with pytest.raises(
        commd.InvalidArgumentError,
        match=r"17 tokens exceeds its capacity of 16; .*`commctl resize ep --max-tokens 17`",
    ):
        traffic.dispatch()
    with fails(
        worker,
        ep,
        commd.InvalidArgumentError,
        "rank 1 .* sent 9 tokens to a rank that called with max_tokens 4",
    ):
        Traffic(worker, ep, [4, 9]).dispatch(max_tokens=[4, 9][worker.rank])
    with fails(
        worker,
        ep,
        commd.InvalidArgumentError,
        "rank 1 .* received 18 rows, but its outputs have 17",
    ):
        Traffic(worker, ep, 9, routing="one_expert").dispatch(rows=17)


def stale_handles(worker, ep):
    traffic = Traffic(worker, ep, 5)
    results = [traffic.dispatch() for _ in range(2)]
    out = torch.zeros_like(traffic.x)
    with fails(worker, ep, commd.InvalidArgumentError, "handles of different dispatches"):
        ep.combine(results[0].x, results[worker.rank].handle, out=out)
    assert out.isnan().all()

    # Each is its generation's third operation.
    twins = []
    for _ in range(2):
        with fails(worker, ep, commd.MismatchError, "disagree"):
            traffic.dispatch(layout=("flat", "grouped")[worker.rank])
        twins.append(Traffic(worker, ep, 5).round_trip())
    with fails(worker, ep, commd.InvalidArgumentError, "handles of different dispatches"):
        ep.combine(twins[0].x, twins[worker.rank].handle)

    old = results[0].handle
    traffic.dispatch(out=results[0])
    with pytest.raises(commd.InvalidArgumentError, match="stale: a later dispatch"):
        ep.combine(results[0].x, old)


def ranks_that_disagree(worker, ep):
    traffic = Traffic(worker, ep, 5)
    got = traffic.round_trip()
    differences = [
        (
            {"layout": "grouped"},
            "flat dispatch .* grouped dispatch|grouped dispatch .* flat dispatch",
        ),
        ({"quantise": "mxfp8"}, "as mxfp8"),
        ({"extras": [traffic.weights]}, "scales or extras of different widths"),
    ]
    for options, message in differences:
        with fails(worker, ep, commd.MismatchError, message):
            traffic.dispatch(**options if worker.rank else {"out": got})
    if worker.rank == 0:
        assert_poisoned(got)
    e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
    side = traffic.weights.view((torch.float32, torch.int32)[worker.rank])
    for x, options in [
        (traffic.x.to((e4m3, e5m2)[worker.rank]), {}),
        (traffic.x.to(e4m3), {"scales": side}),
        (traffic.x, {"extras": [side]}),
    ]:
        with fails(worker, ep, commd.MismatchError, "different widths or dtypes"):
            ep.dispatch(x, traffic.ids, **options)
    with fails(worker, ep, commd.MismatchError, "with weights"):
        ep.dispatch(traffic.x, traffic.ids, traffic.weights if worker.rank else None)
    with fails(worker, ep, (TypeError, commd.MismatchError), "quantize|refused for bad arguments"):
        traffic.dispatch(**{"quantize": "mxfp8"} if worker.rank else {})
    got = traffic.round_trip()
    with fails(worker, ep, commd.MismatchError, "flat combine"):
        traffic.dispatch() if worker.rank else ep.combine(got.x, got.handle)
    with fails(
        worker, ep, commd.Error, "x has 4 tokens, but topk_idx has 5|refused for bad arguments"
    ):
        ep.dispatch(traffic.x[: 5 - worker.rank], traffic.ids)


def bad_arguments(worker, ep):
    traffic = Traffic(worker, ep, 5)
    x, ids, weights = traffic.x, traffic.ids, traffic.weights
    got = ep.dispatch(x, ids)
    wide = torch.zeros(16, 32768, device=worker.device)
    calls = {
        "either topk_idx or a handle": lambda: ep.dispatch(x),
        "topk_idx is float32, but must be int32 or int64": lambda: ep.dispatch(x, weights),
        "topk_weights is 5 x 2, but must be 5 x 3": lambda: ep.dispatch(
            x, ids, weights[:, :2].clone()
        ),
        "layout 'wide' is not one of": lambda: ep.dispatch(x, ids, layout="wide"),
        "fp8_block takes bfloat16 or float16": lambda: ep.dispatch(
            x.float(), ids, quantise="fp8_block"
        ),
        "needs the batched or grouped layout": lambda: ep.dispatch(
            x, ids, quantise="int8_by_expert"
        ),
        "factors is missing": lambda: ep.dispatch(
            x, ids, layout="grouped", quantise="fp8_by_expert"
        ),
        "mxfp8 takes no factors": lambda: ep.dispatch(
            x, ids, quantise="mxfp8", factors=weights[0, :1]
        ),
        "column-major scales must be": lambda: ep.dispatch(x, ids, column_major_scales=True),
        "the number of extras 5": lambda: ep.dispatch(x, ids, extras=[weights] * 5),
        "batched layout has 160 rows": lambda: ep.dispatch(x, ids, layout="batched", rows=5),
        "out.x overlaps x": lambda: ep.dispatch(got.x[:5], ids, out=got),
        "out.x is .*bfloat16.*gives .*float16": lambda: ep.dispatch(x.half(), ids, out=got),
        "out.sources is None": lambda: ep.dispatch(x, ids, out=got, sources=True),
        "out.topk_weights is None": lambda: ep.dispatch(x, ids, weights, out=got),
        "out is not in it": lambda: ep.dispatch(x, ids, out=got, arena=True),
        "handle has layout='flat', not 'batched'": lambda: ep.dispatch(
            x, handle=got.handle, layout="batched"
        ),
        "handle has rows=32, not 'exact'": lambda: ep.dispatch(x, handle=got.handle, rows="exact"),
        "extras is not a list": lambda: ep.dispatch(x, ids, extras=weights),
        "its dispatch gave": lambda: ep.combine(got.x.view(4, 8, 256), got.handle),
        "of a slot that has": lambda: ep.dispatch(wide, ids[:1].repeat(16, 1)),
        "x is 5 x 256, but must be 32 x 256": lambda: ep.combine(x, got.handle),
        "for combine to sum it": lambda: ep.combine(got.topk_idx, got.handle),
        "handle is a Dispatched": lambda: ep.combine(got.x, got),
        "dispatch had no topk_weights": lambda: ep.combine(got.x, got.handle, "dispatched"),
        "bias is float32, but must be bfloat16": lambda: ep.combine(
            got.x, got.handle, bias=x.float()
        ),
    }
    for message, call in calls.items():
        with pytest.raises(
            commd.InvalidArgumentError, match=f'^buffer "ep": (?!buffer).*{message}'
        ):
            call()
    traffic.round_trip()


def a_missing_rank_meets_the_deadline(worker, ep):
    traffic = Traffic(worker, ep, 5)
    got = traffic.round_trip(arena=True)
    out = torch.zeros_like(traffic.x)
    ep.set_timeout(0.3)
    if worker.rank == 0:
        with (
            pytest.raises(commd.DeadlineError, match=r"combine #\d+ timed out .* rank 1"),
            checked(worker, ep),
        ):
            ep.combine(got.x, got.handle, out=out)
        assert out.isnan().all()
    ep.set_timeout(60)
    worker.meet()
    ep.reset()


def a_scribbled_handle_stays_in_bounds(worker, ep):
    random = torch.Generator().manual_seed(worker.rank)
    for trial in range(12):
        traffic = Traffic(worker, ep, 16)
        got = traffic.dispatch(layout=("flat", "batched")[trial % 2], arena=trial % 4 == 0)
        words = got.handle._words[2 if trial < 4 else 60 :]
        noise = torch.randint(-(2**31), 2**31, words.shape, generator=random) >> 3 * trial % 31
        words.copy_(noise)
        worker.sync()
        worker.meet()
        padded = torch.zeros(18, 256, dtype=torch.bfloat16, device=worker.device)
        with contextlib.suppress(commd.InvalidArgumentError), checked(worker, ep):
            ep.combine(
                got.x, got.handle, "dispatched" if trial % 3 == 1 else None, out=padded[1:-1]
            )
        worker.meet()
        ep.reset()
        assert not padded[[0, -1]].any()
    Traffic(worker, ep, 16).round_trip()


def a_graph_without_its_hook_fails(worker, ep):
    if not worker.on_gpu:
        return
    traffic = Traffic(worker, ep, 5)
    got = traffic.round_trip()
    replay = worker.replayable(lambda: traffic.dispatch(out=got, hook=True))
    with fails(worker, ep, commd.ConflictError, "did not alternate|overlapped"):
        replay()
        replay()


def a_reset_cuts_off_a_hook(worker, ep):
    got = Traffic(worker, ep, 5).dispatch(hook=True)
    worker.sync()
    worker.meet()
    if worker.rank == 0:
        with contextlib.suppress(commd.InvalidArgumentError):
            ep.count_tokens(torch.tensor([[99]], device=worker.device))
        worker.sync()
        assert commctl("reset", "ep").returncode == 0
    worker.meet()
    with pytest.raises(commd.AbortedError, match="reset between a call and its hook"):
        got.hook()
    assert_poisoned(got)
    ep.reset()
    Traffic(worker, ep, 5).round_trip()


def with_buffer(scenario, worker):
    with worker.join_moe() as ep:
        scenario(worker, ep)


@cases(
    [
        bad_ids,
        too_many_tokens,
        stale_handles,
        ranks_that_disagree,
        bad_arguments,
        a_missing_rank_meets_the_deadline,
        a_scribbled_handle_stays_in_bounds,
        a_graph_without_its_hook_fails,
        a_reset_cuts_off_a_hook,
    ]
)
def test_faults(pool, kind, launch, scenario):
    pool.run(functools.partial(with_buffer, scenario), kind, launch, 2)
