"""A worker that leaves for a snapshot shares nothing, and comes back at the same addresses."""

import contextlib
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import commd
from daemon import wait_until
from exact_tokens import Tokens
from pool import cases
from scripted import together
from threads import assert_works, in_background, join, join_all, on_all
from worker import assert_identical

PREPARE, RESTORE = "tp.checkpoint_prepare()", "tp.checkpoint_restore()"


def count_shared(pid):
    """Its mappings and descriptors of commd's host memory, its sockets, and its doorbells."""
    links = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(fd))
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return sum("memfd:commd" in text or "socket:" in text for text in links + maps)


def graphs_and_tensors_outlive_it(w):
    with w.join() as tp:
        tp.resize(max_tokens=2048)
        case, out = w.case(300, 1024), tp.empty([300, 1024])
        replay, address = w.replayable(lambda: tp.all_reduce(case.x, out=out)), out.data_ptr()
        for _ in range(2):
            replay()
            tp.checkpoint_prepare()
            assert out.isnan().all()
            with pytest.raises(commd.ConflictError, match="call checkpoint_restore"):
                tp.all_reduce(case.x)
            if w.on_gpu:
                out.zero_()
                replay()
                assert out.isnan().all()
            tp.checkpoint_restore()
            replay()
            case.check_sum(out)
            tp.check()
        assert (out.data_ptr(), tp.max_tokens) == (address, 2048)


def moe_graphs_outlive_it(w):
    with w.join_moe(hidden=512, num_experts=12, top_k=4) as ep:
        t, results = Tokens(w, 6), []

        def step():
            got = ep.dispatch(t.x, t.ids, arena=True)
            results[:] = [ep.combine(got.x, got.handle)]

        replay = w.replayable(step)
        replay()
        before = results[0].cpu().clone()
        ep.checkpoint_prepare()
        ep.checkpoint_restore()
        results[0].zero_()
        replay()
        assert before.isfinite().all()
        assert before.any()
        assert_identical(results[0], before)


@cases([graphs_and_tensors_outlive_it, moe_graphs_outlive_it])
def test_on_every_backend(pool, scenario, kind, launch):
    pool.run(scenario, kind, launch, 2)


def test_it_shares_nothing_and_comes_back_to_a_new_daemon(plain_node, spawn, launch):
    node, group = plain_node, [spawn(), spawn()]
    together(group, "torch.ones(1).cuda().item()" if node.backend == "cuda" else "0")
    before = [count_shared(worker.process.pid) for worker in group]
    for rank, worker in enumerate(group):
        worker.begin_join(rank, 2, launch=launch)
    assert [worker.result() for worker in group] == [None] * 2
    together(group, "(kept := tp.empty([2, 16]))")
    assert count_shared(group[0].process.pid) > before[0]

    for worker, count in zip(group, before, strict=True):  # Neither waits for the other.
        assert worker.do(PREPARE) is None
        assert count_shared(worker.process.pid) == count
    wait_until(lambda: node.buffers() == [])
    assert node.json("devices")["uses"][0]["used_bytes"] == "0"
    node.restart(signal.SIGKILL)
    assert together(group, f"[{RESTORE}, {RESTORE}, total()][2]") == [2, 2]
    node.restart()
    assert together(group, "total()") == [2, 2]


def test_its_sockets_are_closed_when_the_call_returns(host):
    before = count_shared(os.getpid())
    with join(host, 0, 1) as tp:
        for _ in range(100):
            tp.checkpoint_prepare()
            assert count_shared(os.getpid()) <= before
            tp.checkpoint_restore()


