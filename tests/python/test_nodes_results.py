"""Buffers that NCCL relays give the right numbers: over real NCCL on a GPU, else a stand-in."""

import functools
import os
import threading

import pytest

import commd
import test_fused_results
import test_moe_results
import test_results
from backends import FAST_KINDS
from moe_reference import LAYOUTS, Traffic
from pool import cases
from threads import in_background
from worker import EPS, SPREAD, Worker, assert_identical, torch

QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"


def spread(lanes, peer_access, scenario, w):
    w.place = {"group": w.group, "peer_access": peer_access}
    w.relayed, w.lanes = True, lanes
    scenario(w)


def run(pool, scenario, kind, nodes, world_size, peer_access=True, **env):
    lanes = world_size // nodes if peer_access else 1
    scenario = functools.partial(spread, lanes, peer_access, scenario)
    pool.run(scenario, kind, "daemon", world_size, nodes=nodes, group=True, **env)
    assert not any(node.buffers() for node in pool.node.nodes)


def all_ranks_get_the_same_bits(w):
    """With more than two islands, NCCL's order decides the rounding."""
    with w.join(max_tokens=256, hidden=2048) as tp:
        for tokens in (1, 7, 70, 70, 70, 600):
            random = torch.Generator().manual_seed(tokens)
            terms = torch.randn(w.world_size, tokens, 2048, generator=random).bfloat16()
            x = terms[w.rank].to(w.device)
            normed, total = tp.all_reduce_rmsnorm(x, None, x.new_ones(2048), EPS)
            roundings = len(w.islands()) * 2**-8 * terms.double().abs().sum(0)
            assert ((total.cpu().double() - terms.double().sum(0)).abs() <= roundings).all()
            for own in (normed, total):
                for other in tp.all_gather(own).chunk(w.world_size):
                    assert_identical(other, own.cpu())

            whole, counts = (4 * terms).round() + 0, [0] * w.world_size
            counts[0], counts[-1] = tokens // 3, tokens - tokens // 3
            assert_identical(tp.all_reduce(whole[w.rank].to(w.device)), whole.sum(0))
            part = tp.reduce_scatter(whole[w.rank].to(w.device), counts)
            assert_identical(tp.all_gather(part, counts), whole.sum(0))
        tp.barrier()
        w.sync()
        tp.check()


def buffers_whose_calls_come_in_any_order_do_not_deadlock(w):
    """One for each hardware queue of an MPS client, since a waiting call holds up its queue."""

    def work(tp, value):
        with torch.cuda.stream(torch.cuda.Stream(tp.device) if w.on_gpu else None):
            x = torch.full((30, 64, 1024), value, dtype=torch.bfloat16, device=w.device)
            w.sync()
            start.wait()
            for rows in x:
                tp.all_reduce(rows, out=rows)
                if w.on_gpu:
                    torch.cuda.current_stream().synchronize()
            return x

    count = int(os.environ.get(QUEUES, "2"))
    start = threading.Barrier(count)
    buffers = [w.join(f"tp{index}", max_tokens=64) for index in range(count)]
    runs = [in_background(work, tp, value) for value, tp in enumerate(buffers, 1)]
    for value, totals in enumerate([run.result() for run in runs], 1):
        assert totals.unique().tolist() == [value * w.world_size]
    for tp in buffers:
        tp.close()


def graphs_outlast_changes(w):
    with w.join_moe(max_tokens=8) as ep, w.join(max_tokens=8) as tp:
        traffic = Traffic(w, ep, 8)
        got, combined = traffic.dispatch(), torch.empty_like(traffic.x)
        x, total = (torch.ones(8, 1024, dtype=torch.bfloat16, device=w.device) for _ in range(2))

        def step():
            traffic.dispatch(out=got)
            ep.combine(traffic.run_experts(got), got.handle, out=combined)
            tp.all_reduce(x, out=total)

        replay = w.replayable(step)
        for change in (
            lambda buffer: buffer.resize(max_tokens=2048),
            lambda buffer: buffer.resize(max_tokens=8),
            lambda buffer: (buffer.suspend(), buffer.resume()),
            lambda buffer: buffer.reset(group=w.group),
        ):
            change(ep), change(tp)
            combined.zero_(), total.zero_()
            replay()
            traffic.check_combine(combined, got.handle)
            assert total.unique().tolist() == [w.world_size]
        with pytest.raises(commd.InvalidArgumentError, match="has no balanced dispatch"):
            ep.balance(traffic.ids)
        traffic.round_trip()


