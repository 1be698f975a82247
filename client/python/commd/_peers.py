"""From an engine's process group to buffers that all of its ranks join."""

import itertools
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from commd._groups import Members
from commd._native import max_ranks
from commd.buffer import Buffer
from commd.client import Client, connect
from commd.errors import Error, UnavailableError

Joined = TypeVar("Joined", bound=Buffer)


class Peers:
    """All ranks of a group make one together, and so agree on names that no other has."""

    def __init__(self, members: Members, wait: float | None = None) -> None:
        """`wait` is that of `connect`."""
        self.rank, self.world_size, self.gather, self.framework, self.group_name = members[:5]
        node = Path("/proc/sys/kernel/random/boot_id").read_text()
        tokens, nodes = zip(*self.gather((uuid.uuid4().hex[:12], node)), strict=True)
        self._token = tokens[0]
        self._names = itertools.count()
        self._client: Client | None = None
        self.no_daemon: str | None = None
        """Why some rank could not connect."""
        self.too_wide: str | None = None
        if len(set(nodes)) > 1:
            self.too_wide = "the group spans nodes"
        elif self.world_size > max_ranks:
            self.too_wide = f"the group has more than {max_ranks} ranks"
        else:
            self._connect(wait)

    def _connect(self, wait: float | None) -> None:
        daemon, problem = None, None
        try:
            self._client = connect(wait=wait)
            # The folder, since a daemon that restarts makes a new socket.
            socket = Path(self._client.socket).resolve()
            folder = socket.parent.stat()
            daemon = folder.st_dev, folder.st_ino, socket.name, self._client.namespace
        except (Error, OSError) as error:
            problem = f"rank {self.rank}: {error}"
        daemons, problems = zip(*self.gather((daemon, problem)), strict=True)
        self.no_daemon = next(filter(None, problems), None)
        if not self.no_daemon and len(set(daemons)) > 1:
            self.too_wide = "the group's ranks differ in COMMD_SOCKET or COMMD_NAMESPACE"

    def client(self) -> Client:
        """Raises alike on every rank."""
        if self.too_wide:
            raise UnavailableError(f"{self.too_wide}, so one commd cannot serve it")
        if self.no_daemon or self._client is None:
            raise UnavailableError(self.no_daemon)
        return self._client

    def together(self, join: Callable[[], Joined]) -> Joined:
        """Gives every rank a buffer, or else raises the same error on all."""
        joined, failure = None, None
        try:
            joined = join()
        except Error as error:
            failure = type(error), str(error)
        failure = next(filter(None, self.gather(failure)), None)
        if failure is not None:
            if joined is not None:
                joined.close()
            raise failure[0](failure[1])
        assert joined is not None
        return joined

    def new_name(self, purpose: str) -> str:
        """Ranks that ask in the same order get the same."""
        return f"{purpose}-{self._token}-{next(self._names)}"

    def options(self) -> dict[str, Any]:
        # An engine's ranks may differ in their launcher's variables.
        return engine_options(self.rank, self.world_size) | {"job": self._token}


def engine_options(rank: int, world_size: int) -> dict[str, Any]:
    """For a buffer whose tensors are the engine's own, which inline launch does not copy."""
    launch = None if os.environ.get("COMMD_LAUNCH") else "inline"
    return {"rank": rank, "world_size": world_size, "launch": launch, "arena_bytes": 0}
