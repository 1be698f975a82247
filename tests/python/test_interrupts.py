"""Every blocked call can be ended, and what its caller gave up is never done later."""

import signal
import subprocess
import time

import numpy as np
import pytest

import commd
from daemon import BIN, wait_until
from scripted import together
from threads import in_background, on_all

MOE = {"num_experts": 2, "top_k": 2}
# On a GPU the last has the caller wait in the library, for the counts.
BLOCKED = {
    "suspend": ({}, "tp.suspend()"),
    "shrink": ({}, "tp.resize(max_tokens=1)"),
    "reset": ({}, "tp.reset()"),
    "operation": (MOE, "wait_for_counts()"),
}


@pytest.fixture(params=BLOCKED)
def blocked(request, plain_node, launch, spawn_group):
    """A worker, its late peer, and a call that would wait ten minutes for that."""
    options, call = BLOCKED[request.param]
    return *spawn_group(2, launch=launch, timeout=600, **options), call


def test_ctrl_c_ends_it_and_the_group_can_go_on(blocked):
    worker, late, call = blocked
    worker.begin(call)
    time.sleep(0.5)
    worker.process.send_signal(signal.SIGINT)
    assert worker.result() == "KeyboardInterrupt"
    assert not any("Error" in str(stops) for stops in together([worker, late], "tp.reset()"))
    assert together([worker, late], "round_trip()" if "counts" in call else "total()") == [2, 2]


@pytest.mark.parametrize(("handler", "status"), [("sys.exit(3)", 3), ("tp.close()", None)])
def test_a_signal_handler_ends_it(blocked, handler, status):
    worker, _, call = blocked
    worker.do(f"signal.signal(signal.SIGTERM, lambda *_: {handler})")
    worker.begin(call)
    time.sleep(0.5)
    worker.process.terminate()
    if status is None:
        assert "was closed while this call was waiting" in worker.result()
    else:
        assert worker.process.wait(60) == status


@pytest.mark.parametrize("ending", ["tp.close()", "sys.exit(3)"])
def test_close_and_exit_end_it_in_another_thread(plain_node, blocked, ending):
    worker, late, call = blocked
    worker.do(f"threading.Thread(target=lambda: {call}, daemon=True).start()")
    time.sleep(0.5)
    worker.begin(ending)
    assert worker.result() is None if "close" in ending else worker.process.wait(60) == 3
    assert "AbortedError" in late.do("round_trip()" if "counts" in call else "total()")


def test_the_peer_of_an_interrupted_operation_gets_no_sum_of_the_next(host, launch, spawn_group):
    worker, late = spawn_group(2, launch=launch, timeout=600)
    worker.begin("total()")
    wait_until(lambda: host.describe()["ranks"][0]["operation"] == "1")
    worker.process.send_signal(signal.SIGINT)
    assert worker.result() == "KeyboardInterrupt"
    for error in together([worker, late], "total(1000)"):
        assert f"rank 0 (pid {worker.process.pid}) gave up a call" in error


@pytest.mark.parametrize("plain_node", ["cuda"], indirect=True)
def test_ctrl_c_ends_a_close_that_waits_for_a_late_peer(plain_node, launch, spawn_group):
    worker, _ = spawn_group(2, launch=launch, timeout=600)
    worker.do("tp.all_reduce(torch.ones(2, 16, device='cuda'))")
    worker.begin("tp.close()")
    time.sleep(0.5)
    worker.process.send_signal(signal.SIGINT)
    assert (worker.result(), worker.do("tp.close()")) == ("KeyboardInterrupt", None)


@pytest.mark.parametrize(
    "call", ["tp.resize(max_tokens=99)", "commd.connect().destroy('tp', force=True)"]
)
def test_a_request_to_a_stopped_daemon_can_be_ended_and_is_then_not_done(host, call, spawn_group):
    (worker,) = spawn_group(1)
    before = host.describe()
    host.process.send_signal(signal.SIGSTOP)
    worker.begin(call)
    time.sleep(0.5)
    worker.process.send_signal(signal.SIGINT)
    assert worker.result() == "KeyboardInterrupt"
    host.process.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    assert host.describe() == before


