"""MoE buffers through resizes, suspends, lost workers and restarts."""

import signal

import numpy as np
import pytest

import commd
from daemon import commctl, wait_until
from moe_reference import Traffic, torch
from pool import cases, run_workers
from scripted import together
from threads import in_background, on_all

SPEC = {"max_tokens": 8, "hidden": 16, "num_experts": 2, "top_k": 2, "dtype": "float32"}
FLAGS = ["--world-size", 8, "--max-tokens", 128, "--hidden", 7168, "--num-experts", 256]


class Decoder:
    """A captured round trip."""

    def __init__(self, worker, ep):
        self.traffic = traffic = Traffic(worker, ep, 16)
        self.got = traffic.dispatch(layout="batched", max_tokens=16)
        self.out = torch.empty_like(traffic.x)

        def step():
            traffic.dispatch(layout="batched", out=self.got)
            ep.combine(traffic.run_experts(self.got), self.got.handle, out=self.out)

        step()
        self.replay = worker.replayable(step)

    def check(self):
        self.out.zero_()
        self.replay()
        self.traffic.check_combine(self.out, self.got.handle)


def changes(worker):
    with worker.join_moe(role="decode", arena_bytes=None, hidden=2048) as ep:
        decoder = Decoder(worker, ep)
        decoder.check()
        if worker.rank == 1:
            ep.resize(max_tokens=300)
        worker.meet()

        Traffic(worker, ep, [300, 2]).round_trip(arena=True)
        decoder.check()

        ep.resize(role="prefill")
        assert ep.role == "prefill"
        Traffic(worker, ep, 300).round_trip(layout="grouped", rows="exact")
        ep.resize(max_tokens=16, role="mixed")
        decoder.check()

        ep.suspend()
        with pytest.raises(commd.ConflictError, match="suspended"):
            decoder.traffic.dispatch()
        ep.resume()
        decoder.check()
        Traffic(worker, ep, 16).round_trip(arena=True)

        ep.resize(num_experts=13, top_k=5)
        assert (ep.num_experts, ep.top_k) == (13, 5)
        with pytest.raises(commd.InvalidArgumentError, match="stale: it is for 10 experts"):
            ep.combine(decoder.got.x, decoder.got.handle)
        Traffic(worker, ep, 16).round_trip(layout="batched")


def an_old_graph_reads_memory_that_came_later(worker):
    with worker.join_moe(max_tokens=64, hidden=4096, arena_bytes=2 << 20) as ep:
        traffic = Traffic(worker, ep, 64)
        got, out = traffic.dispatch(), torch.empty_like(traffic.x)
        rows = traffic.run_experts(got)
        if worker.rank == 0:
            replay = worker.replayable(lambda: ep.combine(rows, got.handle, out=out))
        worker.meet()
        if worker.rank == 1:
            ep.resize(arena_bytes=8 << 20)
            spacer = ep.empty(4 << 20, "uint8")
            ep.combine(ep.empty(rows.shape).copy_(rows), got.handle, out=out)
            del spacer
        else:
            replay()
        traffic.check_combine(out, got.handle)


def a_hook_that_is_due_runs_at_close(worker):
    with worker.join_moe() as ep:
        traffic = Traffic(worker, ep, 7)
        got = traffic.dispatch(hook=worker.rank == 0)
    traffic.check_dispatch(got)


@cases(
    [
        changes,
        an_old_graph_reads_memory_that_came_later,
        a_hook_that_is_due_runs_at_close,
    ]
)
def test_changes(pool, kind, launch, scenario):
    pool.run(scenario, kind, launch, 2)


def an_operator_may_not_spoil_a_graph(worker):
    with worker.join_moe(max_tokens=128, hidden=7168, arena_bytes=32 << 20) as ep:
        traffic = Traffic(worker, ep, 128)
        x, ids = ep.empty(traffic.x.shape), ep.empty(traffic.ids.shape, "int64").copy_(traffic.ids)
        got = ep.dispatch(x, ids, arena=True)
        replay = worker.replayable(lambda: ep.dispatch(x, ids, out=got))
        worker.meet()
        refusal = commctl("resize", "ep", "--max-tokens", 1).stderr
        assert "has captured flat dispatch of top 3 of 10 experts" in refusal
        worker.meet()
        replay()


def test_an_operator_may_not_spoil_a_graph(node, launch):
    if node.backend == "host":
        pytest.skip("the host has no graphs")
    run_workers(node, launch, 2, [an_operator_may_not_spoil_a_graph])


