"""What a buffer that spans nodes does when something is wrong. On a GPU, NCCL is the real one."""

import signal
import time

import pytest

import commd
from cluster import listening_ports
from daemon import Daemon, shared_bytes, wait_until
from scripted import together
from threads import in_background

MOE = {"num_experts": 4, "top_k": 4}


@pytest.fixture(params=["host", "cuda"])
def kind(request):
    return request.param


def start(cluster, each=2, **options):
    workers = [cluster.spawn(node) for node in range(len(cluster.nodes)) for _ in range(each)]
    assert join(cluster, workers, **options) == [None] * len(workers)
    return workers


def join(cluster, workers, world_size=None, options_of=lambda rank: {}, **options):
    spec = {"nodes": len(cluster.nodes)} | options
    spec["join_token"] = options.get("join_token") or cluster.token()
    for rank, worker in enumerate(workers):
        worker.begin_join(rank, world_size or len(workers), **spec | options_of(rank))
    return [worker.result() for worker in workers]


def reset(cluster, workers):
    accounts = together(workers, f"tp.reset(step=tp.rank * 10, join_token={cluster.token()!r})")
    assert accounts == accounts[:1] * len(workers)
    assert [(rank, step) for rank, _, step in accounts[0]] == [
        (r, 10 * r) for r in range(len(workers))
    ]
    assert together(workers, "total()") == [len(workers)] * len(workers)


def assert_all_say(words, answers):
    assert all(words in str(answer) for answer in answers), answers


def assert_nothing_is_left(cluster):
    for node in cluster.nodes:
        pid = node.process.pid
        wait_until(lambda node=node: node.buffers() == [])
        wait_until(lambda pid=pid: shared_bytes(pid) == 0)
        wait_until(lambda pid=pid: listening_ports(pid) == [])


@pytest.mark.parametrize(("nodes", "victim"), [(2, 0), (3, 2)])
def test_a_dead_daemon_is_named_and_a_reset_rejoins(make_cluster, kind, nodes, victim):
    cluster = make_cluster(kind, nodes)
    workers = start(cluster)
    local = [cluster.spawn(1).begin_join(rank, 2, "local", launch="daemon") for rank in range(2)]
    assert [worker.result() for worker in local] == [None, None]
    for worker in workers:
        worker.begin("[total() for _ in range(10**6)]")
    wait_until(lambda: int(cluster.nodes[1].describe()["ranks"][0]["operation"]) > 3)
    cluster.nodes[victim].restart(signal.SIGKILL)
    assert together(local, "[total() for _ in range(50)]") == [[2] * 50] * 2
    answers = [worker.result() for worker in workers]
    own = [answers.pop(2 * victim) for _ in range(2)]
    assert_all_say("the daemon that launches its operations has gone", own)
    assert_all_say(f"node {victim} (ranks {2 * victim}, {2 * victim + 1}) has gone", answers)
    assert_all_say("needs a fresh join token", together(workers, "tp.reset()"))
    reset(cluster, workers)
    together(workers + local, "tp.close()")
    assert_nothing_is_left(cluster)


def test_a_worker_that_must_wait_is_told_the_ranks_that_hold_its_node(make_cluster):
    cluster = make_cluster("host", 2)
    workers = start(cluster)
    workers[3].kill()
    late = cluster.spawn(1).begin_join(3, 4, nodes=2, join_timeout=0.3)
    assert "still held by rank 2 of an earlier group" in late.result()
    assert "waits to replace rank 3" in cluster.nodes[1].log()


def test_a_silent_node_is_named(make_cluster, kind):
    cluster = make_cluster(kind, 3, "node_timeout_seconds = 3")
    workers = start(cluster, each=1)
    assert together(workers, "total()") == [3] * 3
    cluster.nodes[2].process.send_signal(signal.SIGSTOP)
    try:
        assert_all_say("node 2 (rank 2) does not answer", together(workers[:2], "total()"))
    finally:
        cluster.nodes[2].process.send_signal(signal.SIGCONT)
    reset(cluster, workers)


