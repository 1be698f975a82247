"""Worker processes get the right numbers, on every backend and in both launch modes."""

import functools
import threading
import time

import pytest

from pool import cases, run_workers
from worker import EPS, SPREAD, assert_identical, torch


def any_dtype_and_shape(w):
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        with w.join(dtype=dtype) as tp:
            assert tp.launch == w.launch
            for shape in [
                (1, 1024),
                (0, 1024),
                (5, 64),
                (3, 2880),
                (4, 1001),
                (2, 3, 40),
                (77,),
                (2, 32768),
            ]:
                case = w.case(*shape, dtype=dtype)
                case.check_sum(tp.all_reduce(case.x))
                case.check_norm(*case.run(tp))
                results = tp.all_reduce_rmsnorm(case.x, None, case.weight.float(), EPS)
                case.check_norm(*results, with_residual=False)


def more_tokens_than_the_spec(w):
    with w.join(max_tokens=64) as tp:
        case = w.case(1201, 1024)
        case.check_norm(*case.run(tp))
        case.check_sum(tp.all_reduce(case.x, out=case.x))


def options_do_not_change_the_bits(w):
    with w.join(max_tokens=64, hidden=4096) as tp:
        case = w.case(33, 4096)
        expected = case.run(tp)[0].cpu()
        for options in [
            {"algorithm": "one_shot"},
            {"algorithm": "two_shot"},
            {"sm_budget": 3},
            {"sm_budget": 1000},
            {"pdl": False},
            {"pdl": True},
            {"pdl": "start"},
        ]:
            assert_identical(case.run(tp, **options)[0], expected)
    if w.relayed:
        return
    with w.join(launch="inline" if w.launch == "daemon" else "daemon") as other:
        assert_identical(case.run(other)[0], expected)


def a_large_input_in_the_arena_gives_the_same_bits(w):
    with w.join(max_tokens=520, hidden=4096) as tp:
        case = w.case(520, 4096)
        normed, hidden = case.run(tp)
        case.check_norm(normed, hidden)
        ordinary, kept = case.x, tp.empty(case.x.shape)
        for ranks in (range(w.world_size), [0]):
            case.x = kept.copy_(ordinary) if w.rank in ranks else ordinary.clone()
            assert_identical(case.run(tp)[0], normed.cpu())
            case.check_sum(tp.all_reduce(case.x, out=case.x))


def special_values(w):
    values = torch.tensor([-0.0, 0.0, 2.0**-133, -(2.0**-133), torch.inf, -torch.inf, torch.nan, 1])
    x = values.bfloat16()
    x.view(torch.int16)[6] = -1  # A NaN with every bit set.
    with w.join() as tp:
        assert_identical(tp.all_reduce(x.to(w.device)), (values * w.world_size).bfloat16())


def unaligned_pointers(w):
    def shifted(tensor):
        room = torch.empty(tensor.numel() + 8, dtype=tensor.dtype, device=w.device)
        return room[w.rank % 3 :][: tensor.numel()].view(tensor.shape).copy_(tensor)

    with w.join() as tp:
        case = w.case(9, 1024)
        case.x, case.residual, case.weight = map(shifted, (case.x, case.residual, case.weight))
        case.check_norm(*case.run(tp, out=shifted(case.x), residual_out=shifted(case.x)))


def arena_tensors_on_any_ranks(w):
    with w.join() as tp:
        for in_arena in (True, w.rank == 0):
            case = w.case(16, 1024)
            if in_arena:
                operands = (case.x, case.residual, case.weight)
                case.x, case.residual, case.weight = (tp.empty(t.shape).copy_(t) for t in operands)
            normed, hidden = case.run(tp, out=case.x, residual_out=case.residual)
            assert normed is case.x
            case.check_norm(normed, hidden)
    case.check_norm(normed, hidden)  # They outlive the buffer.


def small_operands_are_staged_whole_and_no_further(w):
    """Around the sizes at which a GPU's hand-off takes more blocks, passes or kernels."""
    with w.join(max_tokens=512) as tp:
        for tokens in (1, 4, 5, 8, 9, 24, 25, 89, 264, 265, 385):
            case = w.case(tokens, 1024)
            room = case.x.new_full((2, tokens + 2, 1024), 7)
            case.check_norm(*case.run(tp, out=room[0, 1:-1], residual_out=room[1, 1:-1]))
            assert (room[:, [0, -1]] == 7).all()
            case.check_sum(tp.all_reduce(case.x, out=tp.empty(case.x.shape)))
            case.check_sum(tp.all_reduce(tp.empty(case.x.shape).copy_(case.x), out=room[0, 1:-1]))


def a_thousand_queued_calls(w):
    with w.join(dtype="float32") as tp:
        steps = torch.arange(1000, dtype=torch.float32)[:, None].repeat(1, 256)
        inputs = (steps + w.rank).to(w.device)
        outputs = torch.stack([tp.all_reduce(row) for row in inputs])
        assert_identical(outputs, steps * w.world_size + sum(range(w.world_size)))


def large_and_small_with_one_rank_delayed(w):
    with w.join(max_tokens=256, hidden=2048) as tp:
        cases = [w.case(256 if index % 2 else 1, 2048) for index in range(8)]
        results = []
        for index, case in enumerate(cases):
            if index % w.world_size == w.rank:
                time.sleep(0.02)
            results.append(case.run(tp))
        for case, result in zip(cases, results, strict=True):
            case.check_norm(*result)


