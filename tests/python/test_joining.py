"""Joining is all or nothing, says why it failed, and leaks nothing."""

import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

import commd
from daemon import wait_until
from threads import assert_works, in_background, join, join_all, on_all

ONES = np.ones((2, 16), np.float32)


def first_rank_waiting(host, world_size=2, **options):
    waiting = in_background(join, host, 0, world_size, **options)
    wait_until(lambda: host.buffers() == ["tp"])
    return waiting


def test_no_daemon_is_a_clear_error(tmp_path):
    with pytest.raises(commd.UnavailableError, match=r"none\.sock.*start commd"):
        commd.connect(tmp_path / "none.sock", wait=0)
    with pytest.raises(commd.InvalidArgumentError, match="has 201 bytes"):
        commd.connect("/" + "x" * 200)


def test_bad_specs_are_refused_with_their_numbers(host):
    cases = [
        ({"rank": 1}, "rank 1 is outside 0 to 0"),
        ({"rank": -1}, "rank -1 is outside"),
        ({"rank": 2**40}, "rank 1099511627776 overflows"),
        ({"world_size": 17}, "world_size 17 is outside 1 to 16"),
        ({"hidden": 32769}, "hidden 32769 is outside 1 to 32768"),
        ({"hidden": 16.0}, "hidden 16.0 is not an integer"),
        ({"max_tokens": 0}, "max_tokens 0 is outside"),
        ({"max_tokens": 2**62}, "max_tokens 4611686018427387904 is outside"),
        ({"max_tokens": 2**64}, "max_tokens 18446744073709551616 overflows"),
        ({"arena_bytes": -1}, "arena_bytes -1 is outside"),
        ({"dtype": "int8"}, "dtype 'int8' is not one of"),
        ({"launch": "fast"}, "launch 'fast' is not one of"),
        ({"timeout": 0}, "timeout is 0"),
        ({"timeout": float("nan")}, "timeout is nan"),
        ({"name": "a/b"}, 'name "a/b" must be'),
        ({"name": ""}, 'name "" must be'),
        ({"device": 0}, "the daemon runs the host backend"),
    ]
    for options, words in cases:
        with pytest.raises(commd.InvalidArgumentError, match=words):
            join(host, **options)
    assert host.buffers() == []
    assert_works([join(host)])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"rank": 0}, commd.ConflictError, r"asked for rank 0, which pid \d+ already has"),
        ({"rank": 2}, commd.InvalidArgumentError, "rank 2 is outside 0 to 1"),
        ({"hidden": 32}, commd.MismatchError, "8 x 16 float32, but 2 ranks, 8 x 32 float32"),
        ({"dtype": "float16"}, commd.MismatchError, "8 x 16 float16 was asked for"),
        ({"world_size": 3}, commd.MismatchError, "but 3 ranks"),
        ({"launch": "daemon"}, commd.MismatchError, "launch inline, but daemon"),
        ({"timeout": -1}, commd.Error, "timeout is -1"),
    ],
)
def test_one_bad_join_fails_the_rank_that_waits(host, options, error, words):
    waiting = first_rank_waiting(host, launch="inline")
    with pytest.raises(error, match=words):
        join(host, **{"rank": 1, "world_size": 2} | options)
    with pytest.raises(error, match=words):
        waiting.result()
    assert host.buffers() == []
    assert_works(join_all(host, 2))


def test_a_rank_that_comes_after_the_refusal_hears_it_too(host):
    waiting = first_rank_waiting(host, 3)
    with pytest.raises(commd.MismatchError):
        join(host, 1, 3, hidden=32)
    assert isinstance(waiting.exception(), commd.MismatchError)
    with pytest.raises(commd.MismatchError, match=r"ranks 0, 1 did not join .* 8 x 32"):
        join(host, 2, 3, join_timeout=600)


def test_a_bad_join_does_not_disturb_a_running_group(host):
    group = join_all(host, 2)
    with pytest.raises(commd.ConflictError):
        join(host, 1, 2)
    with pytest.raises(commd.MismatchError):
        join(host, 1, 2, hidden=32)
    assert_works(group)


def test_the_join_timeout_names_who_is_missing(host):
    # The daemon waits for what is left once the worker has connected.
    with pytest.raises(commd.DeadlineError, match=r"0, 2 did not join within 0\.(2|[01]\d*) s"):
        join(host, 1, 3, join_timeout=0.2)
    assert host.buffers() == []


def test_no_memory_fails_every_rank_and_leaks_nothing(node):
    huge = {"max_tokens": 2**26, "hidden": 32768}
    assert (
        "no room for"
        in node.ctl(
            "create", "tp", "--world-size=2", "--max-tokens=67108864", "--hidden=32768"
        ).stderr
    )
    assert node.buffers() == []
    if node.backend == "host":
        for rank in [in_background(join, node, rank, 2, **huge) for rank in range(2)]:
            with pytest.raises(commd.OutOfMemoryError, match=r"no room for 96\.0 TiB"):
                rank.result()
        assert node.buffers() == []


