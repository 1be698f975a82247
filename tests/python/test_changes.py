"""Resizing, suspending and destroying: who may, when it is refused, and what it frees."""

import contextlib
import itertools
import os
import re
import resource
import signal
import threading
import time

import numpy as np
import pytest

import commd
from daemon import PAGE_BYTES, is_sanitized, shared_bytes, usage, wait_until
from threads import assert_works, in_background, join, join_all, on_all

LARGE = {"max_tokens": 1024, "hidden": 1024}
MIB = 1 << 20


def memory_of(host):
    buffer = host.describe()
    return sum(map(int, buffer["memory"].values())) * len(buffer["ranks"])


@contextlib.contextmanager
def traffic(group, shapes=((1, 16), (700, 1024), (40, 64))):
    """Checked calls on every rank. Yields their futures, which say how many there were."""
    stop = False

    def run(tp):
        for step, shape in enumerate(itertools.cycle(shapes)):
            x = np.full(shape, step + tp.rank, np.float32)
            x[0, 0] = stop
            total = tp.all_reduce(x).ravel()
            assert (total[1:] == sum(range(step, step + tp.world_size))).all()
            if total[0]:
                return step

    runs = [in_background(run, tp) for tp in group]
    try:
        yield runs
    finally:
        stop = True
        for finished in runs:
            finished.exception()


def test_growing_under_traffic_fails_no_call(host, launch):
    group = join_all(host, 3, launch=launch)
    with traffic(group) as runs:
        for max_tokens in range(1000, 41000, 1000):
            if max_tokens % 2000:
                host.json("resize", "tp", "--max-tokens", max_tokens)
            else:
                group[max_tokens % 3].resize(max_tokens=max_tokens)
    assert min(run.result() for run in runs) > 10
    assert [tp.max_tokens for tp in group] == [40000] * 3


def test_shrinking_and_suspending_return_the_memory(host, launch):
    others = shared_bytes(os.getpid())
    group = join_all(host, 2, launch=launch, **LARGE)

    def unaccounted():
        return shared_bytes(os.getpid(), host.process.pid) - others - memory_of(host)

    large = memory_of(host)
    assert unaccounted() <= 2 * PAGE_BYTES
    host.json("resize", "tp", "--max-tokens", 16)
    assert memory_of(host) < large / 5
    assert unaccounted() <= 2 * PAGE_BYTES
    assert_works(group)

    on_all(group, commd.AllReduceBuffer.suspend)
    assert memory_of(host) == 2 * (64 << 10)
    assert unaccounted() <= 2 * PAGE_BYTES
    with pytest.raises(commd.ConflictError, match="suspended"):
        group[0].empty(4)
    host.json("resize", "tp", "--max-tokens", 1024)
    assert host.state() == "suspended"
    on_all(group, commd.AllReduceBuffer.resume)
    assert memory_of(host) == large
    assert_works(group)


def test_a_resize_ends_where_a_create_would_and_is_repeatable(host):
    spec = ["--world-size=2", "--hidden=512"]
    host.json("create", "tp", *spec, "--max-tokens=100")
    for max_tokens, dtype in [(3000, "bf16"), (700, "fp32"), (1, "fp16")]:
        sizes = [f"--max-tokens={max_tokens}", f"--dtype={dtype}"]
        assert [host.json("resize", "tp", *sizes)["report"]["needed"] for _ in "12"] == [
            True,
            False,
        ]
        assert host.describe()["memory"] == host.json("estimate", *spec, *sizes)["memory"]


def test_the_dtype_can_change(host, launch):
    group = join_all(host, 2, launch=launch)
    on_all(group, lambda tp: tp.resize(dtype="float16"))
    assert group[1].dtype == "float16"
    assert_works(group)


def test_a_shrink_to_an_earlier_size_waits_for_a_late_rank(host):
    group = join_all(host, 2)
    for max_tokens in (64, 2048):
        on_all(group, lambda tp, size=max_tokens: tp.resize(max_tokens=size))
    early = in_background(group[0].resize, max_tokens=64)
    time.sleep(2.5)  # It would not wait so long for one that might not come.
    group[1].resize(max_tokens=64)
    early.result()
    assert group[0].max_tokens == 64


