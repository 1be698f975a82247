"""A PyTorch memory pool over a buffer's arena."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from commd import _frameworks, _native
from commd.errors import InvalidArgumentError, OutOfMemoryError

# A graph goes on using its temporaries, and PyTorch aborts if a pool is freed while any other is
# in use. So pools are held here, and freed only by free_pools().
_lock = threading.RLock()
_pools: dict[_native.Buffer, list["ArenaPool"]] = {}
_retired: list["ArenaPool"] = []
_in_use: set["ArenaPool"] = set()


@functools.cache
def _allocator() -> Any:
    """It must outlast every block, and so is never dropped."""
    memory = _frameworks.named("torch").module.cuda.memory
    return memory.CUDAPluggableAllocator(
        _native.__file__, "commd_arena_allocate", "commd_arena_release"
    )


class ArenaPool:
    """In its `with`, PyTorch puts the thread's new tensors on the buffer's GPU in the arena.

    As with any pool of PyTorch's, graphs that share one may overwrite each other's tensors. It
    keeps what it takes until the buffer is closed. On the host it places nothing.
    """

    def __init__(self, buffer: _native.Buffer, name: str) -> None:
        self._buffer, self._name = buffer, name
        self._exit = contextlib.ExitStack()
        self._pool: Any = None
        self._require_memory()
        if buffer.device >= 0:
            self._cuda = _frameworks.named("torch").module.cuda
            with self._cuda.device(buffer.device), _lock:
                self._cuda.current_blas_handle()  # It cannot be made during a capture.
                self._pool = self._cuda.MemPool(_allocator().allocator())
                _pools.setdefault(buffer, []).append(self)

    def __enter__(self) -> None:
        with contextlib.ExitStack() as stack:
            self._require_memory()
            with _lock:
                if self in _in_use:
                    raise InvalidArgumentError(
                        f'buffer "{self._name}": the pool is in use; make one for each thread'
                    )
                _in_use.add(self)
            stack.callback(_in_use.remove, self)
            if self._pool is not None:
                stack.enter_context(self._route())
            self._exit = stack.pop_all()

    def __exit__(self, *exception: Any) -> None:
        self._exit.__exit__(*exception)

    def _require_memory(self) -> None:
        """PyTorch reuses its blocks without asking, though the buffer is suspended or closed."""
        with contextlib.suppress(OutOfMemoryError):
            self._buffer.empty([0], "bytes")

    @contextlib.contextmanager
    def _route(self) -> Iterator[None]:
        with self._cuda.device(self._buffer.device):
            self._cuda.current_blas_handle()  # Keeps this stream's workspace out of the arena.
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


def retire_pools(buffer: _native.Buffer) -> None:
    with _lock:
        _retired.extend(_pools.pop(buffer, []))


def free_pools(closed: _native.Buffer) -> None:
    """Frees the retired ones too. If that is not safe now, all are left for the next call."""
    with _lock:
        cuda = (_pools or _retired) and _frameworks.named("torch").module.cuda
        if cuda and not cuda.is_current_stream_capturing():
            retire_pools(closed)
            while _retired and not _in_use:
                _retired.pop()._pool = None
