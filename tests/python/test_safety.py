"""Users are kept apart, limits hold, and garbage breaks only its own buffer."""

import contextlib
import ctypes
import os
import random
import shutil
import socket
import subprocess

import numpy as np
import pytest

import commd
from daemon import BIN, wait_until
from scripted import together
from threads import assert_works, in_background, join, join_all

SPEC = ["--world-size=1", "--max-tokens=8", "--hidden=16", "--dtype=fp32"]
OPEN = 'grace_seconds = 0\nsocket_mode = "0666"\n'


@pytest.fixture
def user(host, spawn):
    """Starts a worker with the given uid."""
    if os.getuid() != 0:
        pytest.skip("only root can be other users")
    host.socket.parent.chmod(0o755)
    host.restart(config=OPEN)

    def start(uid):
        worker = spawn()
        worker.do(f"[os.setgroups([]), os.setgid({uid}), os.setuid({uid})]")
        return worker

    return start


def ctl_as(host, uid, *args):
    # By descriptor, since the build may lie in a folder that is closed to that user.
    with open(BIN / "commctl") as program:
        return subprocess.run(
            [f"/proc/self/fd/{program.fileno()}", *args],
            pass_fds=[program.fileno()],
            user=uid,
            group=uid,
            extra_groups=[],
            env=os.environ | host.env,
            capture_output=True,
            text=True,
            check=False,
        )


def test_another_user_can_neither_see_nor_touch_a_buffer(host, user):
    first, second, stranger = user(1001), user(1001), user(1002)
    first.begin_join(0, 2)
    wait_until(lambda: host.buffers() == ["tp"])
    for options in ({}, {"hidden": 32}):
        assert "PermissionDeniedError" in stranger.begin_join(1, 2, **options).result()
    assert "InvalidArgumentError" in stranger.begin_join(7, 2).result()
    assert (second.begin_join(1, 2).result(), first.result()) == (None, None)

    assert host.describe()["owner_uid"] == 1001
    assert "tp" not in ctl_as(host, 1002, "list", "-A").stdout
    assert "tp" in ctl_as(host, 1001, "list").stdout
    for verb in (
        ["describe"],
        ["dump"],
        ["suspend"],
        ["resume"],
        ["reset"],
        ["resize", "--hidden=1"],
    ):
        assert ctl_as(host, 1002, *verb, "tp").returncode == 3
    assert "does not exist" in ctl_as(host, 1002, "destroy", "tp", "--force").stdout
    assert ctl_as(host, 1002, "create", "tp", *SPEC).returncode == 10
    assert together([first, second], "total()") == [2, 2]

    host.restart()
    assert together([first, second], "total()") == [2, 2]
    assert host.describe()["owner_uid"] == 1001


def test_the_spec_and_the_admin_list_let_others_in(host, user):
    host.restart(config=OPEN + "admin_uids = [1003]")
    owner, guest = user(1001).begin_join(0, 2, allowed_uids=[1002]), user(1002)
    wait_until(lambda: "tp" in ctl_as(host, 1002, "list").stdout)
    assert (guest.begin_join(1, 2).result(), owner.result()) == (None, None)
    assert together([owner, guest], "total()") == [2, 2]
    assert host.buffers() == []
    assert ctl_as(host, 1003, "suspend", "tp").returncode == 0


def test_a_user_is_held_to_its_devices_and_bytes(host, user):
    rules = '[[user]]\nuid = 1001\ndevices = ["GPU-1"]\n[[user]]\nuid = 1002\nmax_bytes = "5MiB"'
    host.restart(config=f'{OPEN}[limits]\nbytes_per_uid = "1MiB"\n{rules}')
    denial = 'uid 1001 may not use device "host"; the config gives it [GPU-1]'
    assert denial in user(1001).begin_join().result()
    assert denial in ctl_as(host, 1001, "create", "tp", *SPEC).stderr
    assert "its limit is 1.0 MiB" in user(1003).begin_join().result()
    worker = user(1002)
    assert worker.begin_join().result() is None
    assert "uid 1002 has 3.6 MiB in use, and its limit is 5.0 MiB" in worker.do(
        "tp.resize(arena_bytes=3 << 20)"
    )


def test_the_sockets_group_decides_who_may_connect(host, user):
    host.restart(config="socket_group = 1001")
    assert user(1001).begin_join().result() is None
    assert "PermissionDeniedError: uid 1002 may not connect" in user(1002).begin_join().result()


def test_a_worker_in_other_namespaces_attaches(host, launch, spawn, monkeypatch):
    prefix = [
        "unshare",
        "--user",
        "--map-current-user",
        "--pid",
        "--ipc",
        "--mount",
        "--net",
        "--mount-proc",
        "--kill-child",
    ]
    monkeypatch.setenv("LSAN_OPTIONS", "detect_leaks=0")  # Its tracer cannot attach in there.
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("no user namespaces")
    group = [spawn(prefix).begin_join(rank, 2, launch=launch) for rank in range(2)]
    assert [worker.result() for worker in group] == [None, None]
    assert [rank["pid"] for rank in host.describe()["ranks"]] == [1, 1]
    host.restart()
    assert together(group, "[tp.resize(max_tokens=9000), total()]") == [[None, 2]] * 2


def test_the_limit_on_buffers_is_stated(host):
    host.restart(config="[limits]\nbuffers = 1")
    with join(host):
        assert "has 1 buffers, and its limit is 1" in host.refusal("create", "x", *SPEC)
        with pytest.raises(commd.OutOfMemoryError, match=r"limits\.buffers"):
            join(host, name="x")
    with pytest.raises(commd.InvalidArgumentError, match="1 to 128 letters"):
        join(host, name="x" * 129)
    host.json("--namespace", "n" * 128, "create", "x" * 128, *SPEC)


def test_the_limit_on_connections_is_stated(host):
    host.restart(config="[limits]\nconnections_per_uid = 3")
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(str(host.socket))
        assert "has 3 connections, which is the limit" in host.refusal("list")
    assert host.buffers() == []


def own_pages():
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:commd" in line]
    return {(int(start, 16), int(end, 16) - int(start, 16)) for start, end in spans}


@pytest.mark.skipif("TSAN_OPTIONS" in os.environ, reason="it writes in a race on purpose")
@pytest.mark.parametrize("seed", range(3))
def test_garbage_in_shared_memory_breaks_only_that_buffer(host, launch, seed):
    bystanders = join_all(host, 2, name="other", launch=launch)
    others = own_pages()
    victims = join_all(host, 2, launch=launch, timeout=0.2)
    spans = sorted(own_pages() - others)
    stop = False

    def call(tp):
        while not stop:
            with contextlib.suppress(commd.Error):
                tp.all_reduce(np.ones((2, 16), np.float32))

    callers = [in_background(call, tp) for tp in victims]
    dice = random.Random(seed)
    for _ in range(30):
        for start, size in spans:
            # Mostly the control words, and often zeros, which clear a fault.
            at = dice.randrange(min(size, 12000) - 512)
            count = dice.choice([1, 8, 512])
            ctypes.memmove(start + at, dice.randbytes(count), count)
            if dice.random() < 0.7:
                ctypes.memset(start, 0, 8)
        assert_works(bystanders)
        assert host.ctl("dump", "tp").stdout.replace("\n", "").isprintable()
    stop = True
    host.json("destroy", "tp", "--force")
    assert [caller.result(20) for caller in callers] == [None, None]
    assert_works(bystanders)
