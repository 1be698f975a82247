"""Dispatch and combine give the reference's bits, on each backend and in each launch mode."""

import itertools
import weakref

import pytest

import commd
from moe_reference import LAYOUTS, Traffic, assert_same, quantised, quantised_by_expert, torch
from pool import cases


def every_layout_and_routing(worker):
    with worker.join_moe() as ep:
        for layout, routing in itertools.product(LAYOUTS, ("distinct", "messy", "one_expert")):
            for tokens in ([16, 0, 5], 1):
                Traffic(worker, ep, tokens, routing=routing).round_trip(layout=layout)
        for layout in LAYOUTS:
            Traffic(worker, ep, 0).round_trip(layout=layout)
            Traffic(worker, ep, [3, 7], ids=torch.int32).round_trip(
                layout=layout, max_tokens=7, alignment=8
            )
            Traffic(worker, ep, [9, 16], routing="messy").round_trip(
                layout=layout, arena=True, sm_budget=2
            )
        # Some ranks' rows are read in place, and others' are staged.
        Traffic(worker, ep, 16).round_trip(arena=worker.rank % 2 == 0)


def any_shape(worker):
    shapes = [(2880, 896, 32), (3584, 7, 1), (1, 1, 1), (33, 2048, 6), (1030, 160, 13)]
    dtypes = itertools.cycle([torch.bfloat16, torch.float16, torch.float32])
    for hidden, experts, top_k in shapes:
        with worker.join_moe(
            max_tokens=5, hidden=hidden, num_experts=experts, top_k=top_k, dtype="float32"
        ) as ep:
            # With one block, a warp places several tokens at once.
            for layout, sm_budget in itertools.product(("flat", "grouped"), (0, 1)):
                Traffic(worker, ep, [5, 3], dtype=next(dtypes), routing="messy").round_trip(
                    layout=layout, rows="exact", sm_budget=sm_budget
                )


def calls_larger_than_the_ring(worker):
    for hidden, tokens in [(7168, [200, 23, 170]), (8, [2100, 1500])]:
        with worker.join_moe(
            max_tokens=tokens[0],
            hidden=hidden,
            num_experts=6,
            top_k=2,
            role="prefill",
            arena_bytes=None,
        ) as ep:
            for options in ({}, {"arena": True}, {"layout": "grouped", "rows": "exact"}):
                Traffic(worker, ep, tokens).round_trip(sm_budget=2, **options)
            traffic = Traffic(worker, ep, tokens)
            got = traffic.dispatch(hook=True, sm_budget=2)
            got.hook()
            combined, hook = ep.combine(
                traffic.run_experts(got), got.handle, hook=True, sm_budget=2
            )
            hook()
            traffic.check_dispatch(got)
            traffic.check_combine(combined, got.handle)


def weights_and_biases(worker):
    with worker.join_moe() as ep:
        for layout in LAYOUTS:
            traffic = Traffic(worker, ep, [11, 4], routing="messy")
            got = traffic.dispatch(layout=layout)
            rows = traffic.run_experts(got)
            biases = [traffic.own(traffic.draw(ep.hidden, torch.bfloat16)) for _ in range(2)]
            others = traffic.own(traffic.draw(ep.top_k, torch.float32))
            traffic.check_combine(
                ep.combine(rows, got.handle, bias=biases), got.handle, None, biases
            )
            combined = ep.combine(rows, got.handle, "dispatched", bias=biases[0])
            traffic.check_combine(combined, got.handle, traffic.weights.cpu(), biases[:1])
            assert ep.combine(rows, got.handle, others, out=combined) is combined
            traffic.check_combine(combined, got.handle, others.cpu())


def wire_formats(worker):
    kinds = [(kind, None) for kind in ("fp8_block", "fp8_block_pow2", "fp8_block_ue8m0", "mxfp8")]
    kinds += [
        (kind, factor) for kind in ("fp8_token", "fp8_tensor", "nvfp4") for factor in (None, 3.0)
    ]
    shapes = [(2880, torch.bfloat16, "batched"), (203, torch.float16, "flat")]
    with worker.join_moe(hidden=2880) as ep:
        for (kind, factor), (hidden, dtype, layout) in itertools.product(kinds, shapes):
            traffic = Traffic(worker, ep, [9, 0, 2], hidden, dtype=dtype)
            traffic.all_x[0][0, :128] = 0
            traffic.all_x[0][1] *= 1e-5
            traffic.all_x[0][2] = (torch.arange(hidden) % 49 - 24) / 4  # Every tie of E2M1.
            codes, scales = zip(*(quantised(x, kind, factor) for x in traffic.all_x), strict=True)
            factors = None if factor is None else torch.tensor([factor], device=worker.device)
            by_column = layout == "batched" and scales[0].itemsize == 4
            got = ep.dispatch(
                traffic.own(traffic.all_x),
                traffic.ids,
                layout=layout,
                quantise=kind,
                factors=factors,
                column_major_scales=by_column,
            )
            traffic.check_plane(got, got.x, codes)
            traffic.check_plane(got, got.scales, scales)
            assert not by_column or got.scales.stride(1) == 1

        for kind, (hidden, dtype, _) in itertools.product(
            ("fp8_by_expert", "int8_by_expert"), shapes
        ):
            traffic = Traffic(worker, ep, [9, 2], hidden, dtype=dtype, routing="messy")
            factors = torch.linspace(0.01, 0.2, ep.num_experts)
            got = traffic.dispatch(
                layout="grouped", quantise=kind, factors=factors.to(worker.device)
            )
            received = got.x.cpu()
            for row, (source, token, choices) in traffic.rows(worker.rank, got.handle).items():
                factor = factors[traffic.all_ids[source][token, choices[0]]]
                assert_same(
                    received[row], quantised_by_expert(traffic.all_x[source][token], kind, factor)
                )