@cases(
    test_results.EVERYTHING + test_fused_results.EVERYTHING + test_moe_results.EVERYTHING,
    FAST_KINDS,
)
def test_two_nodes_pass_the_tests_of_one(pool, kind, scenario):
    run(pool, scenario, kind, 2, 4)


@cases(
    [
        all_ranks_get_the_same_bits,
        test_moe_results.every_layout_and_routing,
        test_moe_results.weights_and_biases,
        test_moe_results.wire_formats,
        test_fused_results.gathered_sandwiches,
        graphs_outlast_changes,
        buffers_whose_calls_come_in_any_order_do_not_deadlock,
    ],
    FAST_KINDS,
)
def test_three_nodes(pool, kind, scenario):
    run(pool, scenario, kind, 3, 6)


@cases([buffers_whose_calls_come_in_any_order_do_not_deadlock], FAST_KINDS)
def test_a_dozen_buffers_at_once(pool, kind, scenario):
    run(pool, scenario, kind, 2, 4, **{QUEUES: "12"})


@pytest.mark.parametrize(
    "scenario", [all_ranks_get_the_same_bits, test_moe_results.every_layout_and_routing]
)
@pytest.mark.parametrize(
    ("kind", "nodes", "world_size"), [("host", 1, 3), ("host", 2, 4), ("mps", 2, 2)]
)
def test_gpus_without_peer_access(pool, kind, nodes, world_size, scenario):
    if kind != "host" and SPREAD:
        nodes = 1  # NCCL takes two ranks of one process only if each has a GPU.
    run(pool, scenario, kind, nodes, world_size, peer_access=False)


class ThreadWorker:
    """What `Traffic` needs of a worker."""

    def __init__(self, rank, world_size, lanes):
        self.rank, self.world_size, self.lanes = rank, world_size, lanes
        self.device, self.seeds = "cpu", iter(range(100))

    islands = Worker.islands

    def sync(self):
        pass


def test_more_ranks_than_one_node_can_have(make_cluster):
    def work(rank):
        client, w = commd.connect(cluster.sockets[rank // 7]), ThreadWorker(rank, 35, 7)
        spec = {"rank": rank, "world_size": 35, "nodes": 5, "max_tokens": 4, "hidden": 32}
        with client.moe_buffer("ep", num_experts=80, top_k=6, join_token=tokens[0], **spec) as ep:
            for layout in LAYOUTS:
                traffic = Traffic(w, ep, [4, 0, 3], routing="messy")
                traffic.round_trip(layout=layout)
            chosen = [set(ids) for ids in traffic.ids.tolist()]
            in_rank = [[bool(ids & set(owned)) for owned in traffic.owned] for ids in chosen]
            assert ep.count_tokens(traffic.ids).in_rank.tolist() == in_rank
            with pytest.raises(commd.InvalidArgumentError, match="has no mask"):
                ep.read_mask(torch.ones(35, dtype=torch.int32))
        with client.all_reduce_buffer("tp", dtype="float32", join_token=tokens[1], **spec) as tp:
            counts = [other % 3 for other in range(35)]
            gathered = tp.all_gather(torch.full((rank % 3, 32), float(rank)), counts)
            assert gathered[:, 0].tolist() == [r for r in range(35) for _ in range(r % 3)]
            assert_identical(tp.all_reduce(gathered), 35 * gathered)

    cluster = make_cluster("host", 5)
    tokens = [cluster.token() for _ in range(2)]
    for rank in [in_background(work, rank) for rank in range(35)]:
        rank.result()
