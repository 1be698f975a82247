"""The size up to which a buffer's all-reduce is one-shot."""

import math
import re

import numpy as np
import pytest

import commd
from threads import in_background, join, join_all, on_all

X = np.ones((4, 16), np.float32)


def test_the_cutoff_chooses_the_algorithm(host):
    """Ranks that run different algorithms disagree, which shows what `auto` became."""
    buffers = join_all(host, 2, launch="inline", one_shot_max_bytes=128)
    assert "up to 128 B" in host.ctl("describe", "tp").stdout
    on_all(buffers, lambda tp: tp.resize(max_tokens=64))
    assert buffers[0].one_shot_max_bytes == 128

    def beside_auto(tokens, algorithm):
        forced = in_background(buffers[0].all_reduce, X[:tokens], algorithm=algorithm)
        return buffers[1].all_reduce(X[:tokens]) + forced.result()

    assert (beside_auto(2, "one_shot") == 4).all()
    assert (beside_auto(3, "two_shot") == 4).all()
    with pytest.raises(commd.MismatchError, match="different algorithm"):
        beside_auto(3, "one_shot")


def test_workers_take_an_operators_cutoff_and_may_not_contradict_it(host):
    spec = ["--world-size=1", "--max-tokens=8", "--hidden=16", "--dtype=float32"]
    host.json("create", "tp", *spec, "--one-shot-max-bytes=1KiB")
    with pytest.raises(commd.MismatchError, match=r"one_shot_max_bytes 1024, but .* 5"):
        join(host, one_shot_max_bytes=5)
    assert join(host).one_shot_max_bytes == 1024
    moe = host.ctl("create", "ep", *spec, "--num-experts=2", "--top-k=1", "--one-shot-max-bytes=1")
    assert "not for an MoE buffer" in moe.stderr


def test_bench_prints_the_cutoff_that_its_times_support(host):
    arguments = ["bench", "--cutoff", "--tokens=64,1", "--hidden=512", "--launch=inline"]
    rows = host.json(*arguments)["results"]
    assert [row["bytes"] for row in rows] == [1024, 65536]
    # The product of the times that a cutoff would give, for each that it could be.
    costs = {
        cutoff: math.prod(
            row["one_shot_us" if row["bytes"] <= cutoff else "two_shot_us"] for row in rows
        )
        for cutoff in (0, 1024, 65536)
    }
    assert costs[rows[0]["one_shot_max_bytes"]] == pytest.approx(min(costs.values()), rel=1e-3)
    assert re.search(r"^one_shot_max_bytes = \d+ ", host.ctl(*arguments).stdout, re.MULTILINE)
