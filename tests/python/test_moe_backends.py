"""commd.moe: every backend gives the unsharded layer, in its own layout."""

import pytest

import commd
from backends import FAST_KINDS
from commd.moe import (
    BACKENDS,
    ExpertParallel,
    LayerConfig,
    ParallelConfig,
    QuantConfig,
    Router,
    bytes_per_token,
    make_prepare_finalize,
    round_up_hidden,
)
from exact_tokens import Tokens
from pool import cases
from worker import torch

LAYER = LayerConfig(hidden=256, num_experts=12, top_k=3, max_tokens=8)
BLOCK = QuantConfig("fp8", (128, 128))
QUANTS = [
    None,
    BLOCK,
    QuantConfig("fp8", per_token=True),
    QuantConfig("fp8"),
    QuantConfig("mxfp8", mx_alignment=512),
]
SENDS = {
    "deepep_high_throughput": [1],
    "deepep_low_latency": [1],
    "nixl_ep": [1],
    "deepep_v2": [1, 4],
    "mori": [1, 2, 3],
    "flashinfer_nvlink_one_sided": [1, 4],
}


def widen(got):
    """The tokens are whole numbers, which rounding gives back."""
    if got.scales is None:
        return got.x.float()
    scales, width = got.scales, 256 // got.scales.shape[-1]
    if scales.dtype != torch.float32:
        scales, width = (scales.view(torch.uint8)[..., :8].float() - 127).exp2(), 32
    return (got.x.float() * scales.repeat_interleave(width, -1)).round()


def run_experts(exchange, got):
    """Expert e multiplies by e % 3 + 1."""
    x, local = widen(got), torch.tensor(exchange.local_experts, device=got.x.device)
    if exchange.layout == "batched":
        return (x * (local % 3 + 1)[:, None, None]).bfloat16()
    if exchange.layout == "grouped":
        owners = local.repeat_interleave(torch.tensor(got.expert_counts, device=x.device))
        return (x * ((owners % 3 + 1) * got.topk_weights)[:, None]).bfloat16()
    gains = (got.topk_idx % 3 + 1) * (got.topk_idx[..., None] == local).any(-1)
    if exchange.backend in ("local", "deepep_v2"):
        return (x[..., None, :] * gains[..., None]).bfloat16()
    return (x * (gains * got.topk_weights).sum(-1, keepdim=True)).bfloat16()


def check_layer(t, y):
    t.assert_summed(y, (t.weights * (t.ids % 3 + 1) * (t.ids >= 0)).sum(-1).cpu())


def every_backend_gives_the_whole_layer(w):
    """MoonEP needs weights, and is in test_balanced.py."""
    configs = [ParallelConfig(name, w.group) for name in BACKENDS if name != "moonep"]
    configs += [ParallelConfig("deepep_v2", w.group, eager=True)]
    for name in ("deepep_low_latency", "deepep_high_throughput", "mori_low_latency", None):
        configs.append(ParallelConfig(name, w.group, "round_robin"))
    for parallel in configs:
        for index, quant in enumerate(QUANTS):
            if parallel.backend == "flashinfer_nvlink_one_sided" and index in (2, 3):
                with pytest.raises(commd.InvalidArgumentError, match="only in blocks"):
                    make_prepare_finalize(parallel, LAYER, quant)
                continue
            exchange, t = make_prepare_finalize(parallel, LAYER, quant), Tokens(w, [8, 0, 5], 256)
            got = exchange.prepare(t.x, t.ids, t.weights)
            assert (got.scales is not None) == (index in SENDS.get(exchange.backend, [1, 2, 3, 4]))
            assert got.x.shape[-1] * got.x.itemsize == exchange.payload_bytes
            if got.scales is not None:
                assert got.scales.shape[-1] * got.scales.itemsize == exchange.scale_bytes
            check_layer(t, exchange.finalize(run_experts(exchange, got), got))


