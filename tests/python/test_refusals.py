"""A layer's refusal on one rank must not pair that rank's next step with its peers' last."""

import gc
import weakref

import pytest

import commd
from commd import compat
from commd.compat import beam, deep_ep, flashinfer_comm, vllm
from commd.moe import ExpertParallel, LayerConfig, ParallelConfig, make_prepare_finalize
from pool import cases
from threads import join
from worker import torch

LAYER = LayerConfig(hidden=8, num_experts=4, top_k=1, max_tokens=4)
X, IDS, WEIGHTS = torch.ones(2, 8).bfloat16(), torch.zeros(2, 1).long(), torch.ones(2, 1)


def check(w, make, bad, good, error, words):
    """`bad` and `good` take what `make` gives."""
    layer = make()
    with pytest.raises(error, match=words):
        bad(layer)
    good(layer)

    layer = make()
    w.meet()
    if w.rank == 1:
        with pytest.raises(error, match=words):
            bad(layer)
    with pytest.raises(commd.MismatchError, match="refused for bad arguments"):
        good(layer)
    w.meet()


def deep_ep_calls(w):
    def send(buffer, experts=4, most=4, x=X, **options):
        return buffer.low_latency_dispatch(x, IDS, most, experts, use_fp8=False, **options)

    def fresh():
        return deep_ep.Buffer(w.group)

    def used_for_two_layers():
        buffer = fresh()
        send(buffer), send(buffer, experts=6)
        return buffer

    wide = torch.ones(2, 40000).bfloat16()
    for make in (fresh, used_for_two_layers):
        check(w, make, lambda b: send(b, most=1), send, commd.InvalidArgumentError, "2 tokens")
        check(w, make, lambda b: send(b, hook=True), send, TypeError, "hook")
        check(w, make, lambda b: send(b, most="4"), send, TypeError, "str")
    # The daemon refuses to grow it.
    check(w, used_for_two_layers, lambda b: send(b, x=wide), send, commd.Error, "40000")

    def send_v2(buffer, experts=4):
        return buffer.dispatch(X, IDS, num_experts=experts)

    def v2():
        return deep_ep.ElasticBuffer(w.group, num_max_tokens_per_rank=4)

    check(w, v2, lambda b: send_v2(b, None), send_v2, commd.InvalidArgumentError, "num_experts")


def all_reduce_drop_ins(w):
    comm, gamma = flashinfer_comm, X[0].clone()

    def workspace():
        return comm.create_allreduce_fusion_workspace(max_token_num=4, hidden_dim=8, group=w.group)

    def fuse(workspace, **options):
        usual = {"residual_in": X, "rms_gamma": gamma}
        comm.allreduce_fusion(X, workspace=workspace, pattern=1, **usual | options)

    check(w, workspace, lambda made: fuse(made, out=X), fuse, TypeError, "out")
    check(w, workspace, lambda made: fuse(made, rms_eps=gamma), fuse, RuntimeError, "ambiguous")

    def for_beam():
        return beam.BeamAllReduceWorkspace.create(w.group, 8, 4, X.dtype)

    def sandwich(workspace, residual=X):
        beam.beam_allreduce_norm_residual_norm(X, residual, *[None] * 5, workspace)

    check(w, for_beam, lambda made: sandwich(made, None), sandwich, AttributeError, "NoneType")

    def for_vllm():
        return vllm.CustomAllreduce(w.group, "cpu")

    for name in ("all_reduce", "custom_all_reduce", "custom_all_gather", "custom_reduce_scatter"):
        calls = [lambda made, x=x, name=name: getattr(made, name)(x) for x in (None, X)]
        check(w, for_vllm, *calls, AttributeError, "NoneType")

    def handle():
        shared = comm.create_shared_buffer(64, w.group)
        handles.append(comm.init_custom_ar(shared, None, w.rank, True))
        return handles[-1]

    def custom(fa):
        comm.all_reduce(fa, X, X.clone(), 0, 0)

    handles = []
    check(w, handle, lambda fa: comm.all_reduce(fa, X), custom, TypeError, "missing")
    for fa in handles:
        comm.dispose(fa)

    def one_call(_, x=X):
        compat.allreduce_residual_rmsnorm(w.group, x, X, gamma)

    for make in (compat.cleanup_workspaces, lambda: one_call(compat.cleanup_workspaces())):
        check(w, make, lambda _: one_call(_, None), one_call, commd.InvalidArgumentError, "is None")
    compat.cleanup_workspaces()


def prepare_and_finalize(w):
    def make():
        return make_prepare_finalize(ParallelConfig("allgather_reducescatter", w.group), LAYER)

    def good(layer):
        assert len(layer.prepare(X, IDS, WEIGHTS, counts=[2, 2]).x) == 4

    for options, error, words in [
        ({"counts": 4}, commd.InvalidArgumentError, "counts 4 is not a list"),
        ({"counts": [2, 2, 1]}, commd.InvalidArgumentError, "must be 2 numbers"),
        ({"counts": [3, 3]}, commd.InvalidArgumentError, "3 tokens, but x has 2"),
        ({"extra": []}, TypeError, "extra"),
    ]:
        check(w, make, lambda e, o=options: e.prepare(X, IDS, WEIGHTS, **o), good, error, words)
    check(w, make, lambda layer: layer.finalize(X), good, TypeError, "prepared")


def runners(w):
    for phase in ("prefill", "decode"):

        def make(phase=phase):
            return ExpertParallel(w.group, LAYER).runner(phase)

        def good(runner):
            runner.dispatch(X, IDS, WEIGHTS)

        check(w, make, lambda runner: runner.dispatch(X, IDS), good, TypeError, "topk_weights")
        check(w, make, lambda runner: runner.combine(X, None), good, AttributeError, "handle")


def a_refusal_counts_once_at_any_depth(w):
    runner = ExpertParallel(w.group, LAYER).runner("decode")
    too_many = [torch.cat([tensor] * 3) for tensor in (X, IDS, WEIGHTS)]
    for arguments in ([X, IDS], [None, IDS, WEIGHTS], too_many):
        # Against one that the runner refuses itself.
        with pytest.raises((TypeError, commd.InvalidArgumentError)):
            runner.dispatch(*arguments[: 3 * w.rank])
        got = runner.dispatch(X, IDS, WEIGHTS)
        assert torch.equal(runner.combine(got.x, got), X)


@cases(
    [
        deep_ep_calls,
        all_reduce_drop_ins,
        prepare_and_finalize,
        runners,
        a_refusal_counts_once_at_any_depth,
    ],
    ["host"],
)
def test_every_layer_counts_what_it_refuses(pool, kind, scenario):
    pool.run(scenario, kind, "inline", 2, group=True)


def test_a_refusal_does_not_keep_the_tensors(host):
    tp, x = join(host), torch.ones(2, 16)
    kept = weakref.ref(x)
    gc.disable()
    try:
        with pytest.raises(commd.InvalidArgumentError, match="algorithm"):
            tp.all_reduce(x, algorithm="none")
        del x
        assert kept() is None
    finally:
        gc.enable()
