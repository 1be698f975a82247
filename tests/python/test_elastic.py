"""Ranks of an MoE buffer come, go and are masked, and the others' graphs go on."""

import signal
import time

import pytest

from daemon import shared_bytes, wait_until
from elastic_steps import spec
from scripted import together

MOST = 4


class Group(dict):
    """Its workers, by rank."""

    def __init__(self, node, spawn, ranks, **options):
        self.node, self.spawn = node, spawn
        self.options = spec(MOST) | {"first_ranks": ranks} | options
        self.enter({rank: self.knock(rank) for rank in ranks})

    def knock(self, rank, worker=None, **options):
        return (worker or self.spawn()).begin_join(rank, MOST, **self.options | options)

    def await_knock(self, rank):
        wait_until(lambda: self.node.describe()["ranks"][rank]["awaiting_reset"], 60)

    def enter(self, workers):
        for worker in workers.values():
            assert worker.result() is None
        assert set(together(workers.values(), "steps = make_steps()")) == {None}
        self.update(workers)

    def admit(self, rank, worker=None):
        worker = self.knock(rank, worker)
        assert self.all(f"tp.change_members(add=[{rank}])") == [None] * len(self)
        self.enter({rank: worker})

    def all(self, expression):
        return together(self.values(), expression)

    def require_serving(self):
        for _ in range(3):
            assert self.all("steps.checked()") == [sorted(self)] * len(self)

    def go_on_without(self, rank, event):
        """`event` comes in mid-traffic, and every survivor must be told of it."""
        worker = self.pop(rank)
        for each in (worker, *self.values()):
            each.begin(f"steps.run_until_without({rank})")
        time.sleep(0.2)
        event(worker)
        for survivor in self.values():
            told, _ = survivor.result()
            assert any(f"rank {rank} (pid {worker.process.pid}) dropped" in text for text in told)
        self.require_serving()
        return worker


def members(node):
    buffer = node.describe()
    return buffer["members_version"], [rank["rank"] for rank in buffer["ranks"] if rank["member"]]


def test_ranks_join_leave_and_die_under_the_others_graphs(plain_node, spawn, launch):
    node = plain_node
    group = Group(node, spawn, [0, 2], launch=launch, mask_lost=True)
    group.require_serving()
    two_ranks = int(node.describe()["total_bytes"])

    group.admit(3)
    group.require_serving()
    assert members(node) == (2, [0, 2, 3])
    assert int(node.describe()["total_bytes"]) == two_ranks * 3 // 2

    assert group.all("tp.change_members(remove=[0])") == [None] * 3
    leaver = group.pop(0)
    group.require_serving()
    assert "rank 0 is no longer a member" in leaver.do("tp.check()")
    assert int(node.describe()["total_bytes"]) == two_ranks
    leaver.do("tp.close()")
    group.admit(1, leaver)
    group.require_serving()

    group.go_on_without(2, lambda worker: worker.kill())
    assert members(node) == (5, [1, 3])
    assert group.all("list(tp.members)") == [[5, [1, 3], []]] * 2
    assert node.state() == "ready"

    assert node.ctl("resize", "tp", "--max-tokens", 4096).returncode == 0
    group.admit(2)
    group.require_serving()

    def mask_while_stopped(worker):
        worker.process.send_signal(signal.SIGSTOP)
        assert node.ctl("mask", "tp", 1).stdout.endswith("goes on with ranks 2, 3 (version 7)\n")

    masked = group.go_on_without(1, mask_while_stopped)
    masked.process.send_signal(signal.SIGCONT)
    assert masked.result().startswith('AbortedError: buffer "tp": rank 1 is no longer a member')
    group.require_serving()
    assert group.all("tp.close()") == [None] * 2
    masked.do("tp.close()")
    wait_until(lambda: int(node.json("devices")["uses"][0]["used_bytes"]) == 0)


