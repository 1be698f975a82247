"""No reader or client that stalls, or sends too much, blocks the daemon or makes it grow."""

import contextlib
import os
import queue
import resource
import signal
import socket
import subprocess

import grpc
import pytest

import commd
from daemon import BIN, is_sanitized, scrape, usage, wait_until
from threads import assert_works, join, join_all, on_all

MIB = 1 << 20


def come_and_go(host, count):
    spec = {"max_tokens": 1, "hidden": 16, "num_experts": 256, "top_k": 1}
    client = commd.connect(host.socket)
    for _ in range(count):
        client.moe_buffer("j" * 60, rank=0, world_size=1, **spec).close()


@contextlib.contextmanager
def paused_watchers(host, count):
    command = [BIN / "commctl", "watch", "-A"]
    watchers = [
        subprocess.Popen(command, env=host.env, stdout=subprocess.PIPE) for _ in range(count)
    ]
    try:
        with join(host, name="seen"):
            for watcher in watchers:
                while b"seen" not in watcher.stdout.readline():
                    assert watcher.poll() is None
                watcher.send_signal(signal.SIGSTOP)
        yield watchers
    finally:
        for watcher in watchers:
            watcher.kill()
            watcher.communicate()


def test_a_log_that_nobody_reads_blocks_nothing(host):
    host.stop()
    command = [BIN / "commd", "--backend=host"]
    with subprocess.Popen(command, env=os.environ | host.env, stderr=subprocess.PIPE) as daemon:
        try:
            come_and_go(host, 600)  # Several times what a pipe holds.
            assert host.ctl("health").returncode == 0
            daemon.send_signal(signal.SIGINT)
            assert daemon.wait(20) == 0
        finally:
            daemon.kill()


def test_a_paused_watcher_does_not_block_the_stop(host):
    with paused_watchers(host, 1):
        come_and_go(host, 300)
        assert host.stop() == 0


def test_paused_watchers_do_not_make_the_daemon_grow(host):
    come_and_go(host, 300)  # It remembers 256 for `dump`.
    with paused_watchers(host, 20) as watchers:
        before = usage(host.process.pid).resident_bytes
        come_and_go(host, 2000)
        assert is_sanitized() or usage(host.process.pid).resident_bytes - before < 32 * MIB
        watchers[0].send_signal(signal.SIGCONT)
        watchers[0].communicate(timeout=20)
        assert watchers[0].returncode != 0, "it must hear that it has missed events"


def test_silent_connections_do_not_block_the_metrics(host):
    port = host.serve_metrics()
    with contextlib.ExitStack() as stack:
        for _ in range(64):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert "commd_" in scrape(port)


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip], ids=["plain", "gzip"])
@pytest.mark.parametrize("size", [(64 << 10) + 1, 128 << 10, 200 * MIB])
def test_an_oversized_request_is_refused_before_it_is_held(host, size, compression):
    group = join_all(host, 2)
    before = usage(host.process.pid).peak_bytes
    with grpc.insecure_channel(f"unix:{host.socket}", [("grpc.default_authority", "commd")]) as to:
        with pytest.raises(grpc.RpcError) as refusal:
            to.unary_unary("/commd.v1.BufferService/GetBuffer")(
                bytes(size), timeout=20, compression=compression
            )
        expected = "UNIMPLEMENTED" if compression else "RESOURCE_EXHAUSTED"
        assert refusal.value.code().name == expected, refusal.value.details()
        assert to.unary_unary("/commd.v1.BufferService/ListDevices")(b"", timeout=20)
    assert is_sanitized() or usage(host.process.pid).peak_bytes - before < 32 * MIB
    assert_works(group)


def test_idle_workers_take_no_thread_of_the_daemon_and_never_wake(host, spawn_group):
    (worker,) = spawn_group(1)
    threads = usage(host.process.pid).threads
    join_many = (
        "commd.connect().all_reduce_buffer(f'b{n}', rank=0, world_size=1, max_tokens=1, hidden=1)"
    )
    assert worker.do(f"len(many := [{join_many} for n in range(50)])") == 50
    wait_until(lambda: usage(host.process.pid).threads <= threads + 4)

    def is_asleep():
        before = usage(worker.process.pid).wakes
        worker.do("time.sleep(1)")
        return usage(worker.process.pid).wakes - before < 50

    wait_until(is_asleep)


def test_host_memory_that_has_been_promised_is_not_promised_again(host):
    quarter = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // 4
    spec = ["--world-size=1", "--max-tokens=1", "--hidden=1", f"--arena-bytes={quarter}"]
    results = [host.ctl("create", f"b{number}", *spec) for number in range(4)]
    assert results[-1].returncode != 0
    assert "the host has" in results[-1].stderr


def test_a_user_who_takes_all_descriptors_hears_the_limit_and_can_be_relieved(host):
    hard = resource.prlimit(host.process.pid, resource.RLIMIT_NOFILE)[1]
    resource.prlimit(host.process.pid, resource.RLIMIT_NOFILE, (256, hard))
    held = []
    with pytest.raises(commd.OutOfMemoryError, match=r"descriptors.*ulimit -n"):  # noqa: PT012
        for number in range(100):
            held.append(join(host, name=f"b{number}"))
    assert_works(held[:1])
    assert host.ctl("health").returncode == 0
    host.json("destroy", "b1", "--force")
    held.pop(1).close()
    assert_works([join(host, name="next")])


def test_a_user_at_the_limit_of_connections_can_reset_and_destroy(host):
    host.restart(config="[limits]\nconnections_per_uid = 3")
    group = join_all(host, 2)
    with socket.socket(socket.AF_UNIX) as last:
        last.connect(str(host.socket))
        assert "which is the limit" in host.refusal("list")
        on_all(group, commd.Buffer.reset)
        assert_works(group)
        host.json("destroy", "tp", "--force")


def test_a_closed_connection_makes_room_at_once(host):
    host.restart(config="[limits]\nconnections_per_uid = 1")
    for number in range(100):
        with join(host, name=f"b{number}") as tp:
            assert_works([tp])


def test_reflection_cannot_take_all_threads(host):
    hard = resource.prlimit(host.process.pid, resource.RLIMIT_NPROC)[1]
    if os.getuid() != 0:
        pytest.skip("only root can be given a limit that it is already past")
    resource.prlimit(host.process.pid, resource.RLIMIT_NPROC, (40, hard))
    silence = queue.Queue()
    with grpc.insecure_channel(f"unix:{host.socket}", [("grpc.default_authority", "commd")]) as to:
        call = to.stream_stream("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
        streams = [call(iter(silence.get, None)) for _ in range(30)]
        # 24 are the daemon's own.
        wait_until(lambda: sum(not stream.done() for stream in streams) <= 16)
        for _ in streams:
            silence.put(None)