def layouts_and_ids_are_each_backends(w):
    t = Tokens(w, [8, 2, 5], 256)
    (run,) = t.received()
    sent, local = t.rows_of(run, t.all_ids), t.local_ids(run)

    def prepare(name, **options):
        exchange = make_prepare_finalize(ParallelConfig(name, w.group), LAYER)
        return exchange.prepare(t.x, t.ids, t.weights, **options)

    for name, invalid, rows, dtype in [
        ("deepep_high_throughput", 0 if w.rank else 11, len(run), torch.int64),
        ("deepep_v2", -1, 24, torch.int64),
        ("flashinfer_nvlink_two_sided", 12, 24, torch.int32),
    ]:
        ids = prepare(name).topk_idx
        assert (ids.shape, ids.dtype) == ((rows, 3), dtype)
        assert ids[: len(run)].tolist() == sent.masked_fill(local < 0, invalid).tolist()
        assert (ids[len(run) :] == invalid).all()
    got = prepare("mori")
    assert (got.topk_idx[: got.handle.rows[0]].tolist(), got.topk_idx.dtype) == (
        sent.tolist(),
        torch.int32,
    )
    ids = prepare("flashinfer_nvlink_one_sided").topk_idx
    for source, rows in enumerate(t.received("rank_major")):
        wanted = t.rows_of(rows, t.all_ids).tolist()
        assert ids[source].tolist() == wanted + [[-1] * 3] * (8 - len(rows))
    for counts in (None, t.tokens):
        got = prepare("allgather_reducescatter", counts=counts, extras=[t.ids[:, 0].contiguous()])
        assert torch.equal(got.x.cpu(), torch.cat(t.all_x))
        assert torch.equal(got.extras[0].cpu(), torch.cat(t.all_ids)[:, 0])
    got = prepare("batched")
    for expert, rows in enumerate(got.x):
        wanted = t.x[(t.ids == expert).any(-1)]
        assert torch.equal(rows, torch.cat([wanted, wanted.new_zeros(8 - len(wanted), 256)]))

    exchange = make_prepare_finalize(
        ParallelConfig("deepep_low_latency", w.group, "round_robin"), LAYER
    )
    assert exchange.global_to_physical.tolist() == [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11]
    assert exchange.physical_to_global.tolist() == [0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11]
    assert exchange.local_expert_global_ids.tolist() == list(range(w.rank, 12, 3))


def options_and_graphs(w):
    for name in ("deepep_low_latency", "deepep_v2", "allgather_reducescatter"):
        exchange = make_prepare_finalize(ParallelConfig(name, w.group), LAYER, BLOCK)
        t = Tokens(w, 6, 256, top_k=1)
        options = {"counts": t.tokens} if name == "allgather_reducescatter" else {}
        y = torch.empty_like(t.x)

        def step(exchange=exchange, t=t, options=options, y=y):
            got = exchange.prepare(
                t.x, t.ids, t.weights, apply_router_weight_on_input=True, **options
            )
            x = widen(got)
            if got.topk_idx is not None:
                first = exchange.local_experts[0]
                x = x * ((got.topk_idx >= first) & (got.topk_idx < first + 4))
            exchange.finalize(x.bfloat16(), got, out=y)

        w.replayable(step)()
        t.assert_summed(y, t.weight_sums())
    assert exchange.prepare(t.x, t.ids, t.weights, defer_input_quant=True).scales is None
    t = Tokens(w, 6, 256)
    for name, option in [
        ("mori", "apply_router_weight_on_input"),
        ("deepep_v2", "apply_router_weight_on_input"),
        ("batched", "defer_input_quant"),
        ("deepep_v2", "counts"),
    ]:
        exchange = make_prepare_finalize(ParallelConfig(name, w.group), LAYER)
        with pytest.raises(commd.InvalidArgumentError, match=option):
            exchange.prepare(t.x, t.ids, t.weights, **{option: True})


def mistakes_are_named(w):
    t = Tokens(w, 6, 256)
    placement = "round_robin" if w.rank else "linear"
    with pytest.raises(commd.MismatchError, match="placement"):
        make_prepare_finalize(ParallelConfig("deepep_low_latency", w.group, placement), LAYER)
    for name in ("deepep_high_throughput", "allgather_reducescatter"):
        exchange = make_prepare_finalize(ParallelConfig(name, w.group), LAYER)
        for arguments, message in [
            ((t.x, t.weights, t.ids), "topk_idx is torch.float32"),
            ((None, t.ids, t.weights), "x is a NoneType"),
            ([torch.cat([v, v]) for v in (t.x, t.ids, t.weights)], "12 tokens"),
        ]:
            with pytest.raises(commd.InvalidArgumentError, match=message):
                exchange.prepare(*arguments)
        got = exchange.prepare(t.x, t.ids, t.weights)
        with pytest.raises(commd.InvalidArgumentError, match="not a Tensor and a Handle"):
            exchange.finalize(got.x, got.handle)
        with pytest.raises(commd.InvalidArgumentError, match="but its topk_idx has"):
            exchange.finalize(got.x[:, None], got)
        exchange.finalize(got.x, got)
    exchange = make_prepare_finalize(ParallelConfig("deepep_low_latency", w.group), LAYER)
    with pytest.raises(commd.InvalidArgumentError, match="have the shapes"):
        exchange.prepare(t.x, t.ids[:, :1], t.x[0].float(), apply_router_weight_on_input=True)


