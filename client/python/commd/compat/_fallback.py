"""Whether commd serves a group or leaves it to the engine's own path. All ranks decide together."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from commd import _frameworks
from commd._groups import Members
from commd._peers import Joined, Peers
from commd.buffer import Buffer
from commd.compat import _checkpoints, _settings
from commd.compat._purpose import describe_purpose
from commd.errors import Error, UnavailableError

Served = TypeVar("Served")

_daemon_was_missing = False


def log(message: str) -> None:
    sys.stderr.write(f"commd: {message}\n")


def describe_bytes(size: int) -> str:
    return f"{size / _settings.MIB:g} MiB" if size >= _settings.MIB else f"{size / 1024:g} KiB"


class Offer:
    """One of an engine's objects, which commd may serve. Every rank of its group makes one."""

    def __init__(self, members: Members, owner: str, has_own_path: Callable[[], object]) -> None:
        global _daemon_was_missing
        self.owner, self._members = owner, members
        # An engine makes several such objects, and should wait for the daemon only once.
        self.peers = Peers(members, 0 if _daemon_was_missing else None)
        _daemon_was_missing = self.peers.no_daemon is not None
        self._has_own_path = has_own_path

    def take(
        self,
        serve: Callable[["Offer"], Served],
        objection: str | None = None,
        on_gpu: bool | None = None,
    ) -> Served | None:
        """Returns `serve(self)`, or None if the engine's own path is to be taken.

        `serve` must raise on all ranks or on none. Any rank's `objection` is a reason not to try.
        `on_gpu` says where the tensors will be, if the caller knows.
        """
        peers = self.peers
        try:
            backend = peers.client().backend
            if on_gpu is None:
                on_gpu = backend == "cuda" or _frameworks.named(peers.framework).uses_gpu()
            if on_gpu != (backend == "cuda"):
                place = "a GPU" if on_gpu else "the CPU"
                objection = f"the daemon runs the {backend} backend, and the worker is on {place}"
            if reason := next(filter(None, peers.gather(objection)), None):
                raise UnavailableError(reason)
            return serve(self)
        except Error as error:
            if not self.can_fall_back():
                raise
            log(f"{self._place()}: {self.owner} takes its own path, since {error}")
            return None

    def can_fall_back(self) -> bool:
        """Every rank asks."""
        return all(self.peers.gather(_settings.may_fall_back() and bool(self._has_own_path())))

    def join(self, join: Callable[..., Joined], purpose: str, **options: Any) -> Joined:
        """`join` is a method of the client. This raises on all ranks or on none."""
        peers = self.peers
        # An engine that only replays graphs would never hear of a fault.
        usual = peers.options() | {"on_fault": _settings.unless_set("COMMD_ON_FAULT", "exit")}
        # Without peer access the engine's own NCCL is faster than the daemon's.
        usual["_may_relay"] = False
        usual["_purpose"] = describe_purpose(self._members, self.owner)
        buffer = peers.together(lambda: join(peers.new_name(purpose), **usual | options))
        _checkpoints.note(buffer, self._members.group)
        return buffer

    def announce(self, buffer: Buffer, calls: str) -> None:
        log(f'{self._place()}: buffer "{buffer.name}" serves {self.owner}: {calls}')

    def _place(self) -> str:
        return f"rank {self.peers.rank} of {self.peers.world_size}"