def test_a_rank_at_fault_is_named_on_every_node(make_cluster, kind):
    cluster = make_cluster(kind, 2)
    workers = start(cluster)
    described = cluster.nodes[1].describe()
    assert [rank["rank"] for rank in described["ranks"]] == [2, 3]
    assert "NCCL, because it spans 2 nodes" in cluster.nodes[1].ctl("describe", "tp").stdout

    for worker in workers[2:]:
        worker.begin("tp.barrier() or total()")
    assert_all_say("but rank 2 on node 1 called barrier", together(workers[:2], "total()"))
    assert_all_say("MismatchError", [worker.result() for worker in workers[2:]])
    reset(cluster, workers)

    assert_all_say("InvalidArgumentError", together(workers[2:], "tp.all_reduce(None)"))
    assert_all_say("ranks 2, 3 on node 1 was refused", together(workers[:2], "total()"))
    reset(cluster, workers)

    together(workers[:2], "tp.set_timeout(1)")
    assert_all_say(
        "after 1 s; ranks 2, 3 on node 1 are still at #1", together(workers[:2], "total()")
    )
    together(workers[:2], "tp.set_timeout(30)")
    reset(cluster, workers)

    workers[3].process.kill()
    lost = f"rank 3 (pid {workers[3].process.pid}) went away"
    assert_all_say(f"node 1 reports: {lost}", together(workers[:2], "total()"))
    assert lost in workers[2].do("total()")
    workers[3] = cluster.spawn(1).begin_join(3, 4, nodes=2)
    together(workers[:3], f"tp.reset(step=7, join_token={cluster.token()!r})")
    assert workers[3].result() is None
    assert together(workers, "tp.stops") == [[[rank, 1, 7] for rank in range(3)]] * 4
    assert together(workers, "total(2)") == [8] * 4

    together(workers[2:], "tp.close()")
    assert_all_say("node 1 closed the buffer", together(workers[:2], "total()"))
    together(workers[:2], "tp.close()")
    assert_nothing_is_left(cluster)


def test_bad_moe_calls_fail_every_node(make_cluster, kind):
    cluster = make_cluster(kind, 2)
    workers = start(cluster, **MOE)
    together(
        workers, "exec('place = lambda a: a if tp.device is None else torch.from_numpy(a).cuda()')"
    )
    together(workers, "x = place(np.ones((2, 16), 'float32'))")

    def attempt(call):
        together(workers, "one = tp.dispatch(x, ids := place(np.array([[0, 3], [1, 2]])))")
        together(workers, "two = tp.dispatch(x, ids)")
        answers = together(workers, f"[{call}, round_trip()]")
        together(workers, f"tp.reset(join_token={cluster.token()!r})")
        assert together(workers, "round_trip()") == [4] * 4
        return answers

    assert_all_say("has expert id 4", attempt("tp.dispatch(x, ids + (tp.rank == 3))"))
    assert_all_say(
        "passed handles of different dispatches",
        attempt("tp.combine(one.x, (one if tp.rank else two).handle)"),
    )
    assert_all_say("rank 2 (pid", attempt("tp.dispatch(x, ids, rows=1 if tp.rank == 2 else None)"))
    call = "tp.dispatch(x[:tp.rank], ids[:tp.rank], max_tokens=2 if tp.rank else 1)"
    assert_all_say("rank 2 sent 2 tokens to a rank that called with max_tokens 1", attempt(call))


def test_a_token_crosses_to_a_node_once(make_cluster, kind):
    cluster = make_cluster(kind, 2)
    workers = start(cluster, **MOE)
    assert together(workers, "round_trip(tokens=8)") == [4] * 4
    row, choices = 16 * 4, 4 * 8
    for node in cluster.nodes:
        assert int(node.describe()["relay"]["sent_bytes"]) == 2 * 8 * (choices + row + row)
        wait_until(lambda node=node: node.describe()["ranks"][1]["expert_tokens"] == ["32"])


