"""Starting and stopping the daemon: readiness, waiting clients, draining, and private daemons."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import commd
from daemon import wait_until
from scripted import together
from threads import assert_works, in_background, join, join_all


@pytest.mark.parametrize("abstract", [False, True])
def test_a_supervisor_hears_when_it_is_ready_and_when_it_stops(host, abstract):
    path = str(host.socket.with_name("notify"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as news:
        news.settimeout(20)
        news.bind("\0" * abstract + path)
        host.stop()
        host.start({"NOTIFY_SOCKET": "@" * abstract + path})
        assert news.recv(99) == b"READY=1"
        assert host.json("health")["status"] == "serving"
        host.process.terminate()
        assert news.recv(99) == b"STOPPING=1"
        assert host.process.wait(10) == 0


def test_clients_wait_for_a_daemon_that_is_starting(host, capfd):
    client = commd.connect(host.socket)
    host.stop()
    spec = {"rank": 0, "world_size": 1, "max_tokens": 8, "hidden": 16, "dtype": "float32"}
    waiting = [
        in_background(join, host),
        in_background(client.all_reduce_buffer, "other", **spec),
        in_background(host.json, "health", "--wait=20"),
    ]
    wait_until(lambda: "waiting up to 30 s for a daemon at" in capfd.readouterr().err)
    assert not any(call.done() for call in waiting)
    host.start()
    assert_works([waiting[0].result()])
    assert_works([waiting[1].result()])
    assert waiting[2].result()["backend"] == "host"


def test_the_wait_has_an_end_and_can_be_interrupted(tmp_path, monkeypatch):
    monkeypatch.setenv("COMMD_JOIN_TIMEOUT", "0.2")
    with pytest.raises(commd.UnavailableError, match=r"after 0\.2 s, cannot reach a daemon"):
        commd.connect(tmp_path / "none")
    with pytest.raises(commd.InvalidArgumentError, match="wait is -1"):
        commd.connect(tmp_path / "none", wait=-1)
    # A shell's background job starts with the signal ignored.
    program = "import commd, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    program += f"commd.connect('{tmp_path}/none', wait=600)"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as waiting:
        assert b"waiting up to 600 s" in waiting.stderr.readline()
        waiting.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in waiting.communicate(timeout=20)[1]


def test_health_fails_while_the_daemon_is_stuck(host):
    host.process.send_signal(signal.SIGSTOP)
    result = host.ctl("health", "--timeout=0.2")
    host.process.send_signal(signal.SIGCONT)
    assert (result.returncode, "did not answer" in result.stderr) == (5, True)


def test_after_sigterm_the_daemon_outlives_the_last_operation(plain_node, launch, spawn_group):
    group = spawn_group(2, launch=launch)
    plain_node.process.terminate()
    wait_until(lambda: plain_node.ctl("health").returncode == 11)
    assert "is draining" in plain_node.ctl("health").stdout
    time.sleep(0.3)
    assert together(group, "[tp.resize(max_tokens=999), total()]") == [[None, 2]] * 2
    group[0].do("tp.close()")
    time.sleep(0.3)
    assert plain_node.process.poll() is None
    group[1].do("tp.close()")
    assert plain_node.process.wait(10) == 0
    assert "leaving" not in plain_node.log()


@pytest.mark.parametrize("second_signal", [False, True])
def test_a_drain_that_is_cut_short_leaves_its_workers_to_the_next_daemon(host, second_signal):
    host.restart(config=f"drain_seconds = {600 if second_signal else 0.3}")
    group = join_all(host, 2, launch="daemon")
    host.process.terminate()
    wait_until(lambda: "draining" in host.log())
    if second_signal:
        host.process.terminate()
    assert host.process.wait(10) == 0
    assert "leaving 1 buffer(s) with workers" in host.log()
    host.start()
    assert_works(group)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_private_daemon_serves_connect_and_leaves_nothing(monkeypatch):
    monkeypatch.setenv("COMMD_SOCKET", "/elsewhere")
    with commd.start_daemon(backend="host") as daemon:
        assert commd.connect().socket == daemon.socket
        tp = join(daemon)
        assert_works([tp])
    assert os.environ["COMMD_SOCKET"] == "/elsewhere"
    assert not is_running(daemon.pid)
    assert not Path(daemon.socket).parent.exists()
    assert "1 rank, 8 x 16 float32 joined" in daemon.log()
    daemon.stop()
    tp.close()


def test_a_private_daemon_that_cannot_start_says_why(tmp_path):
    (tmp_path / "bad.toml").write_text("sokcet = 1")
    before = set(Path("/tmp").glob("commd.*"))
    with pytest.raises(commd.UnavailableError, match=r"bad\.toml:1: sokcet"):
        commd.start_daemon(config=tmp_path / "bad.toml")
    with pytest.raises(commd.InvalidArgumentError, match="backend 'tpu'"):
        commd.start_daemon(backend="tpu")
    assert set(Path("/tmp").glob("commd.*")) <= before


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_a_private_daemon_ends_with_its_process_but_not_with_a_fork(ending):
    program = f"""if True:
        import commd, os, sys
        daemon = commd.start_daemon(backend="host")
        if os.fork() == 0:
            commd.connect(wait=0)
            sys.exit()
        assert os.wait()[1] == 0
        print(daemon.pid, commd.connect(wait=0).socket, flush=True)
        {ending}"""
    done = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=False)
    pid, path = done.stdout.decode().split()
    wait_until(lambda: not is_running(pid) and not Path(path).parent.exists())
