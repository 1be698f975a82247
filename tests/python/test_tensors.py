"""What the Python package accepts and returns."""

import os
import subprocess
import sys

import numpy as np
import pytest

import commd
from threads import join

X = np.arange(32, dtype=np.float32).reshape(2, 16)
WEIGHT = np.full(16, 2, np.float32)
NORMED = 2 * (2 * X) / np.sqrt(np.mean((2 * X.astype(float)) ** 2, -1, keepdims=True) + 1e-6)


@pytest.fixture
def tp(host, launch):
    with join(host, launch=launch) as buffer:
        yield buffer


def test_importing_commd_imports_no_framework():
    script = "import commd, sys; sys.exit(len({'torch', 'paddle', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


CHECK_FRAMEWORK = """
import sys, commd, numpy as np, {name} as framework
tp = commd.connect().all_reduce_buffer("tp", rank=0, world_size=1, max_tokens=8, hidden=16,
                                       dtype=framework.{dtype})
x, weight = framework.full([2, 16], 3, dtype=framework.{dtype}), tp.empty(16, "float32")
weight[:] = 2
for result, value in zip(tp.all_reduce_rmsnorm(x, x, weight), [2, 6]):
    assert type(result) is type(x) is type(weight) and result.dtype == x.dtype
    assert (result == value).all(), result
"""


@pytest.mark.parametrize(
    ("name", "dtype"), [("numpy", "float16"), ("torch", "bfloat16"), ("paddle", "float32")]
)
def test_results_are_of_the_callers_kind(host, name, dtype):
    if subprocess.run(
        [sys.executable, "-c", f"import {name}"], capture_output=True, check=False
    ).returncode:
        pytest.skip(f"no {name}")
    script = CHECK_FRAMEWORK.format(name=name, dtype=dtype)
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | host.env,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr


def test_a_parameter_can_be_the_weight(tp):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X)
    normed, _ = tp.all_reduce_rmsnorm(x, x, torch.nn.Parameter(torch.from_numpy(WEIGHT)))
    np.testing.assert_allclose(normed, NORMED, rtol=1e-6)


def test_pytorchs_views_and_subclasses_are_read_and_its_other_layouts_are_refused(tp):
    torch = pytest.importorskip("torch")

    class Own(torch.nn.Parameter):
        pass

    room = torch.arange(80.0).view(5, 16)
    tp.all_reduce(Own(room[3:]), out=room[1:3])
    assert room[:, 0].tolist() == [0, 48, 64, 48, 64]
    for x, words in [
        (room.T, r"of shape \[16, 5\] has strides \[1, 16\]"),
        (room.to_sparse(), "cannot be read"),
        (room.to("meta"), "cannot be read"),
        (room[0, 0], "is a scalar"),
        (torch.tensor([1j]).conj().imag, ".*is a conjugated or negated view"),
        (torch.tensor([1j, 2j]).conj(), ".*is a conjugated or negated view"),
    ]:
        with pytest.raises(commd.InvalidArgumentError, match=f'buffer "tp": input {words}'):
            tp.all_reduce(x, out=room)
    for options in ({"algorithm": ["auto"]}, {"sm_budget": 0.0}):
        with pytest.raises(commd.InvalidArgumentError, match=r"is not (one of|an integer)"):
            tp.all_reduce(room, **options)


@pytest.mark.parametrize("weight_bias", [0, 0.0, 1.0])
def test_tokens_may_be_arranged_in_any_one_way(tp, weight_bias):
    x = np.ones((8, 16), np.float32)
    _, total = tp.all_reduce_rmsnorm(x, x.reshape(2, 4, 16), WEIGHT, weight_bias=weight_bias)
    assert total.tolist() == (2 * x).tolist()
    with pytest.raises(commd.InvalidArgumentError, match=r"residual has shape \[2, 4, 16\]"):
        tp.all_reduce_rmsnorm(
            x.reshape(4, 2, 16), x.reshape(2, 4, 16), WEIGHT, weight_bias=weight_bias
        )


