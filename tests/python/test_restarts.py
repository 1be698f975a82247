"""A new daemon takes over from one that was stopped or killed."""

import json
import shutil
import signal
import time

import pytest

import commd
from daemon import BIN, wait_until
from scripted import together
from threads import assert_works, in_background, join, join_all, on_all

SPEC = ["--world-size=2", "--max-tokens=8", "--hidden=16", "--dtype=fp32"]
# Until a worker is told to stop, which it tells the others through the sum.
TRAFFIC = """next(step for step in range(10**9) if
    (got := total(step % 1000 + 0.125 * os.path.exists({flag!r}))) != 2 * (step % 1000)
    and (0 < got - 2 * (step % 1000) <= 0.25 or 1 / 0))""".replace("\n", " ")

either_signal = pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["int", "kill"])


def record_of(host):
    return host.socket.with_suffix(".sock.state") / "default.d" / "tp.json"


@either_signal
def test_traffic_goes_on_across_restarts(plain_node, launch, how, spawn_group, tmp_path):
    group = spawn_group(2, launch=launch)
    flag = tmp_path / "stop"
    for worker in group:
        worker.begin(TRAFFIC.format(flag=str(flag)))
    for restart in range(5):
        time.sleep(0.05)
        plain_node.restart(how)
        wait_until(lambda: plain_node.state() in ("ready", "failed"))
        plain_node.json("resize", "tp", "--max-tokens", 3000 * (restart + 1))
    flag.touch()
    results = [worker.result() for worker in group]
    if (launch, how) == ("daemon", signal.SIGKILL) and plain_node.state() == "failed":
        assert all("its successor could not go on" in result for result in results)
        together(group, "tp.reset()")
    else:
        assert results[0] == results[1] > 0
    assert together(group, "total()") == [2, 2]


@either_signal
def test_a_post_and_a_request_wait_for_the_successor(host, how):
    group = join_all(host, 2, launch="daemon")
    other = join(host, name="other")
    assert_works(group)
    host.process.send_signal(how)
    host.process.wait()
    waiting = [in_background(assert_works, group), in_background(other.suspend)]
    time.sleep(0.3)
    assert not any(call.done() for call in waiting)
    host.start()
    assert [call.result() for call in waiting] == [None, None]
    host.restart(how)
    other.resume()
    assert_works([other])


def test_with_no_successor_a_post_meets_its_deadline(host):
    tp = join(host, launch="daemon", timeout=0.3)
    host.stop()
    with pytest.raises(commd.DeadlineError, match="there is no daemon: start commd"):
        assert_works([tp])
    with pytest.raises(commd.UnavailableError, match="cannot reach a daemon"):
        tp.suspend()


def test_a_worker_that_dies_between_daemons_is_noticed(plain_node, launch, spawn, spawn_group):
    survivor, victim = spawn_group(2, launch=launch)
    plain_node.stop()
    survivor.begin("total()")
    victim.kill()
    assert f"rank 1 (pid {victim.process.pid}) went away" in survivor.result()
    plain_node.start()
    replacement = spawn().begin_join(1, 2)
    assert (survivor.do("len(tp.reset())"), replacement.result()) == (1, None)
    assert together([survivor, replacement], "total()") == [2, 2]


@pytest.mark.parametrize("plain_node", ["cuda"], indirect=True)
def test_a_daemon_whose_gpu_context_has_failed_exits(plain_node, spawn_group, tmp_path):
    group = spawn_group(2, launch="daemon")
    trigger = tmp_path / "now"
    preload = {"LD_PRELOAD": BIN.parent / "lib/libgpu_fault.so", "GPU_FAULT_TRIGGER": trigger}
    plain_node.stop()
    plain_node.start(preload)
    assert together(group, "total()") == [2, 2]
    trigger.touch()
    assert plain_node.process.wait(30) == 1
    assert "exiting, so that a new daemon can take over" in plain_node.log()
    plain_node.start()
    assert together(group, "total()") == [2, 2]


def test_stopped_workers_may_come_back_late(host, launch, spawn_group):
    group = spawn_group(2, launch=launch)
    for worker in group:
        worker.process.send_signal(signal.SIGSTOP)
    host.restart()
    assert host.state() == "recovering"
    wait_until(lambda: host.buffers() == [])
    group[0].process.send_signal(signal.SIGCONT)
    wait_until(lambda: host.state() == "recovering")
    assert "did not come back" in host.refusal("suspend", "tp")
    group[1].process.send_signal(signal.SIGCONT)
    assert together(group, "total()") == [2, 2]


