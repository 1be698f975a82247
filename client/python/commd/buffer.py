"""What every kind of buffer has."""

import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, cast

from commd import _arguments, _frameworks, _native, _nodes
from commd._arguments import Launch, optional_integer
from commd._frameworks import FrameworkName
from commd.arena_pool import ArenaPool, free_pools, retire_pools
from commd.errors import InvalidArgumentError

Self = TypeVar("Self", bound="Buffer")


class Stop(NamedTuple):
    """Where a rank that survived a reset had stopped."""

    rank: int
    completed: int
    """Its last operation whose outputs were whole. They count from 1 after each reset."""
    step: int | None
    """What it gave to `reset`."""


def _close_dropped(native: _native.Buffer) -> None:
    """A program that is dying of an exception does not wait for its late peers."""
    is_dying = hasattr(sys, "last_value") and not threading.main_thread().is_alive()
    native.close(not is_dying)


class Buffer:
    """One rank's handle on a buffer. Every rank makes the same operations in the same order.

    Tensors are contiguous, with the hidden size last. On a GPU an operation enqueues work on the
    current stream and can be captured in a graph. On the host it blocks.

    An operation raises InvalidArgumentError for a wrong dtype, device, shape or stride, and
    ConflictError while the buffer is suspended or prepared for a checkpoint.

    One that fails as it runs fills its outputs with NaN and zero counts. From then until `reset`,
    `check` and every operation raise the cause:

    - DeadlineError: a rank did not make the call in time.
    - MismatchError: ranks made different calls, or only some were refused.
    - AbortedError: a rank died or closed the buffer, or the buffer was destroyed.
    - UnavailableError: another node has gone.

    Attributes:
        launch: Who launches the kernels: this process ("inline") or the "daemon".
        device: The CUDA ordinal of this rank's GPU, or None on the host backend.
    """

    def __init__(
        self,
        native: _native.AllReduceBuffer | _native.MoeBuffer,
        name: str,
        place: _nodes.Place,
        client: _native.Client,
    ) -> None:
        self.name = name
        self.rank, self.world_size, self.nodes = place[:3]
        self.launch = cast(Launch, native.launch)
        self.device: int | None = native.device if native.device >= 0 else None
        self._native = native
        self._client = client
        self._is_closed = False
        # Also runs at exit, so that peers do not take the end of a script for a crash.
        weakref.finalize(self, _close_dropped, native)

    @property
    def max_tokens(self) -> int:
        """With `hidden` and `dtype`, what the memory is now sized for."""
        return self._native.spec().max_tokens

    @property
    def hidden(self) -> int:
        return self._native.spec().hidden

    @property
    def dtype(self) -> str:
        """Its name, such as "bfloat16"."""
        return self._native.spec().dtype

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: object = None,
        *,
        framework: FrameworkName | None = None,
    ) -> Any:
        """Returns an uninitialised tensor in the arena, which daemon launch uses with no copy.

        Its memory is reused once it is dropped, so keep it for as long as a graph or another stream
        uses it.

        Args:
            shape: Its sizes.
            dtype: Any dtype, by default the buffer's.
            framework: "torch", "paddle" or "numpy". By default, whichever of the first two was
                imported first, or else NumPy.

        Raises:
            OutOfMemoryError: The arena is full. `resize(arena_bytes=...)` makes it larger.
        """
        sizes = [
            _arguments.integer("size", size)
            for size in (shape if isinstance(shape, Sequence) else [shape])
        ]
        library = _frameworks.named(framework)
        return library.in_arena(
            self._native, sizes, library.dtype(self.dtype if dtype is None else dtype)
        )

    def make_arena_pool(self) -> ArenaPool:
        """A new PyTorch memory pool, through which a matmul writes straight into the arena.

        Use it in a `with`, where a full arena raises OutOfMemoryError.
        """
        weakref.finalize(self, retire_pools, self._native)
        return ArenaPool(self._native, self.name)

    def check(self) -> None:
        """Raises the error of any operation that has failed. Never blocks.

        It knows only of operations that have run, so call it after waiting for their results. An
        elastic buffer also raises SpoiledError, once, if a rank has dropped out or an operation has
        been spoiled since the last check.
        """
        self._native.check()

    def set_timeout(self, seconds: float) -> None:
        """Changes this rank's deadline, for running and captured operations too.

        Raises InvalidArgumentError unless `seconds` is above 0.
        """
        self._native.set_timeout(_arguments.real("timeout", seconds))

    def suspend(self) -> None:
        """Frees all but 2 MiB of each rank's memory, and keeps the addresses. Every rank calls it.

        Arena tensors lose their values, and read as NaN until `resume`.

        Raises:
            DeadlineError: Another rank did not call it in time. Nothing has changed.
        """
        self._native.suspend()

    def resume(self) -> None:
        """Restores the memory at the same addresses, so graphs stay valid. Every rank calls it.

        Raises:
            OutOfMemoryError: There is no room. The buffer stays suspended.
            DeadlineError: Another rank did not call it in time. Nothing has changed.
        """
        self._native.resume()

    def reset(
        self, *, step: int | None = None, group: object = None, join_token: str | None = None
    ) -> list[Stop]:
        """Clears a fault. Every surviving rank calls it, and graphs stay valid.

        It waits for the other survivors, and fails any that makes an operation instead. It also
        waits for workers to join in place of those that have gone. Each rank's next call then pairs
        with every other's.

        Args:
            step: The caller's own count of where it is, for all ranks to see.
            group: A new process group, with which the new workers join.
            join_token: A fresh one. A buffer that spans nodes needs this or `group`.

        Returns:
            `stops`, from which the ranks can work out the step that all must go back to.

        Raises:
            DeadlineError: A survivor or a replacement did not come within `join_timeout`.
        """
        tokens = self._agree_on_tokens(group, join_token)
        return [Stop(*stop) for stop in self._native.reset(*tokens, optional_integer("step", step))]

    @property
    def stops(self) -> list[Stop]:
        """Where the survivors of the last reset had stopped. Replacements see the same."""
        return [Stop(*stop) for stop in self._native.stops()]

    def checkpoint_prepare(self) -> None:
        """Leaves the daemon and keeps only the addresses, so that the process can be snapshotted.

        It then has no shared memory, descriptor or socket, and arena tensors lose their values.
        Every rank calls it. It waits for this process's GPU work, but for no peer or daemon. Until
        `checkpoint_restore`, a call raises ConflictError and a graph gives NaN.
        """
        self._native.checkpoint_prepare()

    def checkpoint_restore(
        self, *, group: object = None, join_token: str | None = None, timeout: float | None = None
    ) -> None:
        """Joins again after `checkpoint_prepare`, at this daemon or a new one.

        Every rank calls it, and graphs stay valid. If it raises, nothing has changed, and it can be
        tried again.

        Args:
            group: As for `reset`. Give it if copies of one snapshot may be restored on one daemon,
                so that their ranks cannot mix.
            join_token: As for `reset`.
            timeout: Seconds to wait for the daemon, and again for ranks. By default `join_timeout`.

        Raises:
            UnavailableError: No daemon answered.
            DeadlineError: A rank did not come.
            OutOfMemoryError: There is no room.
            MismatchError: The kernels would be launched differently from those in its graphs.
        """
        wait = self._native.join_timeout if timeout is None else _arguments.real("timeout", timeout)
        self._native.checkpoint_restore(*self._agree_on_tokens(group, join_token, wait), wait)

    def close(self) -> None:
        """Waits for this process's GPU work, then leaves. Its graphs give NaN from then on.

        It ends any call that is blocked in another thread, or that a signal handler interrupted.
        """
        self._is_closed = True
        self._native.close(True)
        free_pools(self._native)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.world_size}"
        return f"<{type(self).__name__} {self.name!r}: {place}, {self.dtype}, {self.launch} launch>"

    def _agree_on_tokens(
        self, group: object, join_token: str | None, wait: float | None = None
    ) -> tuple[str, str]:
        """The join token and the group token of a reset or a restore."""
        if group is None:
            return _arguments.text("join_token", join_token or ""), ""
        if join_token is not None:
            raise InvalidArgumentError("give group or join_token, but not both")
        return _nodes.place_in(self._client, group, wait)[3:]

    def _stream(self, name: str, tensor: object) -> int:
        return 0 if self.device is None else _frameworks.of(name, tensor).stream(self.device)

    def _count_refusal(self, given: list[Any], error: Exception | None = None) -> None:
        """So that no peer waits for the call. Any tensor that it was `given` has its stream."""
        x = next((argument for argument in given if hasattr(argument, "shape")), None)
        try:
            stream = self._stream("input", x)
        except InvalidArgumentError:
            stream = 0 if self.device is None else _frameworks.named(None).stream(self.device)
        self._native.reject_call(stream)
        if isinstance(error, InvalidArgumentError):
            prefix = f'buffer "{self.name}": '
            error.args = (prefix + str(error).removeprefix(prefix),)