def test_bad_operands_are_refused_by_name_and_nothing_is_written(tp):
    read_only = X.copy()
    read_only.flags.writeable = False
    room = np.zeros(40, np.float32)
    cases = [
        ({"x": X.astype(np.float16)}, "input is float16, but the buffer is for float32"),
        ({"x": X.astype(np.int32)}, "input is int32, not"),
        ({"x": X.astype(">f4")}, "input cannot be read"),
        ({"x": X.tolist()}, "input is a list"),
        ({"x": np.zeros((), np.float32)}, "input is a scalar"),
        ({"x": np.zeros((2, 32), np.float32)[:, ::2]}, r"input .* strides \[32, 2\]"),
        ({"residual": np.broadcast_to(X[0], X.shape)}, r"residual .* strides \[0, 1\]"),
        ({"residual": X[:1]}, r"residual is 1 x 16, but must be 2 x 16 to match the input"),
        ({"weight": WEIGHT[:8]}, "weight is 1 x 8, but must be 1 x 16"),
        ({"weight": WEIGHT.astype(np.float16)}, "weight is float16; it must be float32"),
        ({"weight": None}, "weight is a NoneType"),
        ({"out": read_only}, "out cannot be written"),
        (
            {"x": room[:32].reshape(2, 16), "out": room[8:].reshape(2, 16)},
            "out partly overlaps input",
        ),
        ({"eps": -1}, "eps -1 is negative"),
        ({"eps": "small"}, "eps 'small' is not a number"),
        ({"algorithm": "ring"}, "algorithm 'ring' is not one of"),
        ({"sm_budget": -2}, "sm_budget -2 is outside"),
    ]
    out, residual_out = np.zeros_like(X), np.zeros_like(X)
    good = {"x": X, "residual": X, "weight": WEIGHT, "out": out, "residual_out": residual_out}
    for change, words in [*cases, ({"out": residual_out}, "out and residual_out overlap")]:
        with pytest.raises(commd.InvalidArgumentError, match=f'buffer "tp": {words}'):
            tp.all_reduce_rmsnorm(**good | change)
    with pytest.raises(commd.InvalidArgumentError, match="hidden size 32769 is outside"):
        tp.all_reduce(np.zeros(32769, np.float32))
    assert not out.any()
    assert not residual_out.any()
    tp.all_reduce_rmsnorm(**good | {"x": read_only})
    np.testing.assert_allclose(out, NORMED, rtol=1e-6)


def test_the_arena_fills_up_and_reuses_what_is_dropped(host):
    with join(host, launch="inline", arena_bytes=1 << 20) as tp:
        quarters = [tp.empty(1 << 16, framework="numpy") for _ in range(4)]
        with pytest.raises(
            commd.OutOfMemoryError, match=r"no room for 4 B: 1\.0 MiB of its 1\.0 MiB"
        ):
            tp.empty(1, framework="numpy")
        address = quarters.pop(1).ctypes.data
        assert tp.empty(1 << 16, framework="numpy").ctypes.data == address
        for shape in [(-1, 4), (2**40, 2**40)]:
            with pytest.raises(commd.InvalidArgumentError, match="negative or overflows"):
                tp.empty(shape)


def test_a_closed_buffer_says_so(tp):
    tp.close()
    tp.close()
    for use in (tp.check, lambda: tp.all_reduce(X), lambda: tp.empty(1)):
        with pytest.raises(commd.AbortedError, match='"tp" is closed'):
            use()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_cannot_use_or_end_its_parents_buffer(host, tp):
    child = os.fork()
    if child == 0:
        refusals = 0
        for use in (lambda: tp.all_reduce(X), lambda: commd.connect(host.socket)):
            try:
                use()
            except commd.Error as error:
                refusals += "forked" in str(error)
        tp.close()
        os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    np.testing.assert_array_equal(tp.all_reduce(X), X)
    assert host.json("describe", "tp")["buffer"]["state"] == "BUFFER_STATE_READY"


def test_a_tensor_that_is_not_plain_memory_is_refused(tp):
    torch = pytest.importorskip("torch")
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    with FakeTensorMode():
        fake = torch.ones(4, 16)[2:]
    freed = torch.ones(4, 16)[2:]
    freed.untyped_storage().resize_(0)
    negated = torch.ones(2, 16, dtype=torch.complex64).conj().imag.as_strided((2, 16), (16, 1))
    for x in (fake, freed, AsyncCollectiveTensor(torch.ones(4, 16))[2:], negated):
        for operands in ({"x": x, "out": torch.ones(2, 16)}, {"x": torch.ones(2, 16), "out": x}):
            with pytest.raises(commd.InvalidArgumentError, match=r"no storage|negated|cannot be"):
                tp.all_reduce(**operands)


def test_arena_tensors_read_as_nan_while_suspended(plain_node, launch, spawn_group):
    (worker,) = spawn_group(1, launch=launch, arena_bytes=16 << 20)
    worker.do("x = tp.empty(3 << 20)")
    for _ in range(2):
        worker.do("tp.suspend()")
        assert worker.do("int((x != x).sum())") == 3 << 20
        worker.do("tp.resume(); x[:] = 1; x[-1] = 2")
        assert worker.do("[float(x[0]), float(x[-1]), float(x[x.shape[0] // 3 - 1])]") == [1, 2, 1]


def test_a_forked_child_keeps_no_memory_and_reads_nan(host, spawn_group):
    (worker,) = spawn_group(1, arena_bytes=64 << 20)
    worker.do("x = tp.empty(8 << 20); x[:] = 1; from daemon import shared_bytes")
    child = "os._exit(int(np.isnan(x).all()) + 2 * (shared_bytes(os.getpid()) < 1 << 20))"
    assert worker.do(f"os.waitstatus_to_exitcode(os.waitpid(os.fork() or {child}, 0)[1])") == 3
    assert worker.do("float(x.min())") == 1