@pytest.mark.parametrize("restart", [None, signal.SIGKILL])
def test_a_replacement_and_its_peers_read_each_others_arenas(
    plain_node, launch, spawn, spawn_group, restart
):
    spec = SPEC | {"launch": launch}
    group = spawn_group(2, **spec)
    assert together(group, "round_trip(1)") == [2, 2]
    assert group[0].do("tp.resize(max_tokens=6000)") is None
    if restart:
        plain_node.restart(restart)
        wait_until(lambda: plain_node.state() == "ready")
        assert together(group, "round_trip(2)") == [4, 4]

    group[0].begin("round_trip(3)")
    group[1].kill()
    assert "rank 1" in group[0].result()
    group[1] = spawn().begin_join(1, 2, **spec)
    assert group[0].do("len(tp.reset())") == 1
    assert group[1].result() is None
    assert together(group, "round_trip(5, 6000)") == [10, 10]


def test_an_operator_creates_and_changes_it(host):
    flags = ["--world-size", 2, "--max-tokens", 8, "--hidden", 16, "--dtype", "float32"]
    assert "needs both --num-experts and --top-k" in host.refusal(
        "create", "ep", *flags, "--role", "decode"
    )
    host.json("create", "tp", *flags)
    assert "it is for all-reduce" in host.refusal("resize", "tp", "--num-experts", 4)
    flags += ["--num-experts", 2, "--top-k", 2]
    assert (
        host.json("create", "ep", *flags)["buffer"]["memory"]
        == host.json("estimate", *flags)["memory"]
    )

    client = commd.connect(host.socket)
    with pytest.raises(commd.MismatchError, match="top 2 of 2 experts, mixed"):
        client.all_reduce_buffer(
            "ep", rank=0, world_size=2, max_tokens=8, hidden=16, dtype="float32"
        )
    joins = [in_background(client.moe_buffer, "ep", rank=r, world_size=2, **SPEC) for r in range(2)]
    buffers = [join.result() for join in joins]
    assert "num_experts 5000 is outside" in host.refusal("resize", "ep", "--num-experts", 5000)
    assert "needs no change" in host.ctl("resize", "ep", "--role", "mixed").stdout
    host.json("resize", "ep", "--role", "decode")
    on_all(buffers, lambda ep: ep.resize(num_experts=6))
    assert [(ep.local_experts, ep.role) for ep in buffers] == [
        (range(3), "decode"),
        (range(3, 6), "decode"),
    ]

    x, ids = np.ones((1, 16), np.float32), np.array([[5, 4]])
    results = on_all(buffers, lambda ep: ep.dispatch(x, ids, layout="grouped", rows="exact"))
    assert [got.handle.expert_rows.tolist() for got in results] == [[0, 0, 0], [0, 2, 2]]
    assert "grouped dispatch of top 2 of 6 experts" in host.ctl("dump", "ep").stdout


def test_the_config_makes_it(host):
    table = '[[buffer]]\nname = "ep"\nworld_size = 2\nmax_tokens = 8\nhidden = 16\n'
    host.restart(config=table + 'num_experts = 6\ntop_k = 2\nrole = "prefill"')
    assert (
        "MoE, 2 ranks, 8 x 16 bfloat16, top 2 of 6 experts, prefill"
        in host.ctl("describe", "ep").stdout
    )


def test_decode_takes_at_most_64_mib_beside_tensors(host):
    flags = [*FLAGS, "--top-k", 8, "--role", "decode", "--launch", "inline", "--arena-bytes", 0]
    assert int(host.json("estimate", *flags)["total_bytes"]) <= 8 * 64 << 20


def test_paddle_tensors(host):
    paddle = pytest.importorskip("paddle")
    with commd.connect(host.socket).moe_buffer("ep", rank=0, world_size=1, **SPEC) as ep:
        x = paddle.ones([3, 16], "bfloat16")
        ids, weights = commd.route_softmax(paddle.zeros([3, 2]), 2)
        got = ep.dispatch(x, ids, weights, layout="batched")
        assert got.handle.expert_rows.tolist() == [3, 3]
        assert ep.combine(got.x, got.handle, weights).astype("float32").tolist() == [[1] * 16] * 3
        got = ep.dispatch(x, ids, quantise="fp8_block", column_major_scales=True, arena=True)
        assert (got.x.dtype, got.scales.shape) == (paddle.float8_e4m3fn, [8, 1])
        assert got.x[:3].astype("float32").tolist() == [[448] * 16] * 3