def runners_share_a_buffer_that_can_be_cleared(w):
    engine = ExpertParallel(w.group, LAYER, "mixed", decode_max_tokens=4)
    prefill, decode = engine.runner("prefill"), engine.runner("decode")
    logits = torch.randn(4, 12, device=w.device)
    ids, weights = prefill.select(logits)
    assert torch.equal(ids, logits.topk(3).indices)
    ids, weights = decode.select(logits, Router("noaux_tc", groups=3, kept_groups=1, scale=2.0))
    assert (ids // 4 == ids[:, :1] // 4).all()
    torch.testing.assert_close(weights.sum(-1), torch.full_like(weights[:, 0], 2))
    for _ in range(2):
        t = Tokens(w, [8, 0, 5], 256)
        got = prefill.dispatch(t.x, t.ids, t.weights)
        assert torch.equal(got.x.cpu(), t.rows_of(t.received()[0]))
        t.assert_summed(prefill.combine(got.x, got), t.in_rank().sum(-1))
        t = Tokens(w, [4, 1, 0], 256)
        got = decode.dispatch(t.x, t.ids, t.weights, hook=True)
        got.hook()
        assert got.x.shape == (4, 12, 256)
        t.assert_summed(decode.combine(got.x, got), t.weight_sums())
        engine.clear()
        with pytest.raises(commd.ConflictError, match=r"cleared; call recreate"):
            prefill.dispatch(t.x, t.ids, t.weights)
        engine.recreate()
    with pytest.raises(commd.InvalidArgumentError, match="decode role has no prefill"):
        ExpertParallel(w.group, LAYER, "decode").runner("prefill")


@cases(
    [
        every_backend_gives_the_whole_layer,
        layouts_and_ids_are_each_backends,
        options_and_graphs,
        mistakes_are_named,
        runners_share_a_buffer_that_can_be_cleared,
    ],
    FAST_KINDS,
)
def test_backends_and_runners(pool, kind, scenario):
    pool.run(scenario, kind, "inline", 3, group=True)


def test_sizes():
    assert [round_up_hidden(name, 2880) for name in BACKENDS] == [3072] * 4 + [2880] * 7
    assert round_up_hidden("deepep_v2", 2880, "float32") == 2944
    assert round_up_hidden("deepep_low_latency", 3100) == 4096
    for quant, sizes in [
        (None, (5760, 0)),
        (QuantConfig("nvfp4"), (1440, 180)),
        (QuantConfig("mxfp8", mx_alignment=512), (2880, 96)),
        (QuantConfig("nvfp4", input_dtype=torch.float16), (5760, 0)),
    ]:
        assert bytes_per_token("flashinfer_nvlink_one_sided", 2880, quant) == sizes
    assert bytes_per_token("mori", 7168, BLOCK) == (7168, 224)
    for backend in ("deepep_low_latency", "nixl_ep"):
        assert bytes_per_token(backend, 7168, QuantConfig("fp8", (1, 128))) == (14336, 0)
    for arguments, message in [
        (("deepep_low_latency", 8200), "above"),
        (("nixl_ep", 8200), "above"),
        (("pplx", 1), "not one of"),
        (("deepep_v2", 1, "flaot32"), "dtype 'flaot32' is not one of"),
    ]:
        with pytest.raises(commd.InvalidArgumentError, match=message):
            round_up_hidden(*arguments)
    with pytest.raises(commd.InvalidArgumentError, match="input_dtype 'float32'"):
        bytes_per_token("mori", 8, QuantConfig(input_dtype="float32"))
