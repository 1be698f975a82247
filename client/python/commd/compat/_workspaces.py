"""What both of FlashInfer's interfaces do with a workspace."""

from typing import Any

from commd import _frameworks
from commd._groups import members_of
from commd._peers import Peers
from commd.compat._reducer import Reducer
from commd.errors import InvalidArgumentError


def join(group: Any, comm_backend: Any, rank: int | None, world_size: int | None) -> Peers:
    peers = Peers(members_of(comm_backend if group is None else group))
    for wrong in peers.gather(
        None
        if rank in (None, peers.rank) and world_size in (None, peers.world_size)
        else f"rank {peers.rank} of a group of {peers.world_size} "
        f"gave its rank as {rank} and the size as {world_size}"
    ):
        if wrong:
            raise InvalidArgumentError(wrong)
    return peers


def make_table(peers: Peers, reducer: Reducer) -> Any:
    """What callers pass as `workspace_ptrs`."""
    zeros = [0] * (3 * peers.world_size + 1)
    table = _frameworks.named(peers.framework).tensor(zeros, "int64", reducer.buffer.device)
    table.commd_reducer, table.commd_key = reducer, reducer.key
    table.commd_rank, table.commd_world_size = peers.rank, peers.world_size
    return table
