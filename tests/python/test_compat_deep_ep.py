"""DeepEP's calls, as its users make them."""

import itertools
import os
import threading

import pytest

import commd
from backends import FAST_KINDS
from commd.compat import deep_ep
from daemon import shared_bytes, wait_until
from exact_tokens import EXPERTS, Tokens, check_batched
from moe_reference import assert_same
from pool import cases, run_group
from worker import torch


def dispatch(buffer, t, x=None, **options):
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(t.ids, t.experts)
    given = {"num_tokens_per_rank": per_rank, "num_tokens_per_expert": per_expert}
    given |= {"is_token_in_rank": in_rank, "topk_idx": t.ids, "topk_weights": t.weights}
    return buffer.dispatch(t.x if x is None else x, **given | options)


def high_throughput(w):
    buffer = deep_ep.Buffer(w.group, 2 << 30)
    assert (buffer.rank, buffer.group_size, buffer.num_nvl_bytes) == (w.rank, 3, 2 << 30)
    # Only one rank needs more room, and then another, and then rows widen.
    for tokens, hidden, later in [
        ([5, 0, 9], 64, False),
        ([3, 700, 1], 64, True),
        ([2, 4, 1500], 2048, True),
        (0, 64, False),
    ]:
        t = Tokens(w, tokens, hidden)
        (run,) = t.received()
        layout = buffer.get_dispatch_layout(t.ids, EXPERTS, async_finish=later)
        with layout[4]:
            assert (layout[4].event is not None) == later
        assert_same(layout[3], t.in_rank())
        assert layout[0].tolist() == t.in_rank().sum(0).tolist()
        assert layout[1] is None
        assert_same(layout[2], t.ids.cpu().flatten().add(1).bincount(minlength=13)[1:].int())

        options = {"async_finish": later, "previous_event": buffer.capture()}
        config = deep_ep.Buffer.get_dispatch_config(3)
        x, ids, weights, counts, handle, event = dispatch(
            buffer, t, expert_alignment=4, config=config, **options
        )
        event.current_stream_wait()
        assert_same(x, t.rows_of(run))
        assert_same(ids, t.local_ids(run))
        assert_same(weights, t.rows_of(run, t.all_weights) * (ids.cpu() >= 0))
        assert counts == [-(-len(rows) // 4) * 4 for rows in t.received("grouped")]
        prefix, _, _, tokens_there, in_rank, _ = handle
        ends = [sum(source <= rank for source, _, _ in run) for rank in range(3)]
        assert prefix[:, w.rank].tolist() == ends
        assert tokens_there.tolist() == [token for _, token, _ in run]
        assert_same(in_rank, t.in_rank())

        again = buffer.dispatch(-t.x, handle=tuple(handle))
        assert again[1:5] == (None,) * 4
        assert_same(again[0], -t.rows_of(run))
        options["previous_event"] = None
        y, summed, event = buffer.combine(x, handle, weights, bias=(t.x, t.x), **options)
        event.current_stream_wait()
        t.assert_summed(y, t.in_rank().sum(-1) + 2)
        assert_same(summed, (t.weights * (t.ids >= 0)).cpu())


def scales_worst_case_rows_and_routing_by_rank(w):
    buffer, t = deep_ep.Buffer(w.group), Tokens(w, [6, 9, 4])
    (run,) = t.received()
    scales = t.draw(4, torch.float32)
    pair = t.x.to(torch.float8_e4m3fn), t.own(scales).T.contiguous().T
    (codes, got_scales), *_ = dispatch(buffer, t, pair)
    assert_same(codes, t.rows_of(run).to(torch.float8_e4m3fn))
    assert_same(got_scales, t.rows_of(run, scales))

    x, ids, weights, counts, *_ = dispatch(buffer, t, topk_idx=None, topk_weights=None)
    assert (ids, weights) == (None, None)
    assert counts == [len(rows) for rows in t.received("grouped")]
    assert_same(x, t.rows_of(run))

    results = []

    def step():
        x, ids, _, counts, handle, event = dispatch(
            buffer, t, num_worst_tokens=30, async_finish=True
        )
        event.current_stream_wait()
        results[:] = ids, counts, buffer.combine(x, handle)[0]

    step()
    replay = w.replayable(step)
    new = Tokens(w, [6, 9, 4])
    t.x.copy_(new.x), t.ids.copy_(new.ids)
    replay()
    (run,) = new.received()
    assert_same(results[0], torch.cat([new.local_ids(run), torch.full((30 - len(run), 3), -1)]))
    assert results[1] == []
    new.assert_summed(results[2], new.in_rank().sum(-1))


def low_latency(w):
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(8, 512, 3, EXPERTS)
    buffer = deep_ep.Buffer(w.group, 0, hint, low_latency_mode=True)
    buffer.clean_low_latency_buffer(8, 512, EXPERTS)
    statistics = torch.zeros(4, dtype=torch.int32, device=w.device)
    for (fp8, rounded, packed), mode in itertools.product(
        [(False, False, False), (True, False, False), (True, True, False), (True, True, True)],
        [{}, {"return_recv_hook": True}, {"async_finish": True}],
    ):
        t, before = Tokens(w, [8, 0, 5]), statistics.clone()
        x, counts, handle, event, hook = buffer.low_latency_dispatch(
            t.x, t.ids, 8, EXPERTS, statistics, None, fp8, rounded, packed, **mode
        )
        hook() if "return_recv_hook" in mode else event.current_stream_wait()
        if fp8:
            x, scales = x
            words = 1 if packed else 4
            assert (x.dtype, scales.shape) == (torch.float8_e4m3fn, (4, 24, words))
            assert scales.stride()[:2] == (24 * words, 1)
            assert packed or scales.stride(2) == 24
            if packed:
                scales = (scales.flatten().view(torch.uint8).view(4, 24, 4).float() - 127).exp2()
            x = (x.float() * scales.repeat_interleave(128, -1)).round().bfloat16()
        runs = check_batched(t, x, counts)
        assert torch.equal(statistics - before, counts)
        tokens_there, ranges, *sizes = handle
        assert (sizes, ranges.dtype) == ([8, 512, EXPERTS], torch.int64)
        for expert, run in enumerate(runs):
            assert tokens_there[expert, : len(run)].tolist() == [token for _, token, _ in run]
            sources = [source for source, _, _ in run]
            wanted = [
                sum(s < rank for s in sources) << 32 | sources.count(rank) for rank in range(3)
            ]
            assert ranges[expert].tolist() == wanted

        ids, out = t.ids, torch.empty_like(t.x)
        ids[:, 1] = -1
        for expert, run in enumerate(runs):
            x[expert, [row for row, (_, _, choices) in enumerate(run) if choices == [1]]] = (
                torch.nan
            )
        if packed:
            buffer.get_next_low_latency_combine_buffer(handle).copy_(x)
            x = torch.zeros_like(x)
        y, event, hook = buffer.low_latency_combine(
            x, ids, t.weights, handle, zero_copy=packed, out=out, **mode
        )
        hook() if "return_recv_hook" in mode else event.current_stream_wait()
        assert y is out
        t.assert_summed(y, t.weight_sums(ids))


def results_stay_for_as_long_as_they_are_held(w):
    buffer, steps = deep_ep.Buffer(w.group), [Tokens(w, [40, 3, 17], 2048) for _ in range(5)]

    def dispatch(t):
        return buffer.low_latency_dispatch(t.x, t.ids, 40, EXPERTS, use_fp8=False)[:3]

    addresses = [dispatch(t)[0].data_ptr() for t in steps]
    with torch.inference_mode():
        # Only views of them are kept.
        held = [(x[:], *rest) for x, *rest in map(dispatch, steps)]
    inputs = [buffer.get_next_low_latency_combine_buffer(handle) for *_, handle in held]
    for (x, *_), results in zip(held, inputs, strict=True):
        results.copy_(x)
    for t, (x, counts, handle), results in zip(steps, held, inputs, strict=True):
        check_batched(t, x, counts)
        y, *_ = buffer.low_latency_combine(results, t.ids, t.weights, handle)
        t.assert_summed(y, t.weight_sums())
    if buffer._channel.buffer.launch == "inline":
        assert addresses[:3] == addresses[2:]
        assert [x.data_ptr() in addresses for x, *_ in held] == [True, True, False, False, False]
    del held, x

    replay = w.replayable(lambda: [dispatch(t) and None for t in steps[:2]])
    x, counts, _ = dispatch(steps[2])
    replay()
    check_batched(steps[2], x, counts)


def masks_reach_captured_graphs(w):
    buffer, t = deep_ep.Buffer(w.group, low_latency_mode=True, enable_shrink=True), Tokens(w, 6)
    results, status = [], torch.empty(3, dtype=torch.int32, device=w.device)

    def step():
        x, counts, handle, _, hook = buffer.low_latency_dispatch(
            t.x, t.ids, 8, EXPERTS, use_fp8=False, return_recv_hook=True
        )
        hook()
        results[:] = x, counts, buffer.low_latency_combine(x, t.ids, t.weights, handle)[0]

    step()
    replay = w.replayable(step)
    if w.rank == 0:
        buffer.low_latency_update_mask_buffer(2, True)
    buffer.low_latency_query_mask_buffer(status)
    assert status.tolist() == [0, 0, w.rank == 0]
    replay()
    check_batched(t, *results[:2], masked=[(0, 2)])
    t.assert_summed(results[2], t.weight_sums(t.ids.masked_fill((t.ids >= 8) & (w.rank == 0), -1)))

    buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).fill_(-1)
    buffer.get_local_buffer_tensor(torch.float32, (2, 300), 5).fill_(3)
    assert buffer.get_local_buffer_tensor(torch.float32, (2,), 4).tolist() == [0, 3]
    buffer.low_latency_clean_mask_buffer()
    replay()
    t.assert_summed(results[2], t.weight_sums())


def the_rest_go_on_without_a_lost_rank(w):
    buffer, t = deep_ep.Buffer(w.group, low_latency_mode=True, enable_shrink=True), Tokens(w, 6)
    status = torch.empty(3, dtype=torch.int32, device=w.device)

    def step():
        x, _, handle, _, _ = buffer.low_latency_dispatch(t.x, t.ids, 8, EXPERTS, use_fp8=False)
        return buffer.low_latency_combine(x, t.ids, t.weights, handle)[0]

    t.assert_summed(step(), t.weight_sums())
    w.meet()
    if w.rank == 2:
        buffer.destroy()
    else:
        without = t.weight_sums(t.ids.masked_fill(t.ids >= 8, -1))
        if not (first := step()).isnan().all():
            t.assert_summed(first, without)
        t.assert_summed(step(), without)
        buffer.low_latency_query_mask_buffer(status)
        assert status.tolist() == [0, 0, 1]
    w.meet()


def two_threads_take_turns_on_their_own_streams(w):
    buffer, batches = deep_ep.Buffer(w.group), [Tokens(w, [40, 7, 300]) for _ in range(2)]
    turns, results = [threading.Semaphore(1), threading.Semaphore(0)], {}
    w.sync()

    def run(index):
        with torch.cuda.stream(torch.cuda.Stream() if w.on_gpu else None):
            assert turns[index].acquire(timeout=30)
            x, _, _, _, handle, _ = dispatch(buffer, batches[index])
            turns[1 - index].release()
            assert turns[index].acquire(timeout=30)
            results[index] = buffer.combine(x, handle)[0]
            turns[1 - index].release()

    threads = [threading.Thread(target=run, args=[index]) for index in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    w.sync()
    for index, t in enumerate(batches):
        t.assert_summed(results[index], t.in_rank().sum(-1))


def check_metadata(t, handle, x, most):
    (flat,), table = t.received(), handle.recv_src_metadata.cpu()
    assert len(table) == handle.num_recv_tokens
    assert (table[len(flat) :] == -1).all()
    table, is_here = table[: len(flat)], t.local_ids(flat) >= 0
    assert table[:, 0].tolist() == [most * source + token for source, token, _ in flat]
    assert table[:, 1].tolist() == [3 * source + max(choices) for source, _, choices in flat]
    assert torch.equal(table[:, 2:] >= 0, is_here)
    assert_same(
        x.cpu()[table[:, 2:][is_here]], t.rows_of(flat).repeat_interleave(is_here.sum(1), 0)
    )

    slots, in_rank = handle.dst_buffer_slot_idx.cpu(), t.in_rank()
    assert torch.equal((slots >= 0).sum(1), in_rank.sum(1))
    for rank in range(3):
        there = slots[(t.ids.cpu() // 4 == rank) & (slots >= 0)]
        assert there.tolist() == [t.rank * most + n for n in range(in_rank[:, rank].sum())]


def elastic(w):
    buffer = deep_ep.ElasticBuffer(w.group, num_max_tokens_per_rank=16, hidden=512, num_topk=3)
    assert buffer.get_theoretical_num_sms(EXPERTS, 3) == 32
    assert deep_ep.ElasticBuffer.get_buffer_size_hint(w.group, 16, 512) == 2 << 20
    for expands, waits, later in itertools.product([False, True], repeat=3):
        t = Tokens(w, [8, 0, 5])
        scales, runs = t.draw(3, torch.float32), t.received("grouped")
        statistics = torch.zeros(4, dtype=torch.int32, device=w.device)
        (x, got_scales), ids, weights, handle, event = buffer.dispatch(
            (t.x, t.own(scales)),
            t.ids,
            t.weights,
            statistics,
            EXPERTS,
            8,
            4,
            async_with_compute_stream=later,
            do_cpu_sync=waits,
            do_expand=expands,
            do_zero_padding=True,
            use_tma_aligned_col_major_sf=True,
        )
        event.current_stream_wait()
        counts = [len(run) for run in runs]
        padded = [-(-count // 4) * 4 for count in counts]
        starts = [0, *itertools.accumulate(padded)]
        assert statistics.tolist() == handle.num_unaligned_recv_tokens_per_expert.tolist() == counts
        assert handle.num_recv_tokens_per_expert_list == (padded if waits else [])
        (flat,) = t.received()
        ends = [sum(source <= rank for source, _, _ in flat) for rank in range(3)]
        assert_same(handle.psum_num_recv_tokens_per_scaleup_rank, torch.tensor(ends).int())
        assert_same(handle.topk_idx, t.ids.cpu())
        assert (got_scales.stride(0), got_scales.stride(1) % 4) == (1, 0)
        if expands:
            assert (ids, weights.ndim, len(x)) == (None, 1, starts[-1] if waits else 84)
            ends = [start + count for start, count in zip(starts, counts, strict=False)]
        else:
            assert len(x) == (len(flat) if waits else 24)
            assert_same(ids[: len(flat)], t.local_ids(flat))
            runs, ends = [flat], starts[1:]
        assert handle.psum_num_recv_tokens_per_expert.tolist() == ends
        wanted = torch.zeros(x.shape, dtype=x.dtype)
        for start, run in zip(starts, runs, strict=False):
            rows = slice(start, start + len(run))
            wanted[rows] = t.rows_of(run)
            assert_same(got_scales[rows], t.rows_of(run, scales))
        assert_same(x, wanted)
        check_metadata(t, handle, x, 8)
        assert torch.equal(
            buffer.dispatch(-t.x, handle=handle, do_zero_padding=True, do_expand=expands)[0], -x
        )
        with pytest.raises(commd.InvalidArgumentError, match=r"do_expand is .*, but the handle"):
            buffer.dispatch(t.x, handle=handle, do_expand=not expands)

        y, summed, event = buffer.combine(x, handle, weights, async_with_compute_stream=later)
        event.current_stream_wait()
        t.assert_summed(y, (t.ids.cpu() >= 0).sum(-1) if expands else t.in_rank().sum(-1))
        assert torch.equal(summed, t.weights * (t.ids >= 0))
    buffer.destroy()
    with pytest.raises(commd.AbortedError, match="closed"):
        buffer.combine(x, handle)


def what_cannot_be_honoured_is_named(w):
    def refused(message):
        return pytest.raises(commd.InvalidArgumentError, match=message)

    for name, make in [
        (
            "allow_nvlink_for_low_latency_mode",
            lambda: deep_ep.Buffer(w.group, 0, 0, True, 1, False),
        ),
        ("num_cpu_bytes", lambda: deep_ep.ElasticBuffer(w.group, num_cpu_bytes=1)),
        ("num_of_tomorrow", lambda: deep_ep.Buffer(w.group, num_of_tomorrow=1)),
    ]:
        with pytest.raises(commd.UnavailableError, match=name):
            make()
    for name, owner in [("pp_send", deep_ep.ElasticBuffer), ("internode_combine", deep_ep.Buffer)]:
        with refused(f"{name} is not supported"):
            getattr(owner(w.group), name)(None)
    buffer, t = deep_ep.Buffer(w.group), Tokens(w, 6)
    x, _, handle, _, _ = buffer.low_latency_dispatch(t.x, t.ids, 8, EXPERTS, use_fp8=False)
    for options in (
        {"dispatch_wait_recv_cost_stats": t.ids},
        {"use_ue8m0": True},
        {"return_recv_hook": True, "async_finish": True},
    ):
        with refused(next(iter(options))):
            buffer.low_latency_dispatch(t.x, t.ids, 8, EXPERTS, **options)
    for options in (
        {"combine_wait_recv_cost_stats": t.ids},
        {"zero_copy": True},
        {"overlap": True},
    ):
        with refused(next(iter(options))):
            buffer.low_latency_combine(x, t.ids, t.weights, handle, **options)
    for out in (t.x.float(), t.x[:1], "out"):
        with refused("out"):
            buffer.low_latency_combine(x, t.ids, t.weights, handle, return_recv_hook=True, out=out)
    with refused("6 tokens, but num_max_dispatch_tokens_per_rank is 4"):
        buffer.low_latency_dispatch(t.x, t.ids, 4, EXPERTS)
    with refused("not one that commd's dispatch returned"):
        buffer.combine(x, handle)
    for name, call in [
        ("x is a NoneType", lambda: buffer.low_latency_dispatch(None, t.ids, 8, EXPERTS)),
        ("topk_idx has shape", lambda: buffer.low_latency_dispatch(t.x, t.ids[0], 8, EXPERTS)),
        ("x is a NoneType", lambda: buffer.low_latency_combine(None, t.ids, t.weights, handle)),
        ("x is a str", lambda: dispatch(buffer, t, "x")),
    ]:
        with refused(name):
            call()
    with refused("needs num_tokens_per_expert"):
        buffer.dispatch(t.x)
    with refused("enable_shrink"):
        buffer.low_latency_update_mask_buffer(1, True)
    t.assert_summed(buffer.low_latency_combine(x, t.ids, t.weights, handle)[0], t.weight_sums())
    if w.on_gpu:
        with pytest.raises(commd.ConflictError, match="cannot be captured"):
            w.replayable(lambda: dispatch(buffer, t))
    if w.on_gpu and w.launch == "daemon":
        with pytest.raises(commd.ConflictError, match="cannot grow during"):
            w.replayable(lambda: buffer.low_latency_dispatch(t.x, t.ids, 64, EXPERTS))


SCENARIOS = [
    high_throughput,
    scales_worst_case_rows_and_routing_by_rank,
    low_latency,
    results_stay_for_as_long_as_they_are_held,
    masks_reach_captured_graphs,
    the_rest_go_on_without_a_lost_rank,
    two_threads_take_turns_on_their_own_streams,
    elastic,
    what_cannot_be_honoured_is_named,
]


@cases(SCENARIOS, FAST_KINDS)
def test_each_call(pool, kind, launch, scenario):
    pool.run(scenario, kind, launch, 3, group=True)


def test_size_hints_are_deep_eps():
    assert deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256) == 1_908_410_496
    assert deep_ep.Buffer.get_dispatch_config(8).get_nvl_buffer_size_hint(14336, 8) == 335_709_824
    assert deep_ep.Config(14, 6, 256).get_nvl_buffer_size_hint(14336, 8) == 234_996_864
    assert deep_ep.Config(20, 6, 256).get_rdma_buffer_size_hint(14336, 8) == 0
    assert deep_ep.Config(20, 6, 256, 6, 128).get_rdma_buffer_size_hint(14336, 16) == 86_637_184


def dropping_a_buffer_frees_it(w):
    t = Tokens(w, 6)
    statistics, out = torch.zeros(EXPERTS // 2, dtype=torch.int32), torch.empty_like(t.x)
    for calls_hooks in [True, False] * 10:
        buffer = deep_ep.Buffer(w.group, 4 << 30, 4 << 30, low_latency_mode=True)
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            t.x, t.ids, 8, EXPERTS, statistics, use_fp8=False, return_recv_hook=True
        )
        if calls_hooks:
            hook()
        _, _, hook = buffer.low_latency_combine(
            rows, t.ids, t.weights, handle, return_recv_hook=True, out=out
        )
        if calls_hooks:
            hook()
        assert 0 < shared_bytes(os.getpid()) < 160 << 20
        del buffer
        assert shared_bytes(os.getpid()) == 0


def test_del_frees_the_memory(host):
    run_group(host, 2, [dropping_a_buffer_frees_it])
    wait_until(lambda: not host.json("list").get("buffers"))