def graphs_replay_between_eager_calls(w):
    with w.join(max_tokens=32) as tp:
        for make in (
            tp.empty,
            lambda shape: torch.empty(shape, dtype=torch.bfloat16, device=w.device),
        ):
            x, residual, out, hidden, total = (make((16, 1024)) for _ in range(5))
            weight = make((1024,))

            def step(x=x, residual=residual, weight=weight, out=out, hidden=hidden, total=total):
                tp.all_reduce_rmsnorm(
                    x, residual, weight, EPS, out=out, residual_out=hidden, pdl=True
                )
                tp.all_reduce(x, out=total, pdl=True)

            replay = w.replayable(step)
            for _ in range(3):
                case = w.case(16, 1024)
                for tensor, value in [
                    (x, case.x),
                    (residual, case.residual),
                    (weight, case.weight),
                ]:
                    tensor.copy_(value)
                replay()
                case.check_norm(out, hidden)
                case.check_sum(total)
                case.check_sum(tp.all_reduce(case.x))


def two_streams_are_ordered(w):
    if not w.on_gpu:
        return
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    with w.join() as tp:
        cases = [w.case(8, 1024) for _ in range(20)]
        results = []
        w.sync()
        time.sleep(0.05 * w.rank)
        for index, case in enumerate(cases):
            with torch.cuda.stream(streams[index % 2]):
                results.append(case.run(tp, pdl=index >= 10))
        w.sync()
        tp.check()
        for case, result in zip(cases, results, strict=True):
            case.check_norm(*result)


def two_threads_are_ordered(w):
    with w.join() as tp:
        case, results = w.case(8, 1024), []
        threads = [
            threading.Thread(target=lambda: results.extend(case.run(tp) for _ in range(20)))
            for _ in range(2)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(results) == 40
        for result in results:
            case.check_norm(*result)


EVERYTHING = [
    any_dtype_and_shape,
    more_tokens_than_the_spec,
    options_do_not_change_the_bits,
    a_large_input_in_the_arena_gives_the_same_bits,
    special_values,
    unaligned_pointers,
    arena_tensors_on_any_ranks,
    small_operands_are_staged_whole_and_no_further,
    a_thousand_queued_calls,
    large_and_small_with_one_rank_delayed,
    graphs_replay_between_eager_calls,
    two_streams_are_ordered,
    two_threads_are_ordered,
]


@cases(EVERYTHING)
def test_three_ranks_get_every_kind_of_call_right(pool, kind, launch, scenario):
    pool.run(scenario, kind, launch, 3)
    assert pool.node.buffers() == []


@cases([options_do_not_change_the_bits, special_values])
@pytest.mark.parametrize("world_size", [1, 6, 8])
def test_other_rank_counts_work_in_both_modes(pool, kind, world_size, scenario):
    pool.run(scenario, kind, "inline", world_size)


def report_launch(w):
    with w.join() as tp:
        return tp.launch


def replays_of_streamed_calls_finish(w):
    with w.join(max_tokens=128, hidden=7168, arena_bytes=64 << 20, timeout=5) as tp:
        for hidden, sm_budget in [(4096, 0), (4096, 30), (4096, 1000), (7168, 1000)]:
            case = w.case(128, hidden)
            x, residual, out, total = (tp.empty((128, hidden)) for _ in range(4))
            x.copy_(case.x)
            residual.copy_(case.residual)
            options = {"out": out, "residual_out": total, "sm_budget": sm_budget}
            call = functools.partial(
                tp.all_reduce_rmsnorm, x, residual, case.weight, EPS, **options
            )
            for _ in range(6):
                replay = w.replayable(lambda call=call: [call() for _ in range(32)])
                w.meet()
                for _ in range(14):
                    replay()
                w.sync()
                tp.check()
            case.check_norm(out, total)


@pytest.mark.parametrize("node", ["mps"], indirect=True)
def test_thousands_of_streamed_calls_finish_however_the_ranks_are_skewed(node, launch):
    run_workers(node, launch, 4, [replays_of_streamed_calls_finish])


@pytest.mark.skipif(SPREAD, reason="ranks have their own GPUs")
def test_auto_picks_the_daemon_where_ranks_share_a_device_without_mps(node):
    expected = "inline" if node.mps else "daemon"
    assert run_workers(node, "auto", 2, [report_launch]) == [expected, expected]


def a_late_rank_holds_up_no_other_buffer(w):
    with w.join("slow") as slow:
        alone = w.client.all_reduce_buffer(
            f"own{w.rank}", rank=0, world_size=1, max_tokens=4, hidden=64, launch="daemon"
        )
        case = w.case(4, 64)
        if w.rank == 1:
            time.sleep(0.2)  # Rank 0's post is now waiting for this rank's.
            assert_identical(alone.all_reduce(case.x), case.x.cpu())
        case.check_sum(slow.all_reduce(case.x))


def test_the_shared_streams_do_not_wait_for_a_late_rank(node):
    run_workers(node, "daemon", 2, [a_late_rank_holds_up_no_other_buffer])