def a_nan_is_not_quantised_away(worker):
    with worker.join_moe() as ep:
        traffic = Traffic(worker, ep, 1, routing="one_expert")
        traffic.x[0, 5] = torch.nan
        for kind in ("fp8_block", "fp8_block_pow2", "fp8_token", "fp8_tensor"):
            got = traffic.dispatch(quantise=kind)
            rows = int(got.handle.rows)
            assert (got.x[:rows, 5].float() * got.scales[:rows, 0]).isnan().all()
            assert rows == (worker.world_size if ep.num_experts - 1 in ep.local_experts else 0)


def padding_does_not_touch_the_scale_of_real_rows(worker):
    with worker.join_moe() as ep:
        traffic = Traffic(worker, ep, 6, routing="one_expert")
        traffic.ids[4:] = -1
        codes, scales = zip(*(quantised(x[:4], "fp8_tensor") for x in traffic.all_x), strict=True)
        for padding in (torch.nan, torch.inf, 3e38):
            traffic.x[4:] = padding
            got = traffic.dispatch(quantise="fp8_tensor")
            if ep.num_experts - 1 in ep.local_experts:
                assert_same(got.x[: 4 * len(codes)].cpu(), torch.cat(codes))
                assert_same(got.scales[: 4 * len(codes)].cpu(), torch.cat(scales))


def opaque_payloads_pass_through(worker):
    with worker.join_moe() as ep:
        for layout in LAYOUTS:
            traffic = Traffic(worker, ep, [6, 13], 131, dtype=torch.float8_e4m3fn)
            scales = traffic.draw(3, torch.float32)
            extras = [
                traffic.draw(width, dtype)
                for width, dtype in [(1, torch.int64), (7, torch.int8), (300, torch.float16)]
            ]
            extras[0] = [tensor[:, 0] for tensor in extras[0]]
            strided = traffic.own(scales).T.contiguous().T
            got = traffic.dispatch(
                layout=layout,
                scales=strided,
                extras=[traffic.own(e) for e in extras],
                column_major_scales=layout != "flat",
                arena=layout == "grouped",
            )
            traffic.check_dispatch(got)
            for received, sent in zip([got.scales, *got.extras], [scales, *extras], strict=True):
                traffic.check_plane(got, received, sent)

        traffic = Traffic(worker, ep, 6)
        scales = traffic.draw(3, torch.float32)
        x, ids, own = (t.view(2, 3, -1) for t in (traffic.x, traffic.ids, traffic.own(scales)))
        got, flat = ep.dispatch(x, ids, scales=own, extras=[own]), traffic.dispatch()
        traffic.check_dispatch(flat)
        for received in (got.scales, *got.extras):
            traffic.check_plane(flat, received, scales)


def counts_and_exact_sizes(worker):
    with worker.join_moe() as ep:
        traffic = Traffic(worker, ep, [16, 5], routing="messy")
        sent = ep.count_tokens(traffic.ids)
        chosen = [set(ids) for ids in traffic.ids.tolist()]
        in_rank = [[bool(ids & set(owned)) for owned in traffic.owned] for ids in chosen]
        assert sent.in_rank.tolist() == in_rank
        assert sent.per_rank.tolist() == [sum(column) for column in zip(*in_rank, strict=True)]
        assert sent.per_expert.tolist() == [
            sum(e in ids for ids in chosen) for e in range(ep.num_experts)
        ]
        assert ep.local_experts == traffic.owned[worker.rank]
        for layout in ("flat", "grouped"):
            traffic.check_counts(ep.count_rows(traffic.ids, layout=layout, alignment=4), layout, 4)
            got = traffic.round_trip(layout=layout, alignment=4, rows="exact")
            assert [len(got.x)] == got.handle.rows.tolist()


def placement_tables(worker):
    with worker.join_moe() as ep:
        table = commd.round_robin_placement(ep.num_experts, worker.world_size)
        mine = range(worker.rank, ep.num_experts, worker.world_size)
        assert [table[expert] for expert in mine] == list(ep.local_experts)
        placement = torch.tensor(table, dtype=torch.int32)
        traffic = Traffic(worker, ep, 12, routing="messy")
        traffic.all_ids = [
            torch.where(ids < 0, -1, placement[ids].long()) for ids in traffic.all_ids
        ]
        traffic.round_trip(placement=placement.to(worker.device))


