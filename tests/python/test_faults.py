"""Failures are loud, name their cause, and leave no process waiting."""

import os
import signal
import time

import pytest

import commd
from daemon import commctl, commctl_json, wait_until
from pool import cases, run_workers
from worker import torch


def expect_failure(w, tp, x, error, words):
    """On a GPU the call returns at once, and the failure shows when the stream has run it."""
    out = torch.zeros_like(x)
    with pytest.raises(error, match=words):  # noqa: PT012
        tp.all_reduce(x, out=out)
        w.sync()
        tp.check()
    assert out.isnan().all()
    with pytest.raises(error, match=words):
        tp.all_reduce(x)


def a_missing_rank_is_named(w):
    with w.join() as tp:
        case = w.case(4, 64)
        case.check_sum(tp.all_reduce(case.x))
        tp.set_timeout(0.3)
        if w.rank != 1:
            words = r'"tp": all_reduce #2 timed out after 0.3 s; rank 1 \(pid \d+\) is still at #1'
            expect_failure(w, tp, case.x, commd.DeadlineError, words)
        w.meet()


def ranks_that_disagree_are_told(w):
    with w.join() as tp:
        x = w.case(4 + w.rank, 64).x
        expect_failure(w, tp, x, commd.MismatchError, r"(?=.*4 x 64 bfloat16)(?=.*5 x 64 bfloat16)")


def a_refused_call_fails_the_peers_that_made_it(w):
    with w.join() as tp:
        x = w.case(4, 64).x
        if w.rank == 0:
            expect_failure(w, tp, x, commd.MismatchError, "call of rank 1 .* was refused")
        else:
            with pytest.raises(
                commd.InvalidArgumentError, match="float32, but the buffer is for bfloat16"
            ):
                tp.all_reduce(x.float())
        w.meet()


def a_call_that_all_refuse_does_no_harm(w):
    with w.join() as tp:
        case = w.case(4, 64)
        wrong = [case.x.t(), case.x.double(), "x", case.x.cpu() if w.on_gpu else case.x.to("meta")]
        for x in wrong:
            with pytest.raises(commd.InvalidArgumentError):
                tp.all_reduce(x)
        case.check_sum(tp.all_reduce(case.x))


def nobody_waits_for_a_rank_that_closed(w):
    with w.join() as tp:
        x = w.case(4, 64).x
        if w.rank == 0:
            expect_failure(w, tp, x, commd.AbortedError, "rank 1 .* closed the buffer")


def a_graph_survives_a_forced_destroy(w):
    with w.join() as tp:
        case = w.case(4, 64)
        out = torch.zeros_like(case.x)
        replay = w.replayable(lambda: tp.all_reduce(case.x, out=out))
        replay()
        case.check_sum(out)
        w.meet()
        if w.rank == 0:
            refused = commctl("destroy", "tp")
            assert refused.returncode != 0
            assert "in use by ranks 0, 1" in refused.stderr
            assert commctl("destroy", "tp", "--force").returncode == 0
        w.meet()
        time.sleep(0.3)  # The slots are unmapped by now.
        if w.on_gpu:
            for _ in range(3):
                replay()
            assert out.isnan().all()
        with pytest.raises(commd.AbortedError, match="destroyed"):
            tp.check()


def overlapping_graphs_are_refused(w):
    if not w.on_gpu:
        return
    with w.join() as tp:
        x = w.case(4, 64).x
        outs = [torch.zeros_like(x) for _ in range(2)]
        replays = [w.replayable(lambda out=out: tp.all_reduce(x, out=out)) for out in outs]
        tp.set_timeout(3)
        w.meet()
        if w.rank == 0:
            for replay in replays:
                with torch.cuda.stream(torch.cuda.Stream()):
                    replay()
            w.sync()
            assert all(out.isnan().all() for out in outs)
            with pytest.raises(commd.ConflictError, match="overlapped another operation of rank 0"):
                tp.check()
        w.meet()


@cases(
    [
        a_missing_rank_is_named,
        ranks_that_disagree_are_told,
        a_refused_call_fails_the_peers_that_made_it,
        a_call_that_all_refuse_does_no_harm,
        nobody_waits_for_a_rank_that_closed,
        a_graph_survives_a_forced_destroy,
        overlapping_graphs_are_refused,
    ]
)
def test_failed_calls_poison_their_outputs_and_say_why(pool, kind, launch, scenario):
    pool.run(scenario, kind, launch, 2)
    assert pool.node.buffers() == []


def die_with_a_forked_child_alive(w):
    tp = w.join()
    x = w.case(4, 64).x
    w.meet()
    if w.rank == 0:
        tp.set_timeout(5)
        return expect_failure(w, tp, x, commd.AbortedError, r"rank 1 \(pid \d+\) went away")

    def operations_of_rank_0():
        return commctl_json("describe", "tp")["buffer"]["ranks"][0]["operation"]

    # A call that came after the death would be refused, and leave its output alone.
    wait_until(lambda: operations_of_rank_0() == "1")
    if os.fork() == 0:
        time.sleep(7)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_worker_is_named_even_if_its_child_lives_on(plain_node, launch):
    run_workers(plain_node, launch, 2, [die_with_a_forked_child_alive], may_die={1})
    wait_until(lambda: plain_node.buffers() == [])


def stop_the_daemon(w, pid):
    with w.join(timeout=0.5) as tp:
        x = w.case(4, 64).x
        os.kill(pid, signal.SIGSTOP)
        try:
            time.sleep(0.1)
            expect_failure(w, tp, x, commd.DeadlineError, "the daemon has stalled or gone")
        finally:
            os.kill(pid, signal.SIGCONT)


def test_a_stalled_daemon_meets_the_deadline(plain_node):
    run_workers(plain_node, "daemon", 1, [stop_the_daemon], plain_node.process.pid)
