"""A node or a link that fails harms only the jobs that use it. On a GPU, NCCL is the real one."""

import contextlib
import os
import random
import signal
import socket
import struct
import time

import pytest

from cluster import listening_ports
from daemon import wait_until
from scripted import together
from switch import Switch

KINDS = pytest.mark.parametrize("kind", ["host", "cuda"])
TIMEOUT = "node_timeout_seconds = 3"


def begin_job(cluster, workers, name, first_node, **options):
    token = cluster.nodes[first_node].json("token", "--nodes", len(workers))["join_token"]
    for rank, worker in enumerate(workers):
        worker.begin_join(rank, len(workers), name, nodes=len(workers), join_token=token, **options)


def start_jobs(cluster, *places, **options):
    """One worker on each of a place's nodes. All join at once."""
    jobs = [[cluster.spawn(node) for node in nodes] for nodes in places]
    for workers, nodes in zip(jobs, places, strict=True):
        begin_job(cluster, workers, "on" + "".join(map(str, nodes)), nodes[0], **options)
    for workers in jobs:
        assert [worker.result() for worker in workers] == [None] * len(workers)
        assert together(workers, "total()") == [len(workers)] * len(workers)
    return jobs


def assert_goes_on(workers):
    sums = together(workers, "[total(n) for n in range(20)]")
    assert sums == [[n * len(workers) for n in range(20)]] * len(workers)


def assert_names(node, answer):
    """Nodes are numbered within their job."""
    assert f"node {node} (rank {node}) does not answer" in str(answer)


