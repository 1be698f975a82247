"""Finds the nodes of a process group, and passes a join token among them."""

import uuid
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from commd import _arguments, _native
from commd._groups import Members, members_of
from commd.errors import Error, InvalidArgumentError

T = TypeVar("T")


class Place(NamedTuple):
    """Where a rank is in a buffer."""

    rank: int
    world_size: int
    nodes: int
    join_token: str
    group_token: str = ""
    """Tells this process group's ranks from any others that use the buffer's name."""


def _gather(members: Members, find: Callable[[], T]) -> list[T]:
    """If any rank cannot find its value, every rank raises."""
    outcome: T | Error
    try:
        outcome = find()
    except Error as error:
        outcome = type(error)(f"rank {members.rank}: {error}")
    outcomes = members.gather(outcome)
    for other in outcomes:
        if isinstance(other, Error):
            raise other
    return outcomes


def place_in(client: _native.Client, group: object, wait: float | None = None) -> Place:
    """Every rank calls it, to join, reset or restore. `wait` overrides the client's."""
    members = members_of(group)
    daemons = _gather(members, lambda: client.daemon_id(wait))
    order = list(dict.fromkeys(daemons))
    if daemons != [daemon for daemon in order for _ in range(len(daemons) // len(order))]:
        raise InvalidArgumentError(
            f"the group's ranks are on nodes {[order.index(daemon) for daemon in daemons]}; "
            "each node must have as many, and consecutive ones"
        )
    makes = members.rank == 0 and len(order) > 1
    tokens = _gather(
        members, lambda: (client.make_join_token(len(order)) if makes else "", uuid.uuid4().hex)
    )
    return Place(members.rank, members.world_size, len(order), *tokens[0])


def place_of(
    client: _native.Client,
    group: object,
    rank: int | None,
    world_size: int | None,
    nodes: int,
    join_token: str | None,
) -> Place:
    if group is None and rank is not None and world_size is not None:
        return Place(
            _arguments.integer("rank", rank, 32),
            _arguments.integer("world_size", world_size, 32),
            _arguments.integer("nodes", nodes, 32),
            _arguments.text("join_token", join_token or ""),
        )
    if group is None or (rank, world_size, nodes, join_token) != (None, None, 1, None):
        raise InvalidArgumentError(
            "give either group, or rank and world_size with any nodes and join_token"
        )
    return place_in(client, group)
