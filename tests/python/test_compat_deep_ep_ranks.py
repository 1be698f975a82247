"""DeepEP's calls when ranks differ, die, or have more tokens than an operation takes."""

import contextlib
import itertools
import os
import signal
import time
from unittest import mock

import pytest

import commd
from backends import FAST_KINDS
from commd.compat import deep_ep
from commd.compat._channel import Channel
from exact_tokens import EXPERTS, Tokens
from moe_reference import assert_same
from pool import cases, run_group
from test_compat_deep_ep import check_metadata, dispatch
from worker import torch


def decode(buffer, t):
    x, _, handle, _, _ = buffer.low_latency_dispatch(t.x, t.ids, 8, EXPERTS, use_fp8=False)
    return buffer.low_latency_combine(x, t.ids, t.weights, handle)[0]


def each_rank_chooses_whether_it_waits(w):
    buffer, t = deep_ep.Buffer(w.group), Tokens(w, [2, 8, 5])
    x, *_, handle, _ = dispatch(buffer, t, num_worst_tokens=[24, 0, 40][w.rank])
    t.assert_summed(buffer.combine(x, handle)[0], t.in_rank().sum(-1))
    # The larger one counts first.
    for most in (8, 20000):
        buffer = deep_ep.ElasticBuffer(w.group, num_max_tokens_per_rank=most)
        choices = {"do_cpu_sync": w.rank > 0, "do_expand": w.rank == 1}
        x, _, weights, handle, _ = buffer.dispatch(t.x, t.ids, t.weights, None, EXPERTS, **choices)
        x = (x * (weights[:, None] if w.rank == 1 else weights.sum(-1, keepdim=True))).bfloat16()
        t.assert_summed(buffer.combine(x, handle)[0], t.weight_sums())


def windows_are_merged(w):
    mock.patch.object(Channel, "most_tokens", return_value=16).start()
    for tokens in ([16, 0, 3], [5, 50, 33]):
        t, buffer = Tokens(w, tokens), deep_ep.Buffer(w.group)
        (run,) = t.received()
        scales = t.draw(4, torch.float32)
        assert_same(buffer.get_dispatch_layout(t.ids, EXPERTS)[3], t.in_rank())
        x, ids, weights, counts, handle, _ = dispatch(buffer, t)
        assert_same(x, t.rows_of(run))
        assert_same(ids, t.local_ids(run))
        assert counts == [len(rows) for rows in t.received("grouped")]
        assert handle[3].tolist() == [token for _, token, _ in run]
        pair = t.x.to(torch.float8_e4m3fn), t.own(scales)
        codes, got_scales = buffer.dispatch(pair, handle=handle)[0]
        assert_same(codes, t.rows_of(run).to(torch.float8_e4m3fn))
        assert_same(got_scales, t.rows_of(run, scales))
        y, summed, _ = buffer.combine(x, handle, weights, bias=t.x)
        t.assert_summed(y, t.in_rank().sum(-1) + 1)
        assert_same(summed, (t.weights * (t.ids >= 0)).cpu())

        buffer = deep_ep.ElasticBuffer(w.group, num_max_tokens_per_rank=64)
        x, _, weights, handle, _ = buffer.dispatch(
            t.x, t.ids, t.weights, None, EXPERTS, expert_alignment=4, do_expand=True
        )
        ends = handle.psum_num_recv_tokens_per_expert.tolist()
        for end, rows in zip(ends, t.received("grouped"), strict=True):
            assert (end - len(rows)) % 4 == 0
            assert_same(x[end - len(rows) : end], t.rows_of(rows))
        check_metadata(t, handle, x, 64)
        y, summed, _ = buffer.combine(x, handle, weights)
        t.assert_summed(y, (t.ids.cpu() >= 0).sum(-1))
        assert_same(summed, (t.weights * (t.ids >= 0)).cpu())
    mock.patch.stopall()


def a_rank_has_131072_tokens(w):
    buffer, tokens = deep_ep.Buffer(w.group), [131072, 7, 0][w.rank]
    numbers = torch.arange(tokens, device=w.device)
    x, ids = numbers[:, None].expand(-1, 8).float().contiguous(), (numbers % 3)[:, None]
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 3)
    rows, *_, handle, _ = buffer.dispatch(x, None, per_rank, None, in_rank, per_expert, ids)
    assert rows[:, 0].tolist() == [*range(w.rank, 131072, 3), *range(w.rank, 7, 3)]
    assert torch.equal(buffer.combine(rows, handle)[0], x)