def test_a_restore_that_lacks_something_says_what_and_can_be_retried(host, spawn_group):
    group = spawn_group(2, max_tokens=4096)
    size = host.describe()["total_bytes"]
    assert together(group, f"[{PREPARE}, {PREPARE}, 0][2]") == [0, 0]
    soon = "tp.checkpoint_restore(timeout=0.5)"
    assert "DeadlineError" in (told := group[0].do(soon))
    assert "rank 1 did not join" in told
    host.stop()
    assert all("UnavailableError" in told for told in together(group, soon))
    host.config = f'[limits]\nbytes_per_device = "{int(size) - 1}"'
    host.start()
    assert all("OutOfMemoryError" in told for told in together(group, RESTORE))
    assert all("ConflictError" in told for told in together(group, "total()"))
    host.reload("")
    assert together(group, f"[{RESTORE}, total()][1]") == [2, 2]
    assert host.describe()["total_bytes"] == size


def test_a_rank_may_come_back_before_another_has_left(host):
    group = join_all(host, 2)
    group[0].checkpoint_prepare()
    early = in_background(group[0].checkpoint_restore)
    wait_until(lambda: host.describe()["ranks"][0]["awaiting_reset"])
    group[1].checkpoint_prepare()
    group[1].checkpoint_restore()
    early.result()
    assert_works(group)


def test_a_new_worker_can_stand_in_for_one_that_died_meanwhile(host):
    group = join_all(host, 2)
    group[0].resize(max_tokens=99)
    on_all(group, commd.AllReduceBuffer.checkpoint_prepare)
    group[1].close()
    fresh = in_background(join, host, 1, 2)
    group[0].checkpoint_restore()
    assert_works([group[0], fresh.result()])
    assert fresh.result().max_tokens == 99


def test_workers_get_back_their_sizes_on_an_operators_buffer(host):
    host.json("create", "tp", "--world-size=2", "--max-tokens=8", "--hidden=16", "--dtype=fp32")
    group = join_all(host, 2)

    def max_tokens():
        return int(host.describe()["spec"]["all_reduce"]["max_tokens"])

    for tokens in range(1, 41):  # So many growths that the last are padded.
        group[0].resize(max_tokens=tokens * 2048)
    size = host.describe()["total_bytes"]
    on_all(group, commd.AllReduceBuffer.checkpoint_prepare)
    wait_until(lambda: max_tokens() == 8)
    on_all(group, commd.AllReduceBuffer.checkpoint_restore)
    assert (max_tokens(), host.describe()["total_bytes"]) == (40 * 2048, size)
    assert_works(group)
    on_all(group, commd.AllReduceBuffer.close)
    wait_until(lambda: max_tokens() == 8)


def test_it_keeps_its_deadline_and_ends_a_suspension(host):
    group = join_all(host, 2)
    group[0].set_timeout(0.2)
    on_all(group, commd.AllReduceBuffer.suspend)
    on_all(group, commd.AllReduceBuffer.checkpoint_prepare)
    on_all(group, commd.AllReduceBuffer.checkpoint_restore)
    with pytest.raises(commd.DeadlineError, match=r"after 0\.2 s"):
        group[0].all_reduce(np.ones((1, 16), np.float32))


def test_closing_ends_a_restore_that_waits(host):
    group = join_all(host, 2)
    on_all(group, commd.AllReduceBuffer.checkpoint_prepare)
    waiting = in_background(group[0].checkpoint_restore)
    wait_until(lambda: host.state() == "joining")
    with pytest.raises(commd.ConflictError):
        group[0].check()
    group[0].close()
    assert "was closed while this call was waiting" in str(waiting.exception())
    for call in (group[0].checkpoint_restore, group[0].checkpoint_prepare):
        with pytest.raises(commd.AbortedError, match="is closed"):
            call()


def test_ctrl_c_ends_a_restore_and_loses_nothing(host, spawn_group):
    group = spawn_group(2)
    together(group, PREPARE)
    group[0].begin(RESTORE)
    wait_until(lambda: host.state() == "joining")
    group[0].process.send_signal(signal.SIGINT)
    assert group[0].result() == "KeyboardInterrupt"
    wait_until(lambda: host.buffers() == [])
    assert together(group, f"[{RESTORE}, total()][1]") == [2, 2]


ELASTIC = {"num_experts": 3, "top_k": 3, "mask_lost": True}


