"""PyTorch's allocator over a buffer's arena."""

import ctypes

import pytest

import commd
from commd import _native
from threads import in_background, join
from worker import assert_identical, run_workers, torch

ARENA_BYTES = 64 << 20


def matmuls_write_into_the_arena(w):
    with w.join(arena_bytes=ARENA_BYTES) as tp, w.join("other", arena_bytes=4 << 20) as other:
        first = tp.empty(1)
        x, weight = (torch.ones(rows, 8, dtype=first.dtype, device=w.device) for rows in (4, 1024))
        made = []

        def step():
            with tp.arena_pool():
                made[:] = [x @ weight.T]
                made.append(tp.all_reduce(made[0]))

        torch.matmul(x, weight.T)  # cuBLAS cannot start during a capture.
        replay = w.replayable(step)
        for value in (1, 2):
            x.fill_(value)
            replay()
            assert_identical(made[1], torch.full((4, 1024), 16.0 * value).bfloat16())
        if not w.on_gpu:
            return

        def is_inside(tensor):
            return 0 < tensor.data_ptr() - first.data_ptr() < ARENA_BYTES

        assert [is_inside(tensor) for tensor in (*made, x.clone())] == [True, True, False]
        with tp.arena_pool():
            with other.arena_pool():
                assert not is_inside(x.clone())
            assert is_inside(x.new_empty(1 << 20))
            assert not is_inside(in_background(x.clone).result())
        with (
            pytest.raises(commd.OutOfMemoryError, match='"tp": the arena has no room'),
            tp.arena_pool(),
        ):
            x.new_empty(ARENA_BYTES)
    assert made[1].unique().tolist() == [32]  # It outlives the buffer.


def test_matmuls_write_into_the_arena(fast_node):
    run_workers(fast_node, "daemon", 2, [matmuls_write_into_the_arena])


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