def nvfp4_scales_are_in_tiles(w):
    buffer, t = deep_ep.Buffer(w.group, low_latency_mode=True), Tokens(w, [50, 3, 64], 96)
    factor = torch.full([EXPERTS], 6.0, device=w.device)
    options = {"use_fp8": False, "use_nvfp4": True, "x_global_scale": factor}
    (codes, tiles), _, _, _, hook = buffer.low_latency_dispatch(
        t.x, t.ids, 64, EXPERTS, **options, return_recv_hook=True
    )
    hook()
    assert (codes.shape, tiles.shape) == ((192, 48, 4), (32, 4, 2, 4, 2, 4))
    assert tiles.permute(5, 2, 4, 0, 1, 3).is_contiguous()
    tiles = tiles.cpu().view(torch.float8_e4m3fn).float()
    for expert, run in enumerate(t.received("batched")):
        largest = t.rows_of(run).view(len(run), 6, 16).abs().amax(-1)
        for row, block in itertools.product(range(len(run)), range(6)):
            place = row % 32, row % 128 // 32, row // 128, block % 4, block // 4, expert
            assert tiles[place] == largest[row, block]


def masks_can_be_set_outside_inference_mode(w):
    with torch.inference_mode():
        buffer, t = deep_ep.Buffer(w.group, low_latency_mode=True, enable_shrink=True), Tokens(w, 6)
        t.assert_summed(decode(buffer, t), t.weight_sums())
        status, counts = (torch.zeros(n, dtype=torch.int32, device=w.device) for n in (3, 4))
    buffer.low_latency_dispatch(t.x, t.ids, 8, EXPERTS, counts)
    assert counts.tolist() == [len(rows) for rows in t.received("grouped")]
    buffer.low_latency_clean_mask_buffer()
    buffer.low_latency_update_mask_buffer(2, True)
    buffer.low_latency_query_mask_buffer(status)
    assert status.tolist() == [0, 0, 1]
    t.assert_summed(decode(buffer, t), t.weight_sums(t.ids.masked_fill(t.ids >= 8, -1)))


def the_first_call_may_be_captured(w):
    buffer, t = deep_ep.Buffer(w.group, low_latency_mode=True, enable_shrink=True), Tokens(w, 6)
    buffer.clean_low_latency_buffer(8, 512, EXPERTS) if w.launch == "daemon" else None
    results = []
    w.replayable(lambda: results.append(decode(buffer, t)))()
    t.assert_summed(results[0], t.weight_sums())


def the_barrier_holds(w):
    buffer = deep_ep.ElasticBuffer(w.group)
    assert buffer.get_logical_domain_size() == deep_ep.get_physical_domain_size(w.group) == (1, 3)
    time.sleep(0.2 * w.rank)
    arrived = time.monotonic()
    buffer.barrier(with_cpu_sync=True)
    left, arrivals = time.monotonic(), [None] * 3
    torch.distributed.all_gather_object(arrivals, arrived)
    assert left >= max(arrivals)


def different_kinds_of_call_are_a_mismatch(w):
    buffer, t = deep_ep.Buffer(w.group, low_latency_mode=True), Tokens(w, 6)

    def call_twice():
        for _ in range(2):
            dispatch(buffer, t) if w.rank == 0 else decode(buffer, t)
            w.sync()

    with pytest.raises(commd.MismatchError):
        call_twice()
    w.meet()


@cases(
    [
        each_rank_chooses_whether_it_waits,
        windows_are_merged,
        a_rank_has_131072_tokens,
        nvfp4_scales_are_in_tiles,
        masks_can_be_set_outside_inference_mode,
        the_first_call_may_be_captured,
        the_barrier_holds,
        different_kinds_of_call_are_a_mismatch,
    ],
    FAST_KINDS,
)
def test_ranks_that_differ(pool, kind, launch, scenario):
    pool.run(scenario, kind, launch, 3, group=True)


def no_call_needs_the_daemon_and_a_death_is_told(w, daemon_pid):
    buffer, doomed = deep_ep.Buffer(w.group), deep_ep.Buffer(w.group)
    w.meet()
    if w.rank == 0:
        os.kill(daemon_pid, signal.SIGSTOP)
    w.meet()
    t = Tokens(w, [3000, 8], 4096)
    x, *_, handle, _ = dispatch(buffer, t)
    t.assert_summed(buffer.combine(x, handle)[0], t.in_rank().sum(-1))
    w.meet()
    if w.rank == 1:
        os.kill(daemon_pid, signal.SIGCONT)
        os._exit(1)
    with pytest.raises(commd.AbortedError, match="rank 1"):
        decode(doomed, Tokens(w, 4))


