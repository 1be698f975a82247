"""The routers against their formulas, in float64."""

import pytest

import commd
from daemon import has_gpu
from ranks import run_ranks

torch = pytest.importorskip("torch")


def draw(*shape, device):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def best(scores, count):
    return scores.sort(descending=True, stable=True).indices[:, :count]


def assert_routes(results, ids, weights):
    assert results[0].tolist() == ids.tolist()
    torch.testing.assert_close(results[1].double(), weights, rtol=2e-5, atol=1e-9)
    dense = torch.zeros_like(results[2]).scatter(1, results[0], results[1])
    assert torch.equal(results[2], dense)


def softmax(device):
    for tokens, experts, top_k in [(37, 256, 8), (5, 896, 32), (3, 5, 5), (0, 8, 1), (2, 2048, 1)]:
        logits, bias = (
            3 * draw(tokens, experts, device=device),
            draw(experts, device=device) / experts,
        )
        p = logits.double().softmax(-1)
        ids = best(p + bias, top_k)
        chosen = p.gather(1, ids)
        assert_routes(
            commd.route_softmax(logits, top_k, bias=bias, normalise=False, dense=True), ids, chosen
        )
        assert_routes(
            commd.route_softmax(logits, top_k, bias=bias, dense=True),
            ids,
            chosen / chosen.sum(-1, keepdim=True),
        )
    assert commd.route_softmax(torch.zeros(1, 70, device=device), 3)[0].tolist() == [[0, 1, 2]]


def grouped(device):
    for experts, groups, kept, top_k in [
        (256, 8, 4, 8),
        (160, 32, 3, 6),
        (384, 1, 1, 8),
        (6, 6, 2, 2),
    ]:
        logits, bias = draw(29, experts, device=device), draw(experts, device=device) - 1
        p = logits.double().sigmoid()
        scores = (p + bias).view(29, groups, -1)
        chosen_groups = best(scores.sort(descending=True).values[..., :2].sum(-1), kept)
        allowed = torch.zeros(29, groups, dtype=torch.bool, device=device).scatter(
            1, chosen_groups, True
        )
        ids = best(scores.masked_fill(~allowed[..., None], -torch.inf).flatten(1), top_k)
        chosen = p.gather(1, ids)
        results = commd.route_grouped(
            logits, top_k, bias=bias, groups=groups, kept_groups=kept, scale=2.5, dense=True
        )
        assert_routes(results, ids, 2.5 * chosen / chosen.sum(-1, keepdim=True))


def replicas(device):
    def table(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    tables = {
        "replicas": table([[0, 4, 5], [1, 0, 0], [2, 6, 7], [3, 8, 0]]),
        "replica_counts": table([3, 1, 3, 2]),
    }
    for tokens in (128, 1100):
        logits, loads = draw(tokens, 4, device=device), table([10, 0, 0, 0])
        logical, weights = commd.route_softmax(logits, 3)
        ids, same_weights = commd.route_softmax(logits, 3, **tables, loads=loads)
        assert torch.equal(weights, same_weights)
        assert torch.equal(loads, logical.flatten().bincount() + table([10, 0, 0, 0]))
        options, counts = (t.tolist() for t in tables.values())
        for token, (experts, got) in enumerate(zip(logical.tolist(), ids.tolist(), strict=True)):
            state, draws = token + 256 * (token % (128 if tokens == 128 else 5)), []
            for _ in experts:
                state ^= state >> 7
                state ^= state << 9 & 0xFFFFFFFF
                state ^= state >> 13
                draws.append(state)
            assert token != 1 or draws == [132883, 67377468, 472837246]
            assert got == [options[e][d % counts[e]] for e, d in zip(experts, draws, strict=True)]
    tables["replica_counts"] = table([0, 4, -1, 99])
    assert (commd.route_softmax(logits, 3, **tables)[0] == -2).all()


def logits_that_are_not_numbers(device):
    logits = draw(4, 64, device=device)
    logits[0], logits[1, ::2], logits[2, 5], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    results = [
        commd.route_softmax(logits, 8),
        commd.route_grouped(logits, 8, groups=8, kept_groups=2),
    ]
    for ids, _ in results:
        assert all(len(set(row) & set(range(64))) == 8 for row in ids.tolist())
    ids, weights = results[1]
    assert (ids[0].tolist(), weights[0].tolist()) == (list(range(8)), [1 / 8] * 8)
    assert (ids[1] % 2 == 1).all()


ROUTERS = [softmax, grouped, replicas, logits_that_are_not_numbers]


def on_the_gpu(_, scenario):
    scenario("cuda")


@pytest.mark.parametrize("scenario", ROUTERS)
def test_on_the_cpu(scenario):
    scenario("cpu")


@pytest.mark.skipif(not has_gpu(), reason="no GPU")
@pytest.mark.parametrize("scenario", ROUTERS)
def test_on_the_gpu(scenario):
    run_ranks(on_the_gpu, 1, scenario)


def test_bad_arguments():
    logits = torch.zeros(2, 6)
    calls = {
        "top_k 7 is outside 1 to 6": lambda: commd.route_softmax(logits, 7),
        "logits is bfloat16, but must be float32": lambda: commd.route_softmax(
            logits.bfloat16(), 1
        ),
        "bias is 1 x 5, but must be 1 x 6": lambda: commd.route_softmax(
            logits, 1, bias=torch.zeros(5)
        ),
        "go together": lambda: commd.route_softmax(logits, 1, loads=logits),
        "do not make 4 equal groups": lambda: commd.route_grouped(logits, 1, groups=4),
        "more than the 2 experts": lambda: commd.route_grouped(logits, 3, groups=3),
    }
    for message, call in calls.items():
        with pytest.raises(commd.InvalidArgumentError, match=message):
            call()
