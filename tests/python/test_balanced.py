"""A balanced dispatch gives every rank as many rows, and its layer matches the unsharded one."""

import collections
import itertools
import os

import pytest

import commd
from backends import FAST_KINDS
from commd.moe import LayerConfig, ParallelConfig, QuantConfig, make_prepare_finalize
from daemon import wait_until
from pool import cases, run_workers
from worker import assert_identical, torch

HIDDEN, WIDTH = 64, 24


def draw_ids(routing, tokens, experts, top_k, seed):
    generator = torch.Generator().manual_seed(seed)
    popularity = torch.ones(experts) if routing == "uniform" else 1 / torch.arange(1, experts + 1)
    repeats = routing == "ragged"
    ids = torch.multinomial(popularity.expand(tokens + 1, -1), top_k, repeats, generator=generator)
    if routing == "hot":
        ids[:, 0], ids[:, 1:] = experts - 2, -1
    if routing == "ragged":
        ids[torch.rand(ids.shape, generator=generator) < 0.3] = -1
    return ids[:tokens]


def reference_plan(all_ids, experts, slots):
    """For each rank: the (source, token) of each group's rows, and the expert in each slot."""
    ranks = range(len(all_ids))
    homes = [part.tolist() for part in torch.arange(experts).tensor_split(len(ranks))]
    rows = collections.defaultdict(list)
    for source, ids in enumerate(all_ids):
        for token, choices in enumerate(ids.tolist()):
            for expert in set(choices) - {-1}:
                rows[expert].append((source, token))
    shares = [collections.Counter({expert: len(rows[expert]) for expert in own}) for own in homes]
    even = torch.arange(sum(map(len, rows.values()))).tensor_split(len(ranks))
    surplus = [share.total() - len(part) for share, part in zip(shares, even, strict=True)]
    quotas = [{} for _ in ranks]
    while max(surplus) > 0:
        donor, borrower = surplus.index(max(surplus)), surplus.index(min(surplus))
        quotas[donor][borrower] = -surplus[borrower]
        surplus[donor], surplus[borrower] = surplus[donor] + surplus[borrower], 0
    for donor, owed in enumerate(quotas):
        while any(owed.values()):
            borrower = max(sorted(owed), key=owed.get)
            expert = max(homes[donor], key=shares[donor].get)
            moved = min(owed[borrower], shares[donor][expert])
            owed[borrower] -= moved
            shares[donor][expert] -= moved
            shares[borrower][expert] += moved
    plans = []
    for rank in ranks:
        groups = [[rows[e].pop(0) for _ in range(shares[rank][e])] for e in range(experts)]
        borrowed = [
            (len(groups[e]), e) for e in range(experts) if groups[e] and e not in homes[rank]
        ]
        lent = [expert for _, expert in sorted(borrowed, reverse=True)[:slots]]
        groups += [groups[expert] for expert in lent] + [[]] * (slots - len(lent))
        groups = [[] if group in lent else own for group, own in enumerate(groups)]
        plans.append((groups, lent + [-1] * (slots - len(lent))))
    return plans


