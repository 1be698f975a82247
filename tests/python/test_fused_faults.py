"""Bad operands of the fused all-reduces are named, and a failed call leaves no plausible output."""

import functools
import re
import time

import numpy as np
import pytest

import commd
from commd import ExpertRows, Norm, Quantise, Quantised
from fused_reference import Fused
from pool import cases
from threads import assert_works, in_background, join_all

X = np.ones((4, 16), np.float32)
WEIGHT = X[0].copy()
ONE = np.ones(1, np.float32)
CODES = np.zeros((4, 16), np.uint8)
MAP = np.zeros((4, 2), np.int32)
DENSE = np.ones((4, 2, 16), np.float32)
LAST = 0.5  # The rank at fault calls last, since a buffer that has failed starts no call.


def norm(x=X, **options):
    return lambda tp: tp.all_reduce_rmsnorm(x, None, WEIGHT, **options)


def sandwich(**options):
    return lambda tp: tp.all_reduce_sandwich(X, X, **options)


def quantise(*how, out=None, **options):
    return norm(quantise=Quantise(*how, **options), out=out)


REFUSED = [
    (quantise("fp9"), "format 'fp9' is not one of"),
    (quantise("fp8_static"), "fp8_static needs a factor"),
    (quantise("fp8_static", 0.5), "factor is a float, not a"),
    (quantise("fp8_static", WEIGHT), "factor is 1 x 16, but must be 1 x 1"),
    (quantise("fp8_static", ONE.astype(np.float16)), "factor is float16, but must be float32"),
    (quantise("fp8_token", ONE), "fp8_token takes no factor"),
    (quantise("fp8_token", layout="8x4"), "fp8_token has no choice of scale layout"),
    (quantise("fp8_token", out=X.copy()), "out has type ndarray, not commd.Quantised"),
    (quantise("fp8_token", out=Quantised(CODES)), "fp8_token needs room for its scales"),
    (quantise("fp8_token", out=Quantised(CODES, ONE)), "scales has 4 bytes, but .* needs 16"),
    (quantise("fp8_token", out=Quantised(CODES[:3], ONE)), "codes is 3 x 16, but must be 4 x 16"),
    (quantise("fp8_static", ONE, out=Quantised(CODES, ONE.copy())), "fp8_static has no scales"),
    (quantise("fp8_group"), "group size 128 of fp8_group does not divide the hidden size 16"),
    (quantise("nvfp4", group_size=32), "nvfp4 takes no group_size"),
    (norm(ExpertRows(X, MAP.ravel())), r"row_map is \[8\], not \[tokens, top_k\]"),
    (lambda tp: tp.reduce_scatter(X, np.ones(2, int)), "the counts add up to 2"),
    (quantise("fp8_group", group_size=0), "group size 0"),
    (quantise("fp8_group", group_size=2, out=Quantised(CODES, MAP)), r"packed ones are \[1, 4\]"),
    (
        quantise("fp8_group", None, 1, "linear", out=Quantised(CODES, CODES)),
        "codes and scales overlap",
    ),
    (norm(quantise="nvfp4"), "quantise has type str, not commd.Quantise"),
    (norm(weight_bias=np.inf), "weight_bias inf is not finite"),
    (norm(ExpertRows(X)), r"without row_map, .* \[experts, tokens, hidden\]"),
    (
        norm(ExpertRows(DENSE), out=X.copy(), residual_out=X.copy()),
        "residual_out has 4 tokens, but the expert rows give 2",
    ),
    (
        lambda tp: tp.all_gather_sandwich(ExpertRows(DENSE), None, counts=[4, 4]),
        "the expert rows have 2 tokens, but this rank's count is 4",
    ),
    (
        lambda tp: tp.all_reduce_sandwich(DENSE, DENSE.reshape(2, 4, 16)),
        r"residual has shape \[2, 4, 16\], but input has \[4, 2, 16\]",
    ),
    (norm(ExpertRows(X, MAP.astype(np.int64))), "row_map is int64, but must be int32"),
    (norm(ExpertRows(X, MAP, X)), "expert weights is 4 x 16, but must be 4 x 2"),
    (norm(ExpertRows(X, MAP, MAP.astype(np.float16))), "expert weights is float16"),
    (norm(ExpertRows(X, MAP, shared=X[:2])), "shared is 2 x 16, but must be 4 x 16"),
    (norm(ExpertRows(X.astype(np.float16), MAP)), "is float16, but the buffer is for float32"),
    (norm(ExpertRows(X, MAP), out=X), "out overlaps the expert rows"),
    (sandwich(out=X.copy()), "out is given, but there is no next norm"),
    (sandwich(quantise=Quantise("fp8_token")), "no last norm"),
    (sandwich(post_norm=WEIGHT), "post_norm has type ndarray, not commd.Norm"),
    (sandwich(post_norm=Norm(WEIGHT[:8])), "post norm's weight is 1 x 8, but must be 1 x 16"),
    (sandwich(next_norm=Norm(eps=-1)), "eps -1 is negative"),
    (sandwich(scales=2.0), "scales 2.0 is not a pair"),
    (sandwich(scales=(1, np.nan)), "residual's scale nan is not finite"),
    (lambda tp: tp.all_gather(X, [4]), r"counts \[4\] must be 2 numbers"),
    (lambda tp: tp.all_gather(X, [4, -1]), "must be 2 numbers from 0"),
    (lambda tp: tp.all_gather(X, [3, 3]), "input has 4 tokens, but this rank's count is 3"),
    (lambda tp: tp.all_gather(X, out=X.copy()), "out is 4 x 16, but must be 8 x 16"),
    (lambda tp: tp.all_gather_sandwich(X, X), "residual is 4 x 16, but must be 8 x 16"),
    (lambda tp: tp.reduce_scatter(X[:3]), "3 tokens do not divide among 2 ranks"),
    (lambda tp: tp.reduce_scatter(X, out=X[1:3]), "out partly overlaps input"),
]