def test_an_elastic_buffer_comes_back_with_the_members_that_it_had(plain_node, spawn_group, launch):
    group = spawn_group(3, launch=launch, **ELASTIC)
    group.pop(1).kill()
    wait_until(lambda: together(group, "tp.members.ranks") == [[0, 2]] * 2)
    together(group, PREPARE)
    assert together(group, f"[{RESTORE}, round_trip()][1]") == [2, 2]


def stall_last_rank(group):
    together(group, "tp.set_timeout(0.5)")
    assert all("SpoiledError" in told for told in together(group[:-1], "round_trip()"))
    assert "no longer a member" in group[-1].do("round_trip()")
    together(group, "tp.set_timeout(30)")


def test_a_rank_that_only_stalled_is_readmitted_and_a_dead_one_is_not_awaited(
    plain_node, spawn_group, launch
):
    group = spawn_group(3, launch=launch, **ELASTIC)
    assert together(group, "[tp.readmit(), round_trip()][1]") == [3] * 3
    for first in (group[:2], group[2:]):
        stall_last_rank(group)
        for worker in first:
            worker.begin("tp.readmit()")
        time.sleep(0.3)
        rest = [worker for worker in group if worker not in first]
        assert together(rest, "tp.readmit()") + [w.result() for w in first] == [None] * 3
        assert together(group, "round_trip()") == [3] * 3

    stall_last_rank(group)
    for worker in group[:2]:
        worker.begin("tp.readmit(3600)")
    group.pop().kill()
    assert [worker.result() for worker in group] == [None] * 2
    assert group[0].do("tp.readmit(3600)") is None
    assert together(group, "round_trip()") == [2] * 2


def test_a_rank_that_comes_too_late_to_be_readmitted_can_try_again(host, spawn_group):
    group = spawn_group(3, **ELASTIC)
    stall_last_rank(group)
    assert together(group[:2], "[tp.readmit(0.3), round_trip()][1]") == [2] * 2
    assert "DeadlineError" in (told := group[2].do("tp.readmit(0.3)"))
    assert "has not been let in" in told
    group[2].begin("tp.readmit()")
    wait_until(lambda: group[0].do("tp.members.waiting") == [2])
    assert [*together(group[:2], "tp.readmit()"), group[2].result()] == [None] * 3
    assert together(group, "round_trip()") == [3] * 3


def test_readmit_sees_a_rank_that_a_step_in_flight_will_mask(plain_node, spawn_group, launch):
    group = spawn_group(3, launch=launch, **ELASTIC)
    together(group, "tp.set_timeout(0.5)")
    together(group[:2], "0; sent = send()")
    for worker in group[:2]:
        worker.begin("tp.readmit()")
    wait_until(lambda: group[2].do("tp.members.ranks") == [0, 1])
    assert [group[2].do("tp.readmit()"), group[0].result(), group[1].result()] == [None] * 3
    together(group, "tp.set_timeout(30)")
    assert all("SpoiledError" in told for told in together(group[:2], "tp.check()"))
    assert together(group, "round_trip()") == [3] * 3


def test_a_restore_with_a_process_group_waits_its_own_time_for_the_daemon(host, spawn, tmp_path):
    pytest.importorskip("torch")
    worker = spawn()
    worker.do("os.environ.update(GLOO_SOCKET_IFNAME='lo'); import torch.distributed as dist")
    worker.do(f"dist.init_process_group('gloo', 'file://{tmp_path}/store', rank=0, world_size=1)")
    spec = "group=dist.group.WORLD, max_tokens=8, hidden=16, dtype='float32'"
    worker.do(f"tp = commd.connect(wait=0).all_reduce_buffer('tp', {spec}, join_timeout=0.4)")
    assert worker.do(PREPARE) is None
    host.stop()
    restore = "tp.checkpoint_restore(group=dist.group.WORLD, timeout={})".format
    assert "after 0.4 s" in worker.do(restore(None))
    assert "after 0.2 s" in worker.do(restore(0.2))
    worker.begin(restore(60))
    host.start()
    assert (worker.result(), worker.do("total()")) == (None, 1)