@contextlib.contextmanager
def stopped(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


@KINDS
def test_a_kernel_that_waits_for_a_stalled_node_holds_up_nothing_else(make_cluster, kind):
    cluster = make_cluster(kind, 3, "node_timeout_seconds = 300")
    bystanders, (waiting, late) = start_jobs(cluster, [0, 1], [0, 2], timeout=300)
    local = [cluster.spawn(0).begin_join(name=name, launch="daemon") for name in ("goes", "stays")]
    assert [worker.result() for worker in local] == [None, None]
    with stopped(cluster.nodes[2]):
        waiting.begin("total()")
        time.sleep(0.5)  # Until its kernel runs.
        assert local[0].do("tp.close()") is None
        wait_until(lambda: "goes" not in cluster.nodes[0].buffers())
        assert_goes_on(local[1:])
        assert_goes_on(bystanders)
        assert cluster.nodes[0].ctl("health").returncode == 0
    assert [late.do("total()"), waiting.result()] == [2, 2]


@KINDS
def test_a_stalled_node_fails_only_its_own_jobs(make_cluster, kind, tmp_path):
    cluster = make_cluster(kind, 3, TIMEOUT)
    bystanders, busy, idle = start_jobs(cluster, [0, 1], [0, 2], [2, 1])
    over = tmp_path / "over"
    for worker in bystanders:
        worker.begin(f"next(filter(None, iter(lambda: total(os.path.exists('{over}')), None)))")
    with stopped(cluster.nodes[2]):
        assert_names(1, busy[0].do("total()"))
        assert_names(0, idle[1].do("total()"))
        together([busy[0], idle[1]], "tp.close()")
        over.touch()
        assert {worker.result() for worker in bystanders} in ({1}, {2})
        assert_goes_on(bystanders)


def test_a_change_outwaits_another_jobs_stalled_node(make_cluster):
    cluster = make_cluster("host", 3, "node_timeout_seconds = 7")
    bystanders, busy = start_jobs(cluster, [0, 1], [0, 2])
    with stopped(cluster.nodes[2]):
        busy[0].begin("total()")
        time.sleep(0.3)  # Until its kernel runs.
        assert together(bystanders, "tp.resize(max_tokens=4096)") == [None, None]
        assert_goes_on(bystanders)
        assert_names(1, busy[0].result())


@contextlib.contextmanager
def slowly_closing_a_job(cluster, fifo):
    """Node 0 launches no NCCL kernel until this ends. Gives another job's workers."""
    cluster.nodes[0].env["HOST_NCCL_ABORT_FIFO"] = str(fifo)
    cluster.nodes[0].restart()
    bystanders, closing = start_jobs(cluster, [0, 1], [1, 0], timeout=300)
    os.mkfifo(fifo)
    together(closing, "tp.close()")
    with fifo.open("w"):
        fifo.unlink()
        yield bystanders


def test_a_job_outwaits_a_node_that_is_slow_to_close_another(make_cluster, tmp_path):
    cluster = make_cluster("host", 2, "node_timeout_seconds = 2")
    with slowly_closing_a_job(cluster, tmp_path / "fifo") as bystanders:
        for worker in bystanders:
            worker.begin("total()")
        time.sleep(5)
    assert [worker.result() for worker in bystanders] == [2, 2]
    assert_goes_on(bystanders)


def test_a_node_that_never_finishes_closing_a_job_is_given_up(make_cluster, tmp_path):
    cluster = make_cluster("host", 2, "node_timeout_seconds = 2")
    with slowly_closing_a_job(cluster, tmp_path / "fifo") as bystanders:
        bystanders[0].begin("total()")
        assert "NCCL did not finish in time" in str(bystanders[1].do("total()"))


@KINDS
def test_a_late_rank_keeps_no_kernel_waiting(make_cluster, kind):
    cluster = make_cluster(kind, 3, TIMEOUT)
    (workers,) = start_jobs(cluster, [0, 1, 2])
    for worker in workers[:2]:
        worker.begin("total(2)")
    # This needs the device to be idle.
    assert cluster.spawn(0).begin_join(name="local", launch="daemon").result() is None
    time.sleep(4)  # Longer than a node may be silent.
    assert [workers[2].do("total(2)"), *(worker.result() for worker in workers[:2])] == [6] * 3
    assert_goes_on(workers)


@KINDS
def test_jobs_in_a_ring_join_run_and_leave_together(make_cluster, kind):
    cluster = make_cluster(kind, 3)
    jobs = start_jobs(cluster, [0, 1], [1, 2], [2, 0])
    everyone = [worker for workers in jobs for worker in workers]
    for turn in range(8 if kind == "host" else 2):
        assert (
            together(everyone, "[{total() for _ in range(20)}.pop(), tp.close()]")
            == [[2, None]] * 6
        )
        for node, workers in enumerate(jobs):
            begin_job(cluster, workers, f"turn{turn}.{node}", node)
        assert [worker.result() for worker in everyone] == [None] * 6


def test_only_holders_of_the_token_get_through_its_port(make_cluster):
    cluster = make_cluster("host", 2)
    pid, token = cluster.nodes[0].process.pid, cluster.token()
    wait_until(lambda: len(listening_ports(pid)) == 1)
    (own,) = listening_ports(pid)
    address = "127.0.0.1", int(own.partition(":")[2], 16)
    # Node 1, with terms and a failure, as nodes.proto has them, but another secret.
    report = b"\x0a\x04nope\x10\x01\x22\x01x\x62\x05\x12\x03bad"
    framed = [struct.pack("=I", len(body)) + body for body in (report, b"\xff" * 99)]
    garbage = [b"GET / HTTP/1.1\r\n\r\n", random.Random(0).randbytes(5000), b"\xff" * 4]
    with contextlib.ExitStack() as stack:
        for message in framed + garbage:
            stranger = stack.enter_context(socket.create_connection(address, timeout=5))
            stranger.sendall(message)
            with contextlib.suppress(ConnectionResetError):
                assert not any(stranger.makefile("rb").read()), "it sent more than heartbeats"
        files = cluster.nodes[0].open_files()
        for _ in range(300):
            stack.enter_context(socket.create_connection(address))
        assert cluster.nodes[0].open_files() < files + 100
        workers = [cluster.spawn(n).begin_join(n, 2, nodes=2, join_token=token) for n in range(2)]
        assert [worker.result() for worker in workers] == [None, None]
        assert_goes_on(workers)
    assert own not in listening_ports(pid)


@pytest.fixture
def switch():
    if reason := Switch.find_obstacle():
        pytest.skip(reason)
    with Switch() as made:
        yield made


@pytest.mark.parametrize("trouble", ["cut", "stopped"])
def test_over_a_network_only_a_lost_nodes_jobs_fail(switch, make_cluster, trouble):
    cluster = make_cluster("host", 3, TIMEOUT, switch)
    bystanders, everywhere, led_by_it = start_jobs(cluster, [0, 1], [0, 1, 2], [2, 1])
    with switch.cut(2) if trouble == "cut" else stopped(cluster.nodes[2]):
        for worker in everywhere[:2]:
            worker.begin("total()")
        assert_goes_on(bystanders)
        for worker in everywhere[:2]:
            assert_names(2, worker.result())
        assert_names(0, led_by_it[1].do("total()"))
        assert_goes_on(bystanders)
    together(everywhere, f"tp.reset(join_token={cluster.token()!r})")
    assert_goes_on(everywhere)


def test_a_job_outlasts_lost_packets_and_a_brief_cut(switch, make_cluster):
    cluster = make_cluster("host", 3, "", switch)
    (workers,) = start_jobs(cluster, [0, 1, 2], max_tokens=64, hidden=1024)
    with switch.cut(1):
        for worker in workers:
            worker.begin("total()")
        time.sleep(1)
    assert [worker.result() for worker in workers] == [3] * 3
    switch.congest(1)
    for tokens in (2, 64):
        call = f"np.unique(tp.all_reduce(np.ones(({tokens}, 1024), 'float32'))).tolist()"
        assert together(workers, f"[{call} for _ in range(3)]") == [[[3]] * 3] * 3
    assert switch.drops(1) > 0
