"""After a reset, no call meets one of another step unseen."""

import contextlib
import signal
import time

import numpy as np
import pytest

import commd
from daemon import commctl, wait_until
from pool import run_workers
from scripted import together
from threads import assert_works, in_background, join, join_all, on_all
from worker import torch

ONES = np.ones((1, 16), np.float32)


def test_a_reset_of_a_sound_buffer_waits_for_every_rank(host, launch):
    first, second = join_all(host, 2, launch=launch)
    assert_works([first, second])
    waiting = in_background(first.reset, step=5)
    time.sleep(0.3)
    assert not waiting.done()
    assert second.reset() == waiting.result() == [(0, 1, 5), (1, 1, None)]
    assert_works([first, second])


def test_a_reset_fails_the_peer_that_makes_a_call_instead(plain_node, launch, spawn_group):
    first, second = spawn_group(2, launch=launch)
    first.begin("tp.reset()")
    assert f"rank 0 (pid {first.process.pid}) called reset() instead" in second.do("total(100)")
    assert second.do("tp.reset()") == first.result()
    assert together([first, second], "total()") == [2, 2]


def test_a_reset_that_is_given_up_fails_the_buffer(host):
    first, second = join_all(host, 2, join_timeout=1)
    with pytest.raises(commd.DeadlineError, match=r"rank 1 .* did not ask to reset"):
        first.reset()
    with pytest.raises(commd.AbortedError, match=r"rank 0 .* gave up"):
        second.all_reduce(ONES)


def test_every_rank_gets_the_same_account(plain_node, launch, spawn, spawn_group):
    group = spawn_group(3, launch=launch)
    together(group, "[total() for _ in range(3)]")
    group[0].begin("total()")
    group[2].kill()
    assert "went away" in group[0].result()
    group[0].begin("tp.reset(step=41)")
    group[1].begin("tp.reset(step=40)")
    group[2] = spawn().begin_join(2, 3, launch=launch)
    account = [[0, 3, 41], [1, 3, 40]]
    assert [worker.result() for worker in group] == [account, account, None]
    assert together(group, "tp.stops") == [account] * 3


def test_the_account_shows_a_rank_that_got_further(host):
    group = [
        in_background(
            commd.connect(host.socket).moe_buffer,
            "ep",
            rank=rank,
            world_size=2,
            max_tokens=4,
            hidden=16,
            num_experts=2,
            top_k=1,
            dtype="float32",
        )
        for rank in (0, 1)
    ]
    group = [joining.result() for joining in group]
    outcomes = []
    for call in [
        in_background(ep.dispatch, ONES, np.array([[1]]), rows=(2, 1)[ep.rank]) for ep in group
    ]:
        outcomes.append(int(call.exception() is None))
    assert outcomes[1] == 0
    account = [(rank, completed, None) for rank, completed in enumerate(outcomes)]
    assert on_all(group, commd.MoeBuffer.reset) == [account] * 2


def test_after_an_operators_reset_a_rank_that_missed_the_fault_is_told(
    plain_node, launch, spawn_group
):
    prompt, slow = spawn_group(2, launch=launch, timeout=0.3)
    assert "timed out" in prompt.do("total()")
    plain_node.json("reset", "tp")
    told = slow.do("total()")
    assert "an operator has reset it" in told
    assert "timed out" in told
    together([prompt, slow], "tp.set_timeout(30)")
    assert together([prompt, slow], "total(1000)") == [2000, 2000]


@pytest.mark.parametrize("calls", [(3, 1), (3, 0), (0, 0), (2, 2)])
def test_ranks_that_drop_failed_steps_stay_in_step_over_an_operators_reset(host, launch, calls):
    def run(tp, steps):
        sums = {}
        for step in steps:
            with contextlib.suppress(commd.AbortedError):
                sums[step] = tp.all_reduce(ONES * 10**step)[0, 0]
        return sums

    *survivors, leaver = join_all(host, 3, launch=launch)
    leaver.close()
    for tp in survivors:
        assert run(tp, range(calls[tp.rank])) == {}
    replacement = in_background(join, host, 2, 3)
    wait_until(lambda: host.describe()["ranks"][2]["awaiting_reset"])
    host.json("reset", "tp")
    first = max(*calls, 1)
    group, starts = [*survivors, replacement.result()], [*calls, first]
    expected = {step: 3 * 10**step for step in range(first, 6)}
    assert on_all(group, lambda tp: run(tp, range(starts[tp.rank], 6))) == [expected] * 3