def test_operators_change_it_on_every_node_or_on_none(make_cluster, kind):
    def on_all(*args, last=()):
        time.sleep(0.3)  # A change needs a lull.
        commands = [(*args,), (*args, *last)]
        calls = [in_background(n.ctl, *c) for n, c in zip(cluster.nodes, commands, strict=True)]
        return [call.result().stderr for call in calls]

    cluster = make_cluster(kind, 2)
    workers = start(cluster, each=1)
    assert_all_say(
        "for another change", on_all("resize", "tp", "--max-tokens", 9, last=["--hidden", 32])
    )
    assert together(workers, "tp.max_tokens") == [8, 8]
    assert on_all("resize", "tp", "--max-tokens", 4096) == ["", ""]
    assert together(workers, "[tp.max_tokens, total()]") == [[4096, 2]] * 2
    workers[0].do("tp.set_timeout(1)")
    assert "node 1 was not asked to suspend in time" in workers[0].do("tp.suspend()")
    workers[0].do("tp.set_timeout(30)")
    for command in (
        ["suspend", "tp"],
        ["resume", "tp"],
        ["reset", "tp", "--token", cluster.token()],
    ):
        assert on_all(*command) == ["", ""]
    assert_all_say("an operator has reset it", together(workers, "total()"))
    assert together(workers, "total()") == [2, 2]
    cluster.nodes[1].json("destroy", "tp", "--force")
    assert "node 1 reports: it was destroyed" in workers[0].do("total()")
    together(workers, "tp.close()")
    assert_nothing_is_left(cluster)


def test_a_join_that_cannot_work_says_why_and_leaves_nothing(make_cluster, kind):
    cluster = make_cluster(kind, 3)
    workers = [cluster.spawn(node) for node in range(3)]
    assert_nothing_is_left(cluster)
    answers = join(cluster, workers, options_of=lambda rank: {"hidden": 16 + rank // 2})
    assert_all_say(
        "8 x 16 float32 (protocol 2), but node 2 has 3 ranks on 3 nodes, 8 x 17", answers
    )
    token = cluster.token()
    wait_until(lambda: len(listening_ports(cluster.nodes[0].process.pid)) == 1)
    answers = join(cluster, workers[:2], 3, join_token=token, join_timeout=4)
    assert_all_say("node 2 (rank 2) did not join in time", answers)
    assert_all_say(
        "the join token is stale", join(cluster, workers, join_token=token, join_timeout=2)
    )
    assert_all_say("not one that a daemon made", join(cluster, workers, join_token=token[:-1]))
    assert_all_say("is for 2 nodes, not 3", join(cluster, workers, join_token=cluster.token(2)))
    assert_all_say("ask for auto or daemon launch", join(cluster, workers, launch="inline"))
    assert_all_say("neither be elastic", join(cluster, workers, elastic=True, **MOE))
    assert_all_say("4 ranks do not divide evenly", join(cluster, workers, 4, join_token=token))
    assert_nothing_is_left(cluster)
    assert join(cluster, workers) == [None] * 3


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("", "going over NCCL needs GPUs, and this daemon runs the host backend"),
        ('nccl_library = "libnone.so"', 'cannot load NCCL from "libnone.so".* set nccl_library'),
        (
            'nccl_library = "libm.so.6"',
            'cannot load NCCL from "libm.so.6": it has no ncclGetVersion',
        ),
    ],
)
def test_a_daemon_without_nccl_says_so(config, words):
    with Daemon("host", config=config) as daemon:
        client = commd.connect(daemon.socket)
        with pytest.raises(commd.UnavailableError, match=f"^{words}"):
            client.make_join_token(2)
        spec = {"rank": 0, "max_tokens": 1, "hidden": 1}
        with pytest.raises(commd.UnavailableError, match=words):
            client.all_reduce_buffer("tp", world_size=2, nodes=2, join_token="any", **spec)
        with pytest.raises(commd.UnavailableError, match=words):
            client.all_reduce_buffer("tp", world_size=1, peer_access=False, **spec)
        assert daemon.buffers() == []