def test_running_out_of_descriptors_midway_leaks_none(host):
    host.restart_with_unknown_files()
    before = host.open_files()
    _, hard = resource.prlimit(host.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(host.process.pid, resource.RLIMIT_NOFILE, (before + 20, hard))
    result = host.ctl("create", "tp", "--world-size=16", "--max-tokens=8", "--hidden=16")
    assert result.stderr.rstrip().endswith("Too many open files")
    wait_until(lambda: host.open_files() <= before)


def test_buffers_come_and_go_without_leaking(host, launch):
    def own_resources():
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("memfd:commd")

    def cycle():
        group = join_all(host, 2, launch=launch)
        assert_works(group)
        on_all(group, commd.AllReduceBuffer.close)

    cycle()
    daemon_files, (own_files, own_maps) = host.open_files(), own_resources()
    for _ in range(30):
        cycle()
    wait_until(lambda: host.open_files() <= daemon_files and own_resources()[0] <= own_files)
    assert own_resources()[1] <= own_maps


def test_a_rank_may_rejoin_before_its_peer_has_closed(host):
    first, second = join_all(host, 2)
    first.close()
    early = in_background(join, host, 0, 2, hidden=32)
    assert host.json("describe", "tp")["buffer"]["state"] == "BUFFER_STATE_CLOSING"
    second.close()
    assert_works([join(host, 1, 2, hidden=32), early.result()])


def test_dropping_the_last_reference_frees_the_buffer(host):
    buffer = join(host)
    assert host.buffers() == ["tp"]
    del buffer
    assert host.buffers() == []


def test_namespaces_keep_equal_names_apart(host):
    buffers = [join(host, namespace=name, hidden=size) for name, size in [("a", 16), ("b", 32)]]
    assert host.buffers() == []
    assert [b["key"]["namespace"] for b in host.json("list", "-A")["buffers"]] == ["a", "b"]
    assert_works(buffers[:1])


def test_an_operators_buffer_serves_one_group_after_another(host):
    spec = ["--world-size=2", "--max-tokens=8", "--hidden=16", "--dtype=fp32"]
    host.json("create", "tp", *spec)
    for launch in ("inline", "daemon"):
        group = join_all(host, 2, launch=launch)
        assert_works(group)
        assert not group[0].empty((8, 16), framework="numpy").any()
        group[0].empty((8, 16), framework="numpy").fill(1)
        on_all(group, commd.AllReduceBuffer.close)
        assert host.json("describe", "tp")["buffer"]["state"] == "BUFFER_STATE_IDLE"


def test_the_environment_supplies_defaults(host, monkeypatch):
    monkeypatch.setenv("COMMD_SOCKET", str(host.socket))
    monkeypatch.setenv("COMMD_NAMESPACE", "pod")
    monkeypatch.setenv("COMMD_LAUNCH", "inline")
    spec = {"rank": 0, "world_size": 1, "max_tokens": 1, "hidden": 1}
    with commd.connect().all_reduce_buffer("tp", **spec) as tp:
        assert tp.launch == "inline"
        assert host.buffers() == ["tp"]
    for variable in ("COMMD_TIMEOUT", "COMMD_JOIN_TIMEOUT", "COMMD_LAUNCH", "COMMD_ON_FAULT"):
        with monkeypatch.context() as patch:
            patch.setenv(variable, "10 min")
            with pytest.raises(commd.InvalidArgumentError, match=f'{variable}.*"10 min"'):
                commd.connect().all_reduce_buffer("tp", **spec)


def start_script(host, world_size, options="", then=""):
    script = f"""import commd, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
tp = commd.connect().all_reduce_buffer("tp", rank=0, world_size={world_size}, max_tokens=8,
                                       hidden=16, dtype="float32", {options})
{then}"""
    process = subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | host.env, stderr=subprocess.PIPE, text=True
    )
    wait_until(lambda: host.buffers() == ["tp"])
    return process


def test_a_waiting_join_can_be_interrupted(host):
    process = start_script(host, 2)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=20)[1]
    wait_until(lambda: host.buffers() == [])


def test_a_script_that_ends_without_closing_is_not_taken_for_a_crash(host):
    process = start_script(host, 2)
    with join(host, 1, 2) as tp:
        assert process.communicate(timeout=20)[1] == ""
        tp.check()


def test_on_fault_exit_ends_a_process_that_never_asks(host):
    process = start_script(host, 2, 'on_fault="exit"', "time.sleep(60)")
    with join(host, 1, 2):
        host.json("destroy", "tp", "--force")
        assert 'buffer "tp": it was destroyed' in process.communicate(timeout=20)[1]
    assert process.returncode == 70


def test_a_late_rank_is_reported_before_the_deadline(host, capfd):
    first, second = join_all(host, 2, timeout=60)
    waiting = in_background(first.all_reduce, ONES)
    wait_until(lambda: "#1 has waited 10 s; rank 1 (pid" in capfd.readouterr().err, 30)
    np.testing.assert_array_equal(second.all_reduce(ONES), waiting.result())