def test_a_masked_ranks_memory_is_counted_once(host, spawn):
    def use():
        (device,) = host.json("devices")["uses"]
        return int(device["used_bytes"]), int(device["pinned_bytes"])

    for then in (["resize", "tp", "--max-tokens", 4096], ["destroy", "tp", "--force"], None):
        group = Group(host, spawn, [0, 1], arena_bytes=1 << 20)
        before = use()
        assert host.ctl("mask", "tp", 1).returncode == 0
        assert use() == before
        if then is None:
            group[0].do("tp.close()")
        else:
            assert host.ctl(*then).returncode == 0
        # Once the buffer has let go of it, what the worker still maps is pinned.
        keepers = 2 if then and then[0] == "destroy" else 1
        wait_until(lambda keepers=keepers: use()[1] == keepers * ((1 << 20) + (64 << 10)))
        group.all("tp.close()")
        wait_until(lambda: use() == (0, 0))


def test_a_rank_that_is_masked_between_daemons_gives_its_slots_back(host, spawn):
    group = Group(host, spawn, [0, 1], launch="inline", mask_lost=True)
    absentee = group.pop(1)
    before = shared_bytes(absentee.process.pid)
    host.stop()
    group.all("tp.set_timeout(0.5)")
    group.all("steps.run_until_without(1)")
    absentee.process.send_signal(signal.SIGSTOP)
    host.start()
    wait_until(lambda: host.state() == "ready")
    absentee.process.send_signal(signal.SIGCONT)
    wait_until(lambda: shared_bytes(absentee.process.pid) < before / 2)


def test_a_newcomer_that_dies_leaves_the_group_serving(host, spawn, launch):
    group = Group(host, spawn, [0, 1], launch=launch)
    for stage in ("waiting", "mapping"):
        newcomer = group.knock(2)
        group.await_knock(2)
        newcomer.process.send_signal(signal.SIGSTOP)
        group[0].begin("tp.change_members(add=[2])")
        if stage == "mapping":
            group[1].begin("tp.change_members(add=[2])")
        time.sleep(0.5)
        newcomer.kill()
        if stage == "waiting":
            group[1].begin("tp.change_members(add=[2])")
        for worker in group.values():
            assert worker.result().startswith("AbortedError")
        group.require_serving()
        assert members(host) == (1, [0, 1])
    group.admit(2)
    group.require_serving()


def test_bad_requests_change_nothing(host, spawn, launch):
    group = Group(host, spawn, [0, 1], launch=launch, mask_lost=True)
    other = spawn()
    pid = group[1].process.pid
    assert f"which pid {pid} already has" in group.knock(1, other).result()
    assert "InvalidArgumentError" in group.knock(4, other).result()
    assert "past the most" in group.knock(2, other, first_ranks=[4]).result()
    assert "MismatchError" in group.knock(2, other, hidden=128).result()
    assert "has not been let in" in group.knock(2, other, join_timeout=0.2).result()
    for request, problem in {
        "tp.mask([0, 1])": "masking ranks 0, 1 would leave it with no rank",
        "tp.mask([4])": "it has at most 4 ranks, and so no rank 4",
        "tp.mask([-1])": "a rank",
        "tp.mask([])": "no rank was named",
        "tp.change_members(remove=[0, 1])": "would leave it with no rank",
        "tp.change_members(add=[2], remove=[2])": "both added and removed",
        "tp.change_members(add=[2], timeout=0.2)": "no worker joined in time as rank 2",
    }.items():
        assert all(problem in reply for reply in group.all(request)), request
    assert "did not ask to remove rank 1" in group[0].do(
        "tp.change_members(remove=[1], timeout=0.2)"
    )
    assert "no worker is waiting to join as rank 3" in host.refusal("admit", "tp", 3)
    assert host.ctl("mask", "tp", "0,1").returncode == 2
    group.require_serving()
    assert members(host) == (1, [0, 1])

    assert group[0].do("tp.mask([1])") is None
    masked = group.pop(1)
    assert "would leave it with no rank" in group[0].do("tp.mask([0])")
    assert "until it closes the buffer" in group.knock(1, other).result()
    assert "no longer a member" in masked.do("tp.mask([0])")
    group.require_serving()

    other.begin_join(name="fixed", **spec(1)).result()
    assert "not elastic" in other.do("tp.mask([0])")
    assert "not elastic" in host.refusal("admit", "fixed", 0)
    assert "only an MoE buffer" in host.refusal(
        "create", "sum", "--world-size=2", "--max-tokens=1", "--hidden=8", "--elastic"
    )