def test_a_bad_operand_is_named_and_the_buffer_goes_on(host):
    buffers = join_all(host, 2)
    for call, words in REFUSED:
        for tp in buffers:
            with pytest.raises(commd.InvalidArgumentError, match=f'buffer "tp": .*{words}'):
                call(tp)
    assert_works(buffers)


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ({"post_norm": Norm()}, "with a post norm"),
        ({"scales": (1, 1)}, "with scales"),
        ({"next_norm": Norm()}, "with a next norm"),
    ],
)
def test_ranks_with_other_stages_disagree(host, launch, stage, words):
    buffers = join_all(host, 2, launch=launch)
    calls = [in_background(sandwich(**stage), buffers[0]), in_background(sandwich(), buffers[1])]
    for call in calls:
        with pytest.raises(commd.MismatchError, match=words):
            call.result()


def failure_of(w, tp, call):
    """A host call raises at once, and a GPU's only later. A rank may hear of it in the barrier."""
    try:
        call()
        tp.barrier()
        w.sync()
        tp.check()
    except commd.Error as error:
        w.sync()
        return error
    raise AssertionError("the call did not fail")


def a_bad_row_is_named_and_poisons_its_token(w):
    for index, (row, options) in enumerate(
        [(9, {}), (-2, {"sm_budget": 1, "algorithm": "two_shot"})]
    ):
        with w.join(f"row{index}") as tp:
            how = Quantise("fp8_token", keep_unquantised=True)
            trial = Fused(5, experts="mapped", quantise=how, options=options).on(w, tp)
            out, hidden = trial.run()
            w.sync()
            w.meet()
            if w.rank == 1:
                trial.x.row_map[3, 1] = row
                time.sleep(LAST)
            error = failure_of(w, tp, functools.partial(trial.run, out=out, residual_out=hidden))
            assert re.search(f"row_map of rank 1 .* gives token 3 row {row},", str(error))
            assert all(tensor[3].float().isnan().all() for tensor in (*out, hidden))
            w.meet()


def ranks_with_other_counts_are_named(w):
    with w.join("counts") as tp:
        counts = [[1, 2, 2], [1, 2, 2], [2, 1, 2]][w.rank]
        x = w.case(5, 64).x
        out = x[: counts[w.rank]].clone()
        w.meet()
        time.sleep(LAST * (w.rank == 2))
        error = failure_of(w, tp, lambda: tp.reduce_scatter(x, counts, out=out))
        assert re.search(
            "reduce_scatter of 5 x 64 bfloat16 in all with different counts", str(error)
        )
        assert w.rank == 2 or out.isnan().all()
        w.meet()


def a_missing_rank_poisons_every_output(w):
    gather = Fused([2, 0, 3], sandwich=True, post_norm=True)
    for index, call in enumerate([Fused(1, 7168), Fused(40, options={"sm_budget": 2}), gather]):
        with w.join(f"missing{index}") as tp:
            how = Quantise("nvfp4", layout="linear", keep_unquantised=True)
            trial = call.but(quantise=how).on(w, tp)
            out, hidden = trial.run()
            w.sync()
            w.meet()
            tp.set_timeout(0.2)
            if w.rank == 0:
                error = failure_of(
                    w, tp, functools.partial(trial.run, out=out, residual_out=hidden)
                )
                assert isinstance(error, commd.DeadlineError)
                assert hidden.isnan().all()
                assert out.unquantised.isnan().all()
                assert (out.scales == 0xFF).all()
                assert (out.codes == 0xFF).all()
            w.meet()


FAILURES = [
    a_bad_row_is_named_and_poisons_its_token,
    ranks_with_other_counts_are_named,
    a_missing_rank_poisons_every_output,
]


@cases(FAILURES)
def test_failures_are_named_and_poison_the_outputs(pool, kind, launch, scenario):
    pool.run(scenario, kind, launch, 3)
