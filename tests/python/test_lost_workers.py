"""Workers that die, stop or are replaced."""

import re
import signal
import time

import pytest

from daemon import wait_until
from scripted import together


def test_survivors_are_told_and_go_on_with_a_replacement(plain_node, launch, spawn, spawn_group):
    bystanders = spawn_group(2, name="other", launch=launch)
    group = spawn_group(3, launch=launch)
    together(group, "tp.resize(max_tokens=9000)")
    for generation, victim in enumerate([1, 0], start=2):
        survivors = [worker for worker in group if worker is not group[victim]]
        for worker in survivors:
            worker.begin("total()")
        group[victim].kill()
        lost = f"rank {victim} (pid {group[victim].process.pid})"
        for worker in survivors:
            assert (
                worker.result() == f'AbortedError: buffer "tp": {lost} went away without closing it'
            )
        assert together(bystanders, "total()") == [2, 2]
        assert f"no worker has joined in place of {lost}" in plain_node.refusal("reset", "tp")
        assert f"it is without {lost}" in plain_node.refusal("suspend", "tp")

        group[victim] = spawn().begin_join(victim, 3, launch=launch)
        if victim == 1:
            wait_until(lambda: plain_node.describe()["ranks"][1]["awaiting_reset"])
            plain_node.json("reset", "tp")
        else:
            assert together(survivors, "len(tp.reset())") == [2, 2]
        assert group[victim].result() is None
        assert together(group, "[total(2), tp.max_tokens]") == [[6, 9000]] * 3
        assert plain_node.describe()["generation"] == str(generation)


@pytest.mark.parametrize("restart", [None, signal.SIGKILL])
def test_a_large_sum_reads_a_replacements_arena(plain_node, launch, spawn, spawn_group, restart):
    def sum_in_place(value):
        make = f"(x := tp.empty([520, 4096])).__setitem__(..., {value} * (tp.rank + 1))"
        return together(group, f"{make} or float(tp.all_reduce(x)[-1, -1])")

    spec = {"max_tokens": 520, "hidden": 4096, "dtype": "float16", "launch": launch}
    group = spawn_group(2, **spec)
    assert sum_in_place(1) == [3, 3]
    if restart:
        plain_node.restart(restart)
        wait_until(lambda: plain_node.state() == "ready")
        assert sum_in_place(2) == [6, 6]
    group[1].kill()
    wait_until(lambda: plain_node.state() != "ready")
    group[1] = spawn().begin_join(1, 2, **spec)
    assert group[0].do("len(tp.reset())") == 1
    assert group[1].result() is None
    assert sum_in_place(5) == [15, 15]


@pytest.mark.parametrize("plain_node", ["cuda"], indirect=True)
def test_a_worker_that_only_replays_takes_part_and_exits_on_a_fault(
    plain_node, launch, spawn_group
):
    survivor, victim = spawn_group(2, launch=launch, on_fault="exit")
    for worker in (survivor, victim):
        worker.begin("replay_for_ever()")

    def operation():
        return int(plain_node.describe()["ranks"][0]["operation"])

    wait_until(lambda: operation() > 0)
    plain_node.json("resize", "tp", "--max-tokens=90000")
    assert "mid-traffic" in plain_node.refusal("suspend", "tp")
    plain_node.restart()
    wait_until(lambda: plain_node.state() == "ready")
    before = operation()
    wait_until(lambda: operation() > before + 10)
    victim.kill()
    assert survivor.process.wait(20) == 70


def test_replacing_a_rank_that_closed_is_no_fault(host, launch, spawn, spawn_group):
    stayer, leaver = spawn_group(2, launch=launch, on_fault="exit")
    leaver.do("tp.close()")
    replacement = spawn().begin_join(1, 2)
    wait_until(lambda: host.describe()["ranks"][1]["awaiting_reset"])
    replacement.process.send_signal(signal.SIGSTOP)
    stayer.begin("tp.reset()")
    time.sleep(0.2)
    replacement.process.send_signal(signal.SIGCONT)
    assert (stayer.result(), replacement.result()) == ([[0, 0, None]], None)
    assert together([stayer, replacement], "total()") == [2, 2]


def test_a_replacement_that_dies_or_does_not_fit_changes_nothing(host, spawn, spawn_group):
    survivor, victim = spawn_group(2, launch="inline")
    victim.kill()
    wait_until(lambda: host.state() == "failed")
    misfit = spawn().begin_join(1, 2, launch="daemon", join_timeout=0.2).result()
    assert "cannot replace one, since it has launch inline, but daemon" in misfit
    doomed = spawn().begin_join(1, 2)
    wait_until(lambda: host.describe()["ranks"][1]["awaiting_reset"])
    doomed.kill()
    wait_until(lambda: not host.describe()["ranks"][1]["awaiting_reset"])
    replacement = spawn().begin_join(1, 2)
    assert (survivor.do("len(tp.reset())"), replacement.result()) == (1, None)
    assert together([survivor, replacement], "total()") == [2, 2]