def test_without_the_policy_a_death_is_a_fault_until_the_rank_is_removed(host, spawn, launch):
    group = Group(host, spawn, [0, 1, 2], launch=launch)
    group.pop(1).kill()
    assert all("went away" in reply for reply in group.all("steps.checked()"))
    assert group.all("tp.change_members(remove=[1])") == [None] * 2
    group.require_serving()


@pytest.mark.parametrize("how", ["closes", "stalls"])
def test_a_rank_that_stays_away_is_masked(plain_node, spawn, launch, how):
    group = Group(plain_node, spawn, [0, 1, 2], launch=launch, mask_lost=True)
    group.require_serving()
    absentee = group.pop(1)
    if how == "closes":
        absentee.do("tp.close()")
        assert group.all("tp.check()") == [None] * 2, "closing alone is no news"
    else:
        group.all("tp.set_timeout(0.5)")
    assert all("rank 1" in told[0] for told, _ in group.all("steps.run_until_without(1)"))
    group.all("tp.set_timeout(30)")
    group.require_serving()


def test_a_count_that_is_spoiled_leaves_room_for_its_dispatch(host, spawn, launch):
    group = Group(host, spawn, [0, 1], launch=launch, mask_lost=True)
    exact = "tp.dispatch(np.ones((3, 64), 'float32'), np.zeros((3, 1), 'int32'), rows='exact')"
    group[0].begin(f"{exact}.handle.read().rows")
    time.sleep(0.3)
    group.pop(1).kill()
    assert group[0].result() == 3
    assert group[0].do("tp.check()").startswith("SpoiledError")
    group.require_serving()


def test_a_rank_that_stops_in_mid_operation_is_masked(host, spawn):
    group = Group(host, spawn, [0, 1, 2], launch="inline", mask_lost=True)
    stopped = group.pop(1)
    # With given weights, a combine has a second barrier.
    sent = "tp.dispatch(np.ones((1, 64), 'float32'), np.zeros((1, 1), 'int32'))"
    together([stopped, *group.values()], f"got = {sent}")
    combine = "tp.combine(got.x, got.handle, np.ones((1, 1), 'float32'))"
    stopped.begin(combine)
    time.sleep(0.3)
    stopped.process.send_signal(signal.SIGSTOP)
    group.all("tp.set_timeout(0.5)")
    assert group.all(f"bool(np.isnan({combine}).all())") == [True] * 2
    assert all("rank 1" in told for told in group.all("tp.check()"))
    group.all("tp.set_timeout(30)")
    group.require_serving()


def test_an_operator_admits_a_rank_and_a_new_daemon_knows_the_members(host, spawn, launch):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in spec(MOST).items()]
    assert host.ctl("create", "tp", f"--world-size={MOST}", "--mask-lost", *flags).returncode == 0
    group = Group(host, spawn, [1, 3], launch=launch, mask_lost=True)
    newcomer = group.knock(0)
    group.await_knock(0)
    assert group.all("tp.members.waiting") == [[0]] * 2
    assert "waiting to join" in host.ctl("describe", "tp").stdout
    assert "only its workers know where a step ends" in host.refusal("admit", "tp", 0)
    assert host.ctl("admit", "tp", 0, "--force").returncode == 0
    group.enter({0: newcomer})
    group.require_serving()

    host.stop()
    group.pop(3).kill()
    wait_until(lambda: group.all("tp.members.ranks") == [[0, 1]] * 2)
    host.start()
    assert all("rank 3" in reply for reply in group.all("tp.check()"))
    group.require_serving()
    wait_until(lambda: host.state() == "ready")
    assert members(host) == (3, [0, 1])
    group.admit(2)
    assert group.all("[tp.suspend(), tp.resume()]") == [[None, None]] * 3
    group.require_serving()