def test_an_operators_request_that_was_given_up_is_not_done(host, spawn_group):
    group = spawn_group(2)
    group[1].process.send_signal(signal.SIGSTOP)
    for request in (["resize", "tp", "--max-tokens=9000"], ["suspend", "tp"]):
        with pytest.raises(subprocess.TimeoutExpired):
            subprocess.run([BIN / "commctl", *request], env=host.env, timeout=0.5, check=False)
    group[1].process.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    assert together(group, "[tp.max_tokens, total()]") == [[8, 2]] * 2


def test_a_suspend_that_one_rank_gave_up_does_not_count_for_the_next(host, spawn_group):
    first, second = spawn_group(2)
    first.begin("tp.suspend()")
    time.sleep(0.3)
    first.process.send_signal(signal.SIGINT)
    assert first.result() == "KeyboardInterrupt"
    assert "did not ask to suspend" in second.do("[tp.set_timeout(0.5), tp.suspend()]")
    assert host.state() == "ready"


def test_a_worker_that_is_stopped_while_it_joins_holds_up_no_member(host, spawn):
    spec = {"max_tokens": 8, "hidden": 16, "dtype": "float32", "num_experts": 3, "top_k": 1}
    spec |= {"world_size": 3, "elastic": True, "first_ranks": [0, 1]}
    client = commd.connect(host.socket)
    group = [in_background(client.moe_buffer, "tp", rank=rank, **spec) for rank in (0, 1)]
    group = [joining.result() for joining in group]
    newcomer = spawn().begin_join(2, **spec)
    wait_until(lambda: host.describe()["ranks"][2]["awaiting_reset"])
    newcomer.process.send_signal(signal.SIGSTOP)
    admission = in_background(host.ctl, "admit", "tp", 2, "--force")

    def step(ep):
        got = ep.dispatch(np.ones((1, 16), np.float32), np.array([[1 - ep.rank]]))
        return ep.combine(got.x, got.handle)[0, 0]

    time.sleep(0.5)
    assert on_all(group, step) == [1, 1]
    assert not admission.done()
    group[0].resize(max_tokens=99)
    assert "rank 2" in admission.result().stderr
    newcomer.process.send_signal(signal.SIGCONT)
    wait_until(lambda: host.ctl("admit", "tp", 2, "--force").returncode == 0)
    assert newcomer.result() is None


def test_a_handler_may_close_a_buffer_that_an_outer_call_waits_in(host, spawn_group):
    worker, late = spawn_group(2, timeout=600)
    together([worker, late], "outer = tp")
    for rank, one in enumerate([worker, late]):
        one.begin_join(rank, 2, "inner", timeout=600)
    assert (worker.result(), late.result()) == (None, None)
    worker.do("signal.signal(signal.SIGUSR1, lambda *_: tp.barrier())")
    worker.do("signal.signal(signal.SIGUSR2, lambda *_: [outer.close(), tp.close()])")
    worker.begin("outer.barrier()")
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        time.sleep(0.3)
        worker.process.send_signal(number)
    assert "was closed while this call was waiting" in worker.result()


def test_ctrl_c_is_not_lost_in_an_operation_that_then_ends_well(host, spawn_group):
    (worker,) = spawn_group(1, launch="daemon", max_tokens=8192, hidden=4096, arena_bytes=1 << 28)
    worker.do("x = tp.empty((8192, 4096)); weight = tp.empty(4096)")
    for _ in range(5):
        worker.begin("[tp.all_reduce_rmsnorm(x, None, weight, out=x) is None for _ in range(999)]")
        time.sleep(0.3)
        worker.process.send_signal(signal.SIGINT)
        assert worker.result() == "KeyboardInterrupt"
        worker.do("tp.reset()")


@pytest.mark.parametrize("plain_node", ["cuda"], indirect=True)
def test_close_ends_a_call_that_a_full_launch_queue_blocks(plain_node, spawn_group):
    worker, _ = spawn_group(2, launch="inline", timeout=600)
    worker.do("x = torch.ones(2, 16, device='cuda')")
    flood = "[tp.all_reduce(x, out=x) is None for _ in range(10**6)]"
    worker.do(f"threading.Thread(target=lambda: {flood}, daemon=True).start()")
    time.sleep(1)
    assert worker.do("tp.close()") is None