def plans_follow_the_rule(w):
    shapes = [(10, 3, 2, 40), (3, 2, 1, 9), (64, 8, 4, 300), (900, 32, 0, 50), (7, 1, 5, 700)]
    for seed, (experts, top_k, slots, most) in enumerate(shapes):
        options = {"num_experts": experts, "top_k": top_k, "max_tokens": most, "hidden": 8}
        with w.join_moe(f"ep{seed}", **options) as ep:
            for routing in ("uniform", "zipf", "hot", "ragged"):
                tokens = [most, 0, most // 3, most] if routing == "ragged" else [most] * 4
                all_ids = [
                    draw_ids(routing, tokens[rank], experts, top_k, 10 * seed + rank)
                    for rank in range(w.world_size)
                ]
                ids = all_ids[w.rank].to(w.device, torch.int32 if seed % 2 else torch.int64)
                x = torch.zeros(len(ids), 8, dtype=torch.bfloat16, device=w.device)
                plan = ep.balance(ids, slots=slots, alignment=1 + seed)
                got = ep.dispatch(x, handle=plan, sources=True)

                plans = reference_plan(all_ids, experts, slots)
                loads = [sum(map(len, groups)) for groups, _ in plans]
                assert max(loads) - min(loads) <= 1
                groups, lent = plans[w.rank]
                padded = [
                    [s * most + t for s, t in rows] + [-1] * (-len(rows) % (1 + seed))
                    for rows in groups
                ]
                assert plan.slot_experts.tolist() == lent
                assert plan.group_rows.tolist() == list(map(len, groups))
                assert plan.cu_seqlens.tolist() == list(itertools.accumulate(map(len, padded)))
                sources = list(itertools.chain(*padded))
                assert got.sources.tolist() == sources + [-1] * (len(got.x) - len(sources))
                assert got.handle.rows.item() == plan.rows.item() == len(sources)
            ep.check()


class Layer:
    """Small whole numbers throughout, so that sharding changes no bit."""

    def __init__(self, w, ep, slots):
        generator = torch.Generator().manual_seed(0)
        shapes = (HIDDEN, WIDTH), (WIDTH, HIDDEN)
        self.whole = [
            torch.randint(-2, 3, (ep.num_experts, *shape), generator=generator).float()
            for shape in shapes
        ]
        self.weights = [ep.expert_weights(shape, "float32", slots=slots) for shape in shapes]
        for weights, whole in zip(self.weights, self.whole, strict=True):
            weights.local.copy_(whole[ep.local_experts])
        self.groups = [
            [weights.of_group(group) for weights in self.weights]
            for group in range(ep.num_experts + slots)
        ]
        self.ones = torch.ones(2, 2, device=w.device)
        self.ones @ self.ones  # cuBLAS starts outside any capture.

    def experts(self, x, plan):
        """With static shapes, as a graph needs."""
        groups = (torch.arange(len(x), device=x.device)[:, None] >= plan.cu_seqlens).sum(1)
        out = torch.zeros_like(x)
        for group, (up, down) in enumerate(self.groups):
            out = torch.where((groups == group)[:, None], (x @ up).relu() @ down, out)
        return out

    def unsharded(self, x, ids, weights):
        up, down = (whole[ids] for whole in self.whole)
        each = torch.einsum("tkw,tkwh->tkh", torch.einsum("th,tkhw->tkw", x, up).relu(), down)
        return (each * (weights * (ids >= 0))[..., None]).sum(1) + 0.0


def a_layer_matches_the_unsharded_one(w):
    tokens, top_k = 24 - 5 * w.rank, 4
    options = {"num_experts": 14, "top_k": top_k, "max_tokens": 24, "hidden": HIDDEN}
    ep = w.join_moe(dtype="float32", shared_arenas=True, **options)
    layer = Layer(w, ep, slots=1)
    x, out = (torch.zeros(tokens, HIDDEN, device=w.device) for _ in range(2))
    ids = torch.zeros(tokens, top_k, dtype=torch.int64, device=w.device)
    weights, rows = torch.zeros(tokens, top_k, device=w.device), torch.zeros(15, device=w.device)

    def step():
        got = ep.dispatch(x, ids, weights, layout="balanced", alignment=4, prefetch=layer.weights)
        ep.combine(layer.experts(got.x, got.plan), got.handle, "dispatched", out=out)
        rows.copy_(got.plan.group_rows)

    run, in_slots, remote = w.replayable(step), 0, 0
    for seed, routing in enumerate(["uniform", "zipf", "hot", "ragged"] * 2):
        torch.manual_seed(10 * seed + w.rank)
        given = [
            torch.randint(-3, 4, x.shape).float(),
            draw_ids(routing, tokens, 14, top_k, 10 * seed + w.rank),
            torch.randint(1, 5, weights.shape) / 4,
        ]
        for tensor, value in zip((x, ids, weights), given, strict=True):
            tensor.copy_(value)
        run()
        assert_identical(out + 0.0, layer.unsharded(*given))
        in_slots += rows[-1].item()
        remote += rows[:-1].sum().item() - rows[ep.local_experts].sum().item()
    ep.check()
    own = layer.weights[0]
    assert own.addresses().tolist() == [up.data_ptr() for up, _ in layer.groups]
    assert ep.expert_weights((HIDDEN, WIDTH), "float32", slots=own).slots is own.slots
    w.meet()
    return in_slots, remote


def bad_calls_are_refused(w):
    ep = w.join_moe("bad", num_experts=8)
    x = torch.zeros(2, 256, dtype=torch.bfloat16, device=w.device)
    ids = torch.zeros(2, 3, dtype=torch.int32, device=w.device)
    weights, odd = ep.expert_weights([8], slots=2), ep.expert_weights([3], slots=1)
    plan = ep.balance(ids, slots=2)
    got = ep.dispatch(x, handle=plan)
    factors = torch.ones(16, device=w.device)
    for call, problem in [
        (lambda: ep.balance(ids, slots=257), "the number of slots"),
        (lambda: ep.prefetch(plan, odd), "not a multiple of 16 bytes"),
        (lambda: ep.prefetch(got.handle, weights), "takes a Plan"),
        (lambda: ep.prefetch(ep.balance(ids, slots=1), weights), "slot_experts"),
        (lambda: ep.dispatch(x, ids, prefetch=[weights]), "only for a balanced dispatch"),
        (lambda: ep.dispatch(x, ids, layout="balanced", prefetch=[weights, odd]), "differ in"),
        (lambda: ep.dispatch(x, ids, out=got), "out has 2 slots"),
        (lambda: ep.dispatch(x, ids, layout="balanced", rows="exact"), "rows"),
        (lambda: ep.dispatch(x, handle=plan, quantise="fp8_by_expert", factors=factors), "not for"),
        (lambda: ep.combine(got.x, got.handle, ids.float(), topk_idx=ids), "takes no topk_idx"),
        (lambda: ep.expert_weights([9], slots=weights), "share their slots"),
        (lambda: weights.of_group(10), "not one of 8 experts and 2 slots"),
    ]:
        with pytest.raises(commd.InvalidArgumentError, match=problem):
            call()
    if w.launch == "daemon":
        with pytest.raises(commd.InvalidArgumentError, match="needs shared_arenas"):
            weights.of_rank((w.rank + 1) % w.world_size)
    assert ep.dispatch(x, ids, out=got, prefetch=[weights]).plan is not plan

    spacer = ep.empty(1024 * w.rank)
    moved = ep.expert_weights([8], slots=2)
    with pytest.raises(commd.MismatchError, match="their place in the arena"):
        (ep.prefetch(plan, moved), w.sync(), wait_until(ep.check))
    del spacer

    assert plan.expert_offsets.count_nonzero() == 0
    ep, plans = w.join_moe("small", num_experts=8), []
    with pytest.raises(commd.InvalidArgumentError, match="2 rows, but its outputs have 1"):
        (plans.append(ep.balance(ids, rows=1)), w.sync(), wait_until(ep.check))
    assert all(plan.cu_seqlens.count_nonzero() == 0 for plan in plans)


@cases(
    [plans_follow_the_rule, bad_calls_are_refused, a_layer_matches_the_unsharded_one], FAST_KINDS
)
def test_balanced_dispatch(pool, kind, launch, scenario):
    results = pool.run(scenario, kind, launch, 4)
    if scenario is a_layer_matches_the_unsharded_one:
        in_slots, remote = zip(*results, strict=True)
        assert sum(in_slots) > 0
        assert sum(remote) > 0, "no borrowed expert was left without a slot"


def redundant_experts_take_over(w):
    """Rank r holds the model's experts r and r + 1; the expert e multiplies by e + 1."""
    ep = w.join_moe("spare", num_experts=6, top_k=2, hidden=8, dtype="float32", elastic=True)
    replicas = [[0, 5], [1, 2], [3, 4]]
    tables = ep.expert_tables(replicas)
    factors = torch.tensor([w.rank + 1.0, (w.rank + 1) % 3 + 1.0], device=w.device)[:, None, None]
    x = torch.ones(16, 8, device=w.device)
    logits = torch.eye(3, device=w.device)[torch.arange(16) % 3] * -50
    routed, placed = torch.zeros_like(x), torch.zeros_like(x)
    routing = {"replicas": tables.replicas, "replica_counts": tables.replica_counts}

    def step():
        for out, options, placement in ((routed, routing, None), (placed, {}, tables.placement)):
            ids, _ = commd.route_softmax(logits, 2, **options)
            got = ep.dispatch(x, ids, layout="batched", placement=placement)
            ep.combine(got.x * factors, got.handle, out=out)

    def require(*sums):
        run()
        for out in (routed, placed):
            assert out[:, 0].tolist() == [sums[token % 3] for token in range(16)]

    run = w.replayable(step)
    require(5, 4, 3)
    ep.change_members(remove=[1])
    if w.rank == 1:
        return
    for table, problem in [
        (replicas, "expert 1 at 2, which is missing: rank 1 is not a member"),
        ([[0], [1], [6]], "the buffer's experts are 0 to 5"),
        ([[0], [], [4]], "expert 1 has no replica"),
        ([[0, 5, 0], [1], [4]], "room for 2"),
        ([[0], [1]], "placement"),
    ]:
        before = tables.placement.clone()
        with pytest.raises(commd.InvalidArgumentError, match=problem):
            tables.replace(table)
        assert torch.equal(before, tables.placement)
    assert tables.follow_members() == []
    require(5, 4, 3)
    ep.change_members(remove=[2])
    if w.rank == 0:
        with pytest.raises(commd.InvalidArgumentError, match=r"experts \[2\] are missing"):
            tables.follow_members()
        assert tables.follow_members(drop=True) == [2]
        require(2, 1, 3)
        assert ep.read_mask(torch.zeros(3, dtype=torch.int32, device=w.device)).tolist() == [
            0,
            1,
            1,
        ]
        ep.check()


class Some:
    """The first ranks, as a group that can send nothing."""

    def __init__(self, rank, size):
        self.Get_rank, self.Get_size, self.allgather = lambda: rank, lambda: size, None


def nixl_grows_and_shrinks(w):
    def require(ranks):
        x = torch.ones(2 * ranks, 128, dtype=torch.bfloat16, device=w.device)
        ids = torch.arange(2 * ranks, device=w.device)[:, None]
        got = exchange.prepare(x, ids, torch.ones(2 * ranks, 1, device=w.device))
        assert list(got.x.shape) == [2, 3 * 8, 128]
        own = torch.tensor(exchange.local_experts, device=w.device)[:, None, None]
        assert exchange.finalize(got.x * own, got)[:, 0].tolist() == list(range(2 * ranks))

    ranks = max(2, w.rank + 1)
    parallel = ParallelConfig(
        "nixl_ep", Some(w.rank, ranks), "round_robin", max_ranks=3, name="nixl"
    )
    if w.rank == 2:
        w.meet()
    layer = LayerConfig(hidden=128, num_experts=2 * ranks, top_k=1, max_tokens=8)
    exchange = make_prepare_finalize(parallel, layer, framework="torch")
    assert exchange.num_dispatchers == 3
    if w.rank < 2:
        require(2)
        w.meet()
        exchange.connect_ranks([2])
    require(3)
    exchange.disconnect_ranks([2])
    if w.rank < 2:
        require(2)
        exchange.buffer.check()


def moonep_runs_a_layer(w):
    parallel = ParallelConfig("moonep", w.group, weight_bytes=1 << 20, token_padding=8)
    config = LayerConfig(hidden=HIDDEN, num_experts=12, top_k=3, max_tokens=20, dtype="float32")
    exchange = make_prepare_finalize(parallel, config, QuantConfig())
    layer = Layer(w, exchange.buffer, slots=4)
    given = [
        torch.randint(-3, 4, (20, HIDDEN)).float(),
        draw_ids("zipf", 20, 12, 3, w.rank),
        torch.randint(1, 5, (20, 3)) / 4,
    ]
    got = exchange.prepare(*(tensor.to(w.device) for tensor in given), prefetch=layer.weights)
    assert got.plan.group_rows.sum() == 60
    assert (got.x[got.topk_weights == 0] == 0).all()
    out = exchange.finalize(layer.experts(got.x, got.plan) * got.topk_weights[:, None], got)
    assert_identical(out + 0.0, layer.unsharded(*given))
    w.meet()


@cases([moonep_runs_a_layer, nixl_grows_and_shrinks, redundant_experts_take_over], FAST_KINDS)
def test_tables_and_the_backends_that_use_all_this(pool, kind, launch, scenario):
    pool.run(scenario, kind, launch, 3, group=True)


def the_weights_of_a_rank_that_has_left_read_as_nan(w):
    ep = w.join_moe(elastic=True, shared_arenas=True)
    weights = ep.expert_weights([8], slots=1)
    weights.local.fill_(7)
    w.sync()
    w.meet()
    theirs = weights.of_rank(1)
    assert (theirs == 7).all()
    if not w.on_gpu:
        array = theirs.view(torch.int16).numpy()
        child = os.fork() or os._exit(int((array == -1).all()))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    ep.change_members(remove=[1])
    assert w.rank == 1 or theirs.isnan().all()


def test_a_view_outlasts_its_owner(plain_node, launch):
    run_workers(plain_node, launch, 2, [the_weights_of_a_rank_that_has_left_read_as_nan])