def test_a_rank_that_is_ahead_does_not_make_anothers_growth_a_shrink(host):
    group = join_all(host, 2, timeout=2)
    for tp in group:
        tp.resize(max_tokens=200)
        tp.resize(max_tokens=400)
    assert group[0].max_tokens == 400


def test_ranks_that_do_not_ask_together_are_told(host):
    first, second = join_all(host, 2, timeout=0.3, **LARGE)
    with pytest.raises(commd.DeadlineError, match=r"rank 1 \(pid \d+\) did not ask to suspend"):
        first.suspend()
    first.set_timeout(20)
    second.set_timeout(20)
    asked = [in_background(first.suspend), in_background(second.resize, max_tokens=1)]
    for request in asked:
        with pytest.raises(commd.MismatchError, match=r"(?=.*suspend)(?=.*max_tokens 1)"):
            request.result()
    with pytest.raises(commd.InvalidArgumentError, match="hidden 40000 is outside"):
        first.resize(hidden=40000)
    assert_works([first, second])


@pytest.mark.parametrize("change", [["suspend"], ["resize", "--max-tokens=1"]], ids=lambda c: c[0])
def test_traffic_is_not_interrupted_without_force(host, launch, change):
    group = join_all(host, 2, launch=launch, **LARGE)
    with traffic(group, [(4, 16)]) as runs:
        wait_until(lambda: host.describe()["ranks"][0]["operation"] != "0")
        words = r"rank \d \(pid \d+\) is in mid-traffic, at operation #\d+"
        assert re.search(words, host.refusal(*change, "tp"))
        dry_run = host.ctl(*change, "tp", "--dry-run")
        assert (dry_run.returncode, bool(re.search(f"Refused: {words}", dry_run.stdout))) == (
            4,
            True,
        )
    assert all(run.result() for run in runs)
    assert host.json(*change, "tp")["report"]["needed"]


def test_force_fails_no_traffic_for_a_change_that_is_past_the_limit(host, launch):
    host.restart(config='[limits]\nbytes_per_uid = "256MiB"')
    group = join_all(host, 2, launch=launch, **LARGE)
    with traffic(group, [(4, 16)]) as runs:
        wait_until(lambda: host.describe()["ranks"][0]["operation"] != "0")
        refused = host.ctl("resize", "tp", "--max-tokens=1", "--arena-bytes=1GiB", "--force")
        assert "its limit is 256.0 MiB" in refused.stderr
    assert all(run.result() for run in runs)


def test_a_forced_suspend_fails_the_call_that_it_cuts_off(host, launch):
    group = join_all(host, 2, launch=launch)
    waiting = in_background(group[0].all_reduce, np.ones((1, 16), np.float32))
    wait_until(lambda: host.describe()["ranks"][0]["operation"] == "1")
    host.json("suspend", "tp", "--force", "--dry-run")
    assert host.state() == "ready"
    host.json("suspend", "tp", "--force")
    with pytest.raises(commd.ConflictError, match="by force in mid-traffic; reset it"):
        waiting.result()
    host.json("resume", "tp")
    host.json("reset", "tp")
    with pytest.raises(commd.AbortedError, match="an operator has reset it"):
        group[1].all_reduce(np.ones((1, 16), np.float32))
    assert_works(group)


def test_a_call_that_one_rank_made_while_suspended_fails_on_all(host):
    group = join_all(host, 2)
    host.json("suspend", "tp")
    ones = np.ones((1, 16), np.float32)
    with pytest.raises(commd.ConflictError, match="commctl resume tp"):
        group[0].all_reduce(ones)
    host.json("resume", "tp")
    with pytest.raises(commd.ConflictError, match="another rank made this call"):
        group[1].all_reduce(ones * 100)
    assert_works(group)


def test_advice_names_the_namespace(host):
    tp = join(host, namespace="pod")
    tp.suspend()
    with pytest.raises(commd.ConflictError, match="`commctl --namespace pod resume tp`"):
        tp.empty(1)