def test_an_operators_reset_does_not_forget_a_rank_that_dies_during_it(host, spawn, spawn_group):
    survivor, second, first = spawn_group(3)
    first.kill()
    replacement = spawn().begin_join(2, 3)
    wait_until(lambda: host.describe()["ranks"][2]["awaiting_reset"])
    replacement.process.send_signal(signal.SIGSTOP)
    reset = in_background(host.ctl, "reset", "tp")
    time.sleep(0.5)
    second.kill()
    wait_until(lambda: not host.describe()["ranks"][1]["attached"])
    replacement.process.send_signal(signal.SIGCONT)
    assert reset.result().returncode != 0
    assert "went away without closing it" in survivor.do("total()")


def replay_after_a_missed_fault(worker):
    tp = worker.join(timeout=1)
    x = torch.ones(2, 16, dtype=torch.bfloat16, device=worker.device)
    out = torch.zeros_like(x)
    replay = worker.replayable(lambda: tp.all_reduce(x, out=out))
    worker.meet()
    if worker.rank == 0:
        replay()
        worker.sync()
        with pytest.raises(commd.DeadlineError):
            tp.check()
        assert commctl("reset", "tp").returncode == 0
        x *= 1000
    worker.meet()
    replay()
    worker.sync()
    assert out.isnan().all()
    with pytest.raises(commd.AbortedError, match="may be behind its peers"):
        tp.check()
    tp.set_timeout(60)
    tp.reset()
    replay()
    assert (out == 1000).all()  # In bfloat16.


@pytest.mark.parametrize("node", ["cuda", "mps"], indirect=True)
def test_a_graph_of_a_rank_that_missed_the_fault_gives_no_sum(node, launch):
    run_workers(node, launch, 2, [replay_after_a_missed_fault])


@pytest.mark.parametrize("refusals", [127, 256])
def test_no_number_of_refused_calls_lets_ranks_pair_again(
    plain_node, launch, refusals, spawn_group
):
    ahead, behind = spawn_group(2, launch=launch)
    for _ in range(refusals):
        assert "Error" in ahead.do("tp.all_reduce(None)")
    for error in together([ahead, behind], "total()"):
        assert "refused for bad arguments" in error


def test_ranks_may_refuse_any_number_of_calls_alike(host, launch):
    def refuse(tp):
        for _ in range(1000):
            with pytest.raises(commd.InvalidArgumentError):
                tp.all_reduce(None)

    group = join_all(host, 2, launch=launch)
    on_all(group, refuse)
    assert_works(group)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_reset_goes_on_over_a_restart(host, how):
    first, second = join_all(host, 2)
    waiting = in_background(first.reset, step=1)
    time.sleep(0.2)
    host.restart(how)
    assert second.reset(step=2) == waiting.result() == [(0, 0, 1), (1, 0, 2)]
    assert host.describe()["generation"] == "2"
    assert_works([first, second])


def test_an_operator_cannot_change_what_attached_workers_compute(host):
    spec = {"max_tokens": 4, "hidden": 16, "num_experts": 4, "top_k": 2, "dtype": "float32"}
    ep = commd.connect(host.socket).moe_buffer("ep", rank=0, world_size=1, **spec)
    tp = join(host)
    changes = [("ep", "--num-experts=8"), ("ep", "--top-k=3"), ("ep", "--top-k=1")]
    for name, change in [*changes, ("ep", "--dtype=bf16"), ("tp", "--dtype=bf16")]:
        for flags in ([], ["--force"]):
            assert "only their own resize()" in host.refusal("resize", name, change, *flags)
        assert host.ctl("resize", name, change, "--dry-run").returncode == 4
    host.json("resize", "ep", "--max-tokens=64", "--num-experts=4")
    assert (ep.num_experts, ep.top_k, ep.max_tokens, tp.dtype) == (4, 2, 64, "float32")