def handles_are_reused_and_hooks_overlap(worker):
    with worker.join_moe() as ep:
        first, second = (Traffic(worker, ep, [16, 3], routing="messy") for _ in range(2))
        one = first.dispatch(layout="batched", hook=True)
        two = second.dispatch(hook=True, quantise="fp8_tensor")  # This runs the first hook.
        one.hook()
        two.hook()
        routed = zip(second.all_x, second.all_ids, strict=True)
        sent = [x * (ids >= 0).any(1, keepdim=True) for x, ids in routed]
        second.check_plane(two, two.x, [quantised(x, "fp8_tensor")[0] for x in sent])
        two = ep.dispatch(second.x, None, second.weights, handle=two.handle)
        late, _ = ep.combine(second.run_experts(two), two.handle, hook=True)
        early, hook = ep.combine(first.run_experts(one), one.handle, first.weights, hook=True)
        hook()
        first.check_dispatch(one)
        second.check_dispatch(two)
        first.check_combine(early, one.handle, first.weights.cpu())
        second.check_combine(late, two.handle)
        new = first.draw(40, torch.float32)
        again = ep.dispatch(first.own(new), handle=one.handle)
        first.check_plane(again, again.x, new)
        new = first.draw(40, torch.float32)
        ep.dispatch(first.own(new), handle=again.handle, out=again)
        first.check_plane(again, again.x, new)


def a_hook_keeps_the_inputs_that_its_caller_drops(worker):
    with worker.join_moe() as ep:
        traffic = Traffic(worker, ep, 16)
        inputs = [tensor.clone() for tensor in (traffic.x, traffic.ids, traffic.weights)]
        got, held = ep.dispatch(*inputs, hook=True), [weakref.ref(tensor) for tensor in inputs]
        del inputs
        assert all(tensor() is not None for tensor in held)
        got.hook()
        traffic.check_dispatch(got)


def a_hook_orders_its_stream_though_another_ran_it(worker):
    if not worker.on_gpu:
        return
    with worker.join_moe() as ep:
        traffic, other = Traffic(worker, ep, 16), torch.cuda.Stream()
        results = [traffic.dispatch() for _ in range(2)]
        expected = results[0].handle.rows.tolist()
        results[0].handle.rows.zero_()
        worker.sync()
        first = traffic.dispatch(out=results[0], hook=True)
        with torch.cuda.stream(other):
            torch.cuda._sleep(100_000_000)
            traffic.dispatch(out=results[1])
        first.hook()
        assert first.handle.rows.tolist() == expected


def graphs_follow_new_routing(worker):
    with worker.join_moe() as ep:
        for layout, hook in itertools.product(("flat", "batched"), (False, True)):
            fixed = Traffic(worker, ep, [16, 7])
            got = fixed.dispatch(layout=layout, arena=hook)
            combined = torch.empty_like(fixed.x)

            def step(fixed=fixed, got=got, combined=combined, hook=hook):
                fixed.dispatch(out=got, hook=hook, pdl=True)
                if hook:
                    got.hook()
                ep.combine(fixed.run_experts(got), got.handle, "dispatched", out=combined, pdl=True)

            step()
            replay = worker.replayable(step)
            for routing in ("messy", "one_expert", "distinct"):
                traffic = Traffic(worker, ep, [16, 7], routing=routing)
                for name in ("x", "ids", "weights"):
                    getattr(fixed, name).copy_(getattr(traffic, name))
                replay()
                traffic.check_dispatch(got)
                traffic.check_combine(combined, got.handle, traffic.weights.cpu())


EVERYTHING = [
    every_layout_and_routing,
    any_shape,
    calls_larger_than_the_ring,
    weights_and_biases,
    wire_formats,
    a_nan_is_not_quantised_away,
    padding_does_not_touch_the_scale_of_real_rows,
    opaque_payloads_pass_through,
    counts_and_exact_sizes,
    placement_tables,
    handles_are_reused_and_hooks_overlap,
    a_hook_keeps_the_inputs_that_its_caller_drops,
    a_hook_orders_its_stream_though_another_ran_it,
    graphs_follow_new_routing,
]


@cases(EVERYTHING)
def test_three_ranks(pool, kind, launch, scenario):
    pool.run(scenario, kind, launch, 3)


@cases([every_layout_and_routing, calls_larger_than_the_ring])
@pytest.mark.parametrize(
    ("world_size", "launch"), [(1, "inline"), (1, "daemon"), (8, "inline"), (16, "inline")]
)
def test_other_rank_counts(pool, kind, launch, world_size, scenario):
    if world_size > 1 and kind != "mps":
        pytest.skip("too many processes to take turns; the kernels' tests have these")
    pool.run(scenario, kind, launch, world_size)
