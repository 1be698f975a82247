"""What both of FlashInfer's interfaces do with a workspace."""

from typing import Any

from commd import _frameworks
from commd._groups import members_of
from commd.compat._fallback import Offer
from commd.compat._reducer import Reducer
from commd.compat._takeover import FLASHINFER, original
from commd.errors import InvalidArgumentError


def offer_workspace(
    creator: str, group: Any, comm_backend: Any, rank: int | None, world_size: int | None
) -> Offer:
    members = members_of(comm_backend if group is None else group)
    for wrong in members.gather(
        None
        if rank in (None, members.rank) and world_size in (None, members.world_size)
        else f"rank {members.rank} of a group of {members.world_size} "
        f"gave its rank as {rank} and the size as {world_size}"
    ):
        if wrong:
            raise InvalidArgumentError(wrong)
    return Offer(members, "FlashInfer's fused all-reduce", lambda: original(FLASHINFER, creator))


def make_table(offer: Offer, reducer: Reducer) -> Any:
    """What callers pass as `workspace_ptrs`."""
    peers = offer.peers
    zeros = [0] * (3 * peers.world_size + 1)
    table = _frameworks.named(peers.framework).tensor(zeros, "int64", reducer.buffer.device)
    table.commd_reducer, table.commd_key = reducer, reducer.key
    table.commd_rank, table.commd_world_size = peers.rank, peers.world_size
    return table


def make_metadata(reducer: Reducer, max_tokens: int, hidden: int, is_fp32: bool) -> dict[str, Any]:
    return {
        "tp_rank": reducer.buffer.rank,
        "tp_size": reducer.buffer.world_size,
        "max_token_num": max_tokens,
        "hidden_dim": hidden,
        "use_fp32_lamport": is_fp32,
    }
