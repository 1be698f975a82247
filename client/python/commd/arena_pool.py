"""A PyTorch memory pool over a buffer's arena."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from commd import _frameworks, _native


@functools.cache
def _allocator() -> Any:
    """It must outlast every block, and so is never dropped."""
    memory = _frameworks.named("torch").module.cuda.memory
    return memory.CUDAPluggableAllocator(
        _native.__file__, "commd_arena_allocate", "commd_arena_release"
    )


class ArenaPool:
    def __init__(self, buffer: _native.Buffer) -> None:
        self._buffer = buffer
        self._cuda = _frameworks.named("torch").module.cuda
        with self._cuda.device(buffer.device):
            self._pool = self._cuda.MemPool(_allocator().allocator())

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        route = _native.ArenaRoute(self._buffer)
        route.open()
        try:
            with self._cuda.use_mem_pool(self._pool, self._buffer.device):
                yield
        except self._cuda.OutOfMemoryError:
            route.raise_refusal()
            raise
        finally:
            route.close()
