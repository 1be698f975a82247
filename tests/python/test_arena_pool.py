"""PyTorch's allocator over a buffer's arena."""

import ctypes
import functools

import pytest

import commd
from backends import FAST_KINDS
from commd import _native
from pool import cases
from threads import in_background, join
from worker import assert_identical, torch

ARENA_BYTES = 64 << 20


def matmuls_write_into_the_arena(w):
    with w.join(arena_bytes=ARENA_BYTES) as tp:
        first, pools = tp.empty(1), [tp.make_arena_pool() for _ in range(2)]
        x, weight = (torch.ones(rows, 8, dtype=first.dtype, device=w.device) for rows in (4, 1024))
        sums = {}

        def step(index):
            with pools[index]:
                sums[index] = tp.all_reduce(x @ weight.T) * (index + 1)

        replays = [w.replayable(functools.partial(step, index)) for index in (0, 1)]
        for value in (1, 2):
            x.fill_(value)
            for replay in reversed(replays):
                replay()
            for index, total in sums.items():
                assert_identical(
                    total, torch.full((4, 1024), 16.0 * value * (index + 1)).bfloat16()
                )
        if not w.on_gpu:
            return

        def is_inside(tensor):
            return 0 < tensor.data_ptr() - first.data_ptr() < ARENA_BYTES

        assert [is_inside(tensor) for tensor in (*sums.values(), x.clone())] == [True, True, False]
        other = w.join("other", arena_bytes=4 << 20)
        with pools[0]:
            with other.make_arena_pool():
                assert not is_inside(x.clone())
            other.close()
            assert is_inside(x.new_empty(1 << 20))
            assert not is_inside(in_background(x.clone).result())
        with pytest.raises(commd.OutOfMemoryError, match='"tp": the arena has no room'), pools[0]:
            x.new_empty(ARENA_BYTES)
    assert sums[1].unique().tolist() == [64]  # It outlives the buffer.


def a_pool_is_refused_while_it_is_in_use_or_has_no_memory(w):
    x = torch.ones(64, 64, dtype=torch.bfloat16, device=w.device)
    with w.join(arena_bytes=2 << 20) as tp:  # Too small for cuBLAS's workspace.
        pool = tp.make_arena_pool()
        with pool:
            assert (x @ x)[0, 0] == 64
            for enter in (pool.__enter__, lambda: in_background(pool.__enter__).result()):
                with pytest.raises(commd.InvalidArgumentError, match='"tp": the pool is in use'):
                    enter()
        tp.suspend()
        with pytest.raises(commd.Error, match="suspended"), pool:
            x.clone()
        assert (x @ x)[0, 0] == 64
        tp.resume()
        with pool:
            assert tp.all_reduce(x @ x)[0, 0] == 128
    with pytest.raises(commd.Error, match="closed"), pool:
        x.clone()


@cases(
    [
        a_pool_is_refused_while_it_is_in_use_or_has_no_memory,
        matmuls_write_into_the_arena,
    ],
    FAST_KINDS,
)
def test_pools_on_two_ranks(pool, kind, scenario):
    pool.run(scenario, kind, "daemon", 2)


def test_the_allocator_serves_the_threads_buffer_and_takes_its_blocks_back(host):
    library = ctypes.CDLL(_native.__file__)
    library.commd_arena_allocate.restype = ctypes.c_void_p

    def allocate():
        return library.commd_arena_allocate(ctypes.c_size_t(1 << 20), 0, None)

    with join(host, arena_bytes=1 << 20) as tp:
        start = tp.empty(1, framework="numpy").ctypes.data
        route = _native.ArenaRoute(tp._native)
        route.open()
        assert in_background(allocate).result() is None
        assert (allocate(), allocate()) == (start, None)
        route.close()
        with pytest.raises(commd.OutOfMemoryError, match=r"has no room for 1\.0 MiB"):
            route.raise_refusal()
        library.commd_arena_release(ctypes.c_void_p(start), ctypes.c_size_t(1 << 20), 0, None)
        assert allocate() is None
        assert tp.empty(1 << 18, framework="numpy").ctypes.data == start
