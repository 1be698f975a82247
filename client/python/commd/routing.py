"""Choosing experts for tokens, and placing experts on ranks."""

import itertools
from typing import Any

from commd import _frameworks, _native
from commd._arguments import integer, real
from commd.errors import InvalidArgumentError


def route_softmax(
    logits: Any,
    top_k: int,
    *,
    bias: Any = None,
    normalise: bool = True,
    dense: bool = False,
    replicas: Any = None,
    replica_counts: Any = None,
    loads: Any = None,
) -> tuple[Any, ...]:
    """Chooses the `top_k` experts of softmax(logits) + bias for each token.

    Args:
        logits: [tokens, experts] float32. The router runs on its device, and needs no daemon.
        top_k: 1 to 32.
        bias: [experts] float32. It affects the choice but not the weights.
        normalise: Divides each token's weights by their sum.
        dense: Adds a third result: the weights as [tokens, experts], with 0 where not chosen.
        replicas: [experts, most replicas] int32. Each chosen expert is swapped for one of its
            replicas, by a draw that depends only on the token's place in the batch.
        replica_counts: [experts] int32, needed beside `replicas`.
        loads: [experts] int32. With replicas, it rises by 1 each time that an expert is chosen.

    Returns:
        `(topk_idx, topk_weights)`, in int64 and float32, best first. Ties go to the lower id, and
        ids are valid and distinct whatever the logits.

    Raises:
        InvalidArgumentError: A tensor has the wrong dtype, device or shape.
    """
    return _route(logits, top_k, bias, normalise, dense, None, (replicas, replica_counts, loads))


def route_grouped(
    logits: Any,
    top_k: int,
    *,
    bias: Any = None,
    groups: int = 1,
    kept_groups: int = 1,
    scale: float = 1.0,
    normalise: bool = True,
    dense: bool = False,
    replicas: Any = None,
    replica_counts: Any = None,
    loads: Any = None,
) -> tuple[Any, ...]:
    """Chooses the `top_k` experts of sigmoid(logits) + bias within the best groups (noaux_tc).

    The results, the errors and the other arguments are those of `route_softmax`.

    Args:
        groups: How many equal runs the experts form. Each scores the sum of its two best.
        kept_groups: How many of those the choice is made from.
        scale: Multiplies the weights.
    """
    grouping = (
        integer("groups", groups, 32),
        integer("kept_groups", kept_groups, 32),
        real("scale", scale),
    )
    return _route(
        logits, top_k, bias, normalise, dense, grouping, (replicas, replica_counts, loads)
    )


def experts_by_rank(num_experts: int, world_size: int) -> list[range]:
    """The first ranks have one more if the experts do not divide evenly."""
    each, extra = divmod(num_experts, world_size)
    firsts = [rank * each + min(rank, extra) for rank in range(world_size + 1)]
    return [range(first, end) for first, end in itertools.pairwise(firsts)]


def round_robin_placement(num_experts: int, world_size: int) -> list[int]:
    """A `placement` for dispatch that gives rank r the experts r, r + world_size, and so on."""
    if integer("world_size", world_size) < 1:
        raise InvalidArgumentError(f"world_size {world_size} is not positive")
    owned = experts_by_rank(integer("num_experts", num_experts), world_size)
    return [owned[expert % world_size][expert // world_size] for expert in range(num_experts)]


def _route(
    logits: Any,
    top_k: int,
    bias: Any,
    normalise: bool,
    dense: bool,
    grouping: tuple[int, int, float] | None,
    tables: tuple[Any, Any, Any],
) -> tuple[Any, ...]:
    library = _frameworks.of("logits", logits)
    if not 1 <= integer("top_k", top_k) <= _native.max_top_k:
        raise InvalidArgumentError(f"top_k {top_k} is outside 1 to {_native.max_top_k}")
    has_tables = any(table is not None for table in tables)
    if has_tables and (tables[0] is None or tables[1] is None):
        raise InvalidArgumentError("replicas and replica_counts go together, and loads needs both")
    shape = [*logits.shape[:-1], top_k]
    ids, weights = (library.empty(shape, library.dtype(n), logits) for n in ("int64", "float32"))
    all_weights = library.empty(logits.shape, library.dtype("float32"), logits) if dense else None
    stream = library.stream(library.device(logits))
    _native.route(
        logits, bias, ids, weights, all_weights, bool(normalise), grouping, *tables, stream
    )
    return (ids, weights, all_weights) if dense else (ids, weights)