def test_a_buffer_destroyed_while_its_worker_was_away_stays_destroyed(host, spawn_group):
    (worker,) = spawn_group(1, launch="daemon")
    worker.process.send_signal(signal.SIGSTOP)
    host.restart()
    host.json("destroy", "tp", "--force")
    worker.process.send_signal(signal.SIGCONT)
    assert "successor could not go on" in worker.do("total()")
    assert host.buffers() == []


def test_workers_that_close_between_daemons_leave_nothing(host):
    first, second = join_all(host, 2)
    host.stop()
    first.close()
    host.start()
    wait_until(lambda: host.state() == "closing")
    second.close()
    assert host.buffers() == []


@either_signal
def test_an_operators_buffers_stay(host, how):
    host.json("create", "tp", *SPEC, "--allowed-uids=7")
    host.json("resize", "tp", "--max-tokens=5000")
    host.json("create", "asleep", *SPEC)
    host.json("suspend", "asleep")
    host.json("create", "gone", *SPEC)
    host.json("destroy", "gone")
    before = host.json("list")
    host.restart(how)
    assert host.json("list") == before
    group = join_all(host, 2)
    host.restart(how)
    assert_works(group)
    wait_until(lambda: host.state() == "ready")
    on_all(group, commd.AllReduceBuffer.close)
    assert host.json("list") == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "",
        lambda text: text.replace('"16"', '"-16"'),
        lambda text: text.replace('"tp"', '"../x"'),
    ],
    ids=["cut", "empty", "value", "name"],
)
def test_a_damaged_record_is_reported_and_set_aside(host, damage):
    host.json("create", "fine", *SPEC)
    group = join_all(host, 2)
    host.stop()
    damaged = damage(record_of(host).read_text())
    record_of(host).write_text(damaged)
    host.start()
    assert 'tp.json" is damaged' in host.log()
    assert record_of(host).with_suffix(".json.damaged").read_text() == damaged
    assert_works(group)
    assert host.buffers() == ["fine", "tp"]


def test_workers_are_adopted_with_no_record_at_all(host):
    group = join_all(host, 2)
    host.stop()
    shutil.rmtree(record_of(host).parents[1])
    host.start()
    assert_works(group)


def test_a_record_of_format_1_opens_and_a_later_one_is_left_alone(host):
    spec = {
        "world_size": 1,
        "all_reduce": {"max_tokens": "8", "hidden": "16", "dtype": "D_TYPE_FLOAT32"},
    }
    record = {
        "key": {"namespace": "default", "name": "tp"},
        "spec": spec,
        "first_spec": spec,
        "owner_uid": 0,
        "persistent": True,
        "device_uuids": ["host"],
    }
    record_of(host).parent.mkdir()
    for version, buffers in [(2, []), (1, ["tp"])]:
        record_of(host).write_text(json.dumps(record | {"format_version": version}))
        host.restart()
        assert host.buffers() == buffers
        assert ("reads up to 1; upgrade it" in host.log()) == (version == 2)
        assert record_of(host).exists()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_join_goes_on_over_a_restart(host, how):
    early = in_background(join, host, 0, 2)
    wait_until(lambda: host.buffers() == ["tp"])
    host.restart(how)
    assert_works([join(host, 1, 2), early.result()])


def test_a_worker_that_was_out_of_descriptors_comes_back_later(host, spawn_group):
    group = spawn_group(2)
    limit = "resource.setrlimit(resource.RLIMIT_NOFILE, ({}, limits[1]))".format
    group[0].do("0; import resource; limits = resource.getrlimit(resource.RLIMIT_NOFILE)")
    group[0].do(limit(3))
    host.restart(signal.SIGKILL)
    wait_until(lambda: host.buffers() == ["tp"])
    time.sleep(0.5)
    assert [rank["attached"] for rank in host.describe()["ranks"]] == [False, True]
    group[0].do(limit("limits[0]"))
    wait_until(lambda: host.state() == "ready")
    assert together(group, "total()") == [2, 2]