def test_a_buffer_has_joined_once_it_is_made(host):
    scenarios = [no_call_needs_the_daemon_and_a_death_is_told]
    run_group(host, 2, scenarios, host.process.pid, may_die=[1])


def without_rank_2(t):
    return t.weight_sums(t.ids.masked_fill(t.ids >= 8, -1))


def a_rank_dies_in_a_step(w, calls, hook):
    """It has made `calls` of the step's two."""
    buffer, t = deep_ep.Buffer(w.group, low_latency_mode=True, enable_shrink=True), Tokens(w, 6)
    status = torch.empty(3, dtype=torch.int32, device=w.device)
    t.assert_summed(decode(buffer, t), t.weight_sums())

    def call(number, method, *arguments, **options):
        if w.rank == 2 and number == calls:
            w.sync()
            time.sleep(0.2)  # The others are waiting for it by now.
            os._exit(1)
        *results, receive = method(*arguments, return_recv_hook=hook, **options)
        if hook:
            receive()
        return results

    x, _, handle, _ = call(0, buffer.low_latency_dispatch, t.x, t.ids, 8, EXPERTS, use_fp8=False)
    y, _ = call(1, buffer.low_latency_combine, x, t.ids, t.weights, handle)
    buffer.low_latency_query_mask_buffer(status)
    t.assert_summed(y, without_rank_2(t))
    assert status.tolist() == [0, 0, 1]


@pytest.mark.parametrize(("calls", "hook"), [(0, False), (0, True), (1, False), (1, True)])
def test_a_step_that_loses_a_rank_has_the_other_experts_sums(plain_node, launch, calls, hook):
    run_group(plain_node, 3, [a_rank_dies_in_a_step], calls, hook, launch=launch, may_die=[2])


def a_stalled_rank_is_back_after_the_masks_are_cleaned(w):
    buffer, t = deep_ep.Buffer(w.group, low_latency_mode=True, enable_shrink=True), Tokens(w, 6)
    status, results = torch.empty(3, dtype=torch.int32, device=w.device), []
    t.assert_summed(decode(buffer, t), t.weight_sums())
    replay = w.replayable(lambda: results.append(decode(buffer, t)))
    for _ in range(2):
        w.meet()
        if w.rank != 2:
            for _ in range(2):
                replay()
                buffer.low_latency_query_mask_buffer(status)
                t.assert_summed(results[-1], without_rank_2(t))
                assert status.tolist() == [0, 0, 1]
        w.meet()
        if w.rank == 2:
            with contextlib.suppress(commd.AbortedError):
                replay()
                w.sync()
        buffer.low_latency_clean_mask_buffer()
        buffer.low_latency_query_mask_buffer(status)
        assert status.tolist() == [0, 0, 0]
        w.meet()
        replay()
        t.assert_summed(results[-1], t.weight_sums())


def test_an_engines_retry_brings_back_a_stalled_rank(fast_node, launch):
    scenarios = [a_stalled_rank_is_back_after_the_masks_are_cleaned]
    run_group(fast_node, 3, scenarios, launch=launch, COMMD_TIMEOUT="3", COMMD_ON_FAULT="")


def deadlines(w):
    make = commd.Client.moe_buffer
    with mock.patch.object(commd.Client, "moe_buffer", autospec=True, side_effect=make) as join:
        deep_ep.Buffer(w.group, enable_shrink=True)
        deep_ep.Buffer(w.group)
    return [call.kwargs["timeout"] for call in join.call_args_list]


def test_a_stalled_rank_is_masked_when_deep_ep_would(host):
    assert run_group(host, 1, [deadlines], launch="", COMMD_TIMEOUT="") == [[100, None]]


def test_events_call_their_hook_once_and_let_go():
    event, hook = deep_ep.EventOverlap(deep_ep.EventHandle("numpy")), mock.Mock()
    event.register_hook_after_wait(hook)
    event.current_stream_wait()
    assert event.event is not None
    with event(release_handle=True):
        pass
    assert (event.event, hook.call_count) == (None, 1)
