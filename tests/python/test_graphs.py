"""What was captured before a change replays after it. Real processes, on every backend."""

import contextlib
import gc
import time

import pytest

import commd
from daemon import commctl
from pool import cases
from threads import in_background
from worker import torch


def captured(w, tp, tokens=16, **options):
    """Returns a function that replays a graph and checks its result."""
    case = w.case(tokens, 1024)
    out, hidden = torch.empty_like(case.x), torch.empty_like(case.x)
    replay = w.replayable(lambda: case.run(tp, out=out, residual_out=hidden, **options))

    def check():
        out.zero_()
        replay()
        case.check_norm(out, hidden)

    return check


def operate(w, *args):
    w.sync()
    w.meet()
    if w.rank == 0:
        result = commctl(*args)
        assert result.returncode == 0, result.stderr
    w.meet()


def workers_resize_and_suspend(w):
    with w.join() as tp:
        replay = captured(w, tp)
        weight = tp.empty(1024).fill_(3)
        for max_tokens in (4096, 100, 16):
            tp.resize(max_tokens=max_tokens)
            assert tp.max_tokens == max_tokens
            assert (weight == 3).all()
            replay()
            case = w.case(700, 1024)
            case.check_sum(tp.all_reduce(case.x))
        tp.suspend()
        with pytest.raises(commd.ConflictError, match='"tp": it is suspended; call resume'):
            tp.all_reduce(case.x)
        tp.resume()
        replay()
        assert not weight.any()


def an_operator_does(w):
    with w.join() as tp:
        replay = captured(w, tp)
        for max_tokens in (4096, 16):
            operate(w, "resize", "tp", "--max-tokens", max_tokens)
            replay()
        operate(w, "suspend", "tp")
        operate(w, "resume", "tp")
        replay()


def one_rank_grows_it_under_queued_calls(w):
    with w.join() as tp:
        replay = captured(w, tp)
        cases = [w.case(tokens, 1024) for tokens in (1, 3000, 40)]
        totals = []
        for step in range(24):
            if step % w.world_size == w.rank:
                tp.resize(max_tokens=200 * (step + 1))
            totals.append(tp.all_reduce(cases[step % 3].x))
        for step, total in enumerate(totals):
            cases[step % 3].check_sum(total)
        replay()


def one_rank_grows_it_while_its_peer_waits_in_a_copy(w):
    """The driver lets no other thread of the peer start GPU work meanwhile."""
    with w.join(timeout=4) as tp:
        small, large = w.case(4, 1024), w.case(3000, 1024)
        if w.rank == 0:
            time.sleep(0.2)
            tp.resize(max_tokens=3000)
        small.check_sum(tp.all_reduce(small.x))
        large.check_sum(tp.all_reduce(large.x))
        assert not tp.empty((3000, 1024)).any()


def an_operator_grows_it_under_calls_that_end_in_copies(w):
    with w.join() as tp:
        case = w.case(3000, 1024)
        for max_tokens in range(100, 900, 100):
            if w.rank == 0:
                request = in_background(commctl, "resize", "tp", "--max-tokens", max_tokens)
            done = torch.zeros(1, dtype=torch.bfloat16, device=w.device)
            while not tp.all_reduce(done.fill_(w.rank == 0 and request.done())).cpu():
                case.check_sum(tp.all_reduce(case.x))
            assert w.rank != 0 or request.result().returncode == 0, request.result().stderr


def a_timeout_is_reset(w):
    with w.join() as tp:
        replay = captured(w, tp)
        w.meet()
        if w.rank == 0:
            tp.set_timeout(0.2)
            with pytest.raises((AssertionError, commd.DeadlineError)):
                replay()
            tp.set_timeout(60)
        w.meet()
        tp.reset()
        replay()
        tp.check()


def suspending_returns_the_gpus_memory(w):
    if not w.on_gpu:
        return
    with w.join(max_tokens=2048, hidden=7168) as tp:
        free = []
        for step in (w.sync, tp.suspend, tp.resume):
            step()
            w.meet()
            free.append(torch.cuda.mem_get_info()[0] >> 20)
            w.meet()
        rank_mib = 2 * 30 + 114 + (58 if w.launch == "daemon" else 0)
        assert free[1] - free[0] >= w.world_size * rank_mib
        assert abs(free[2] - free[0]) <= 8


def a_shrink_spares_a_graph_unless_forced(w):
    if not w.on_gpu:
        return
    with w.join(max_tokens=4096) as tp:
        # A small grid's ring would fit in the smallest slot.
        small, large = captured(w, tp), captured(w, tp, 4096, sm_budget=1000)
        w.meet()
        refusal = commctl("resize", "tp", "--max-tokens", 16).stderr
        assert "has captured all_reduce_rmsnorm of 4096 x 1024 bfloat16" in refusal
        large()
        operate(w, "resize", "tp", "--max-tokens", 16, "--force")
        small()
        w.meet()
        with pytest.raises(AssertionError):
            large()
        with pytest.raises(commd.ConflictError, match="captured before the buffer shrank"):
            tp.check()
        tp.reset()
        tp.resize(max_tokens=4096)
        large()
        del large
        gc.collect()  # A traceback above holds it too.
        time.sleep(0.2)
        operate(w, "resize", "tp", "--max-tokens", 16)
        small()


def a_close_during_a_capture_leaves_the_buffer_open(w):
    if not w.on_gpu:
        return
    with w.join() as tp:
        case = w.case(16, 1024)
        with contextlib.suppress(RuntimeError):  # CUDA may end the capture for it.
            w.replayable(lambda: (case.x + 1, tp.close()))
        tp.check()


def a_replay_after_close_gives_nan(w):
    if not w.on_gpu:
        return
    x = torch.ones(300, 1024, dtype=torch.bfloat16, device=w.device)
    ids = torch.zeros(4, 1, dtype=torch.int64, device=w.device)
    sums, combined = [torch.zeros_like(x[:4]), torch.zeros_like(x)], torch.zeros_like(x[:4, :256])
    with w.join() as tp, w.join_moe() as ep:

        def step():
            for out in sums:
                tp.all_reduce(x[: len(out)], out=out)
            got = ep.dispatch(x[0].view(4, 256), ids, hook=True)
            got.hook()
            ep.combine(got.x, got.handle, out=combined)

        replay = w.replayable(step)
        replay()
        assert (sums[1] == w.world_size).all()
    with w.join() as successor:
        for _ in range(2):
            replay()
            assert all(out.isnan().all() for out in [*sums, combined])
        captured(w, successor)()


@cases(
    [
        workers_resize_and_suspend,
        an_operator_does,
        one_rank_grows_it_under_queued_calls,
        one_rank_grows_it_while_its_peer_waits_in_a_copy,
        an_operator_grows_it_under_calls_that_end_in_copies,
        a_timeout_is_reset,
        suspending_returns_the_gpus_memory,
        a_shrink_spares_a_graph_unless_forced,
        a_replay_after_close_gives_nan,
        a_close_during_a_capture_leaves_the_buffer_open,
    ]
)
def test_graphs_outlast_every_change(pool, kind, launch, scenario):
    pool.run(scenario, kind, launch, 2)
    assert pool.node.buffers() == []