def test_a_stopped_worker_is_late_not_dead(plain_node, launch, spawn_group):
    group = spawn_group(2, launch=launch)
    together(group, "total()")
    wait_until(lambda: plain_node.describe()["ranks"][1]["operation"] == "1")
    group[1].process.send_signal(signal.SIGSTOP)
    group[0].begin("total()")
    wait_until(lambda: plain_node.describe()["ranks"][1]["late"])
    ranks = [
        (rank["pid"], rank["operation"], rank["late"]) for rank in plain_node.describe()["ranks"]
    ]
    assert ranks == [(group[0].process.pid, "2", False), (group[1].process.pid, "1", True)]
    assert re.search(r"#1 +[\d.]+ s +late", plain_node.ctl("describe", "tp").stdout)
    group[1].process.send_signal(signal.SIGCONT)
    assert (group[1].do("total()"), group[0].result()) == (2, 2)


def test_a_stopped_worker_holds_up_a_change_and_pins_its_memory(host, spawn_group):
    group = spawn_group(2)
    before = host.describe()
    group[1].process.send_signal(signal.SIGSTOP)
    refusal = host.refusal("resize", "tp", "--max-tokens=9000")
    assert f"rank 1 (pid {group[1].process.pid}) did not answer" in refusal
    group[1].process.send_signal(signal.SIGCONT)
    assert host.describe() == before
    assert together(group, "[total(), tp.max_tokens]") == [[2, 8]] * 2

    group[1].process.send_signal(signal.SIGSTOP)
    host.json("destroy", "tp", "--force")
    group[0].do("tp.close()")
    assert int(host.json("devices")["uses"][0]["pinned_bytes"]) == sum(
        map(int, before["memory"].values())
    )


def test_dump_shows_the_last_operations_after_the_buffer_has_gone(plain_node, launch, spawn_group):
    group = spawn_group(2, launch=launch)
    together(group, "[total() for _ in range(20)]")
    group[0].begin("total()")
    wait_until(lambda: plain_node.describe()["ranks"][0]["operation"] == "21")
    group[1].kill()
    group[0].result()
    group[0].do("tp.close()")
    assert plain_node.buffers() == []

    (dump,) = plain_node.json("dump", "tp")["dumps"]
    assert "rank 1" in dump["buffer"]["fault"]
    numbers = [[int(op["number"]) for op in trail["operations"]] for trail in dump["trails"]]
    assert numbers == [list(range(6, 22)), list(range(5, 21))]
    text = plain_node.ctl("dump", "tp").stdout
    assert re.search(r"0 +#21 +unfinished +all_reduce of 2 x 16 float32", text)
    assert re.search(r"1 +#20 +[\d.]+ us", text)


def test_a_buffer_outlives_its_lost_workers_for_the_grace_time(host, spawn_group):
    host.restart(config="grace_seconds = 3")
    (worker,) = spawn_group(1)
    worker.kill()
    wait_until(lambda: host.state() == "idle")
    (worker,) = spawn_group(1)
    time.sleep(3.2)
    assert worker.do("total()") == 1
    worker.kill()
    (worker,) = spawn_group(1, hidden=32)
    assert worker.do("tp.max_tokens") == 8
    worker.kill()
    wait_until(lambda: host.buffers() == [])
    assert host.json("devices")["uses"][0]["used_bytes"] == "0"


def test_the_next_group_inherits_no_option_in_the_grace_time(host, spawn_group):
    def spec_after(first, second):
        for options in (first, second):
            (worker,) = spawn_group(1, **options)
            buffer = host.describe()
            worker.kill()
            wait_until(lambda: host.state() == "idle")
        host.ctl("destroy", "tp")
        return buffer["spec"] | {"launch": buffer["launch"]}

    host.restart(config="grace_seconds = 60")
    unusual = {"allowed_uids": [1002], "one_shot_max_bytes": 64, "launch": "inline"}
    for name, value in (unusual | {"arena_bytes": 0}).items():
        assert spec_after({name: value}, {}) == spec_after({}, {}), name


def test_a_forked_child_keeps_no_descriptor_of_the_buffer(host, spawn_group):
    (worker,) = spawn_group(1, launch="daemon")
    count = "os.popen(f'ls -l /proc/{os.getpid()}/fd').read().count('memfd:commd')"
    assert worker.do(count) == 5
    assert worker.do(f"os.waitpid(os.fork() or os._exit({count}), 0)[1]") == 0