def test_a_signal_handler_may_touch_the_buffer_that_it_interrupts(host):
    group = join_all(host, 2)

    def handle(*_):
        group[0].suspend()

    previous = signal.signal(signal.SIGUSR1, handle)
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGUSR1]).start()
    with pytest.raises(commd.ConflictError, match="while one of its calls is waiting"):
        group[0].suspend()
    signal.signal(signal.SIGUSR1, previous)
    assert_works(group)


def test_a_dry_run_shows_bytes_and_workers_and_changes_nothing(host):
    group = join_all(host, 2)
    before = host.describe()
    report = host.json("resize", "tp", "--max-tokens=50000", "--dry-run")["report"]
    assert [worker["pid"] for worker in report["workers"]] == [os.getpid()] * 2
    assert int(report["bytes_before"]) == memory_of(host)
    assert "would be suspended: from" in host.ctl("suspend", "tp", "--dry-run").stdout
    assert "available" in host.refusal("resize", "tp", "--arena-bytes=8TiB", "--dry-run")
    assert host.describe() == before
    group[0].resize(max_tokens=50000)
    assert int(report["bytes_after"]) == memory_of(host)


def test_only_a_worker_itself_unmaps_its_arena_tensors(host, launch):
    group = join_all(host, 2, launch=launch, arena_bytes=8 * MIB)
    low = group[1].empty(MIB // 4, framework="numpy")
    high = group[1].empty(MIB, framework="numpy")
    low[:] = 7
    for change in (["suspend"], ["resize", "--arena-bytes=2MiB"]):
        refusal = host.refusal(*change, "tp", "--force")
        assert re.search(r"rank 1 \(pid \d+\) has had tensors in the first 5.0 MiB", refusal)
    for request in [in_background(tp.resize, arena_bytes=2 * MIB) for tp in group]:
        with pytest.raises(commd.ConflictError, match=r"only 2\.0 MiB would stay; drop them"):
            request.result()
    del high
    on_all(group, lambda tp: tp.resize(arena_bytes=2 * MIB))
    assert (low == 7).all()
    host.json("resize", "tp", "--arena-bytes=64MiB")
    group[1].empty(15 * MIB, framework="numpy").fill(1)
    assert (low == 7).all()


def test_a_resume_that_finds_no_memory_can_be_retried(host, launch):
    host.restart(config='[limits]\nbytes_per_device = "100MiB"')
    group = join_all(host, 2, launch=launch, **LARGE)
    on_all(group, commd.AllReduceBuffer.suspend)
    host.json(
        "create", "hog", "--world-size=1", "--max-tokens=1", "--hidden=1", "--arena-bytes=90MiB"
    )
    for request in [in_background(tp.resume) for tp in group]:
        with pytest.raises(commd.OutOfMemoryError, match=r"its limit is 100\.0 MiB"):
            request.result()
    assert host.state() == "suspended"
    host.json("destroy", "hog")
    on_all(group, commd.AllReduceBuffer.resume)
    assert_works(group)


def test_a_resize_that_fails_halfway_changes_and_leaks_nothing(host, launch):
    host.restart_with_unknown_files()
    group = join_all(host, 4, launch=launch)
    before = host.describe(), shared_bytes(os.getpid(), host.process.pid)
    limits = resource.prlimit(host.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(host.process.pid, resource.RLIMIT_NOFILE, (host.open_files() + 8, limits[1]))
    assert "Too many open files" in host.refusal("resize", "tp", "--max-tokens=100000")
    resource.prlimit(host.process.pid, resource.RLIMIT_NOFILE, limits)
    assert (host.describe(), shared_bytes(os.getpid(), host.process.pid)) == before
    assert_works(group)


def test_a_worker_that_cannot_map_a_resize_stops_it_for_all(host):
    group = join_all(host, 2, arena_bytes=0)
    before = shared_bytes(os.getpid(), host.process.pid)
    if host.ctl("resize", "tp", "--arena-bytes=8.5GiB", "--dry-run").returncode != 0:
        pytest.skip("needs 17 GiB of free memory, though it touches none")
    alone = join(host, name="alone", arena_bytes=0)
    with pytest.raises(commd.OutOfMemoryError, match=r"reserved addresses for 16\.0 GiB"):
        alone.resize(arena_bytes=(16 << 30) + MIB)
    assert "reserved" in host.refusal("resize", "alone", "--arena-bytes=16.1GiB", "--dry-run")
    assert host.describe("alone")["memory"]["arena_bytes"] == "0"
    assert_works([alone])
    alone.close()
    assert shared_bytes(os.getpid(), host.process.pid) == before
    assert_works(group)


def test_a_buffer_can_grow_any_number_of_times(host, launch):
    tp = join(host, arena_bytes=1 << 16, launch=launch)
    first = tp.empty(4, framework="numpy")
    first[:] = 7
    for pieces in range(2, 1001):
        tp.resize(arena_bytes=pieces << 16, max_tokens=pieces << 8)
    assert 1000 << 16 <= int(host.describe()["memory"]["arena_bytes"]) <= 1130 << 16
    assert host.open_files() < 300
    host.restart()
    assert_works([tp], tokens=1000 << 8)
    assert (first == 7).all()


def test_workers_of_the_first_spec_may_join_a_resized_buffer(host):
    host.json("create", "tp", "--world-size=2", "--max-tokens=8", "--hidden=16", "--dtype=fp32")
    host.json("resize", "tp", "--max-tokens=90000")
    host.json("suspend", "tp")
    group = join_all(host, 2)
    assert group[0].max_tokens == 90000
    on_all(group, commd.AllReduceBuffer.resume)
    assert_works(group)


def test_what_workers_keep_of_a_destroyed_buffer_is_counted(host, launch):
    group = join_all(host, 2, launch=launch, arena_bytes=MIB)
    client = commd.connect(host.socket)
    with pytest.raises(commd.ConflictError, match="in use by ranks 0, 1"):
        client.destroy("tp")
    assert [client.destroy("tp", force=True) for _ in "12"] == [True, False]

    def pinned():
        use = host.json("devices")["uses"][0]
        assert use["used_bytes"] == use["pinned_bytes"]
        return int(use["pinned_bytes"])

    wait_until(lambda: pinned() == 2 * (MIB + (64 << 10)))
    with pytest.raises(commd.AbortedError, match="destroyed"):
        group[0].reset()
    on_all(group, commd.AllReduceBuffer.close)
    assert pinned() == 0


def test_cycles_leave_memory_descriptors_and_threads_flat(host, request):
    def use(pid):
        used, descriptors = usage(pid), len(os.listdir(f"/proc/{pid}/fd"))
        return np.array([used.resident_bytes / MIB, used.threads, descriptors, shared_bytes(pid)])

    def cycles(count):
        for cycle in range(count):
            with join(host, name=f"tp{cycle}", launch=("inline", "daemon")[cycle % 2]) as tp:
                tp.resize(max_tokens=5000)
                assert_works([tp])
        time.sleep(0.3)
        return np.array([use(host.process.pid), use(os.getpid())])

    before = cycles(300)  # The daemon remembers 256 generations for `dump`.
    after = cycles(request.config.getoption("--cycles"))
    print(
        "MiB, threads, descriptors and shared bytes, of the daemon and the worker:", before, after
    )
    resident_mib = np.inf if is_sanitized() else 4
    assert (after - before <= [resident_mib, 2, 2, 0]).all()
    assert not list(host.socket.with_suffix(".sock.state").iterdir())


@pytest.mark.parametrize("grower", [0, 1, "operator"])
def test_the_same_resize_on_all_ranks_never_deadlocks(host, grower):
    group = join_all(host, 2, timeout=10)
    for first in (0, 1):
        assert_works(group)
        if grower == "operator":
            host.json("resize", "tp", "--max-tokens=256")
        else:
            group[grower].resize(max_tokens=256)
        early = in_background(group[first].resize, max_tokens=32)
        time.sleep(0.1)
        group[1 - first].resize(max_tokens=32)
        early.result()
        assert_works(group)
        assert group[0].max_tokens == group[1].max_tokens >= 32
        for shrink in [in_background(tp.resize, max_tokens=8) for tp in group]:
            shrink.result()
        assert group[0].max_tokens == 8
