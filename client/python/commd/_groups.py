"""An engine's process group, of whichever framework."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from commd import _frameworks
from commd._frameworks import FrameworkName
from commd.errors import InvalidArgumentError


class Members(NamedTuple):
    rank: int
    world_size: int
    gather: Callable[[Any], list[Any]]
    framework: FrameworkName | None
    name: str = ""
    """PyTorch's for the group, which is the same in every run of a program."""
    group: Any = None


ALONE = Members(0, 1, lambda value: [value], None)


def members_of(group: Any) -> Members:
    """Takes a PyTorch, Paddle or MPI group, or None for the default one. It sends nothing."""
    if hasattr(group, "Get_rank"):
        rank, size = group.Get_rank(), group.Get_size()
        # FlashInfer's communicators give tuples.
        return Members(rank, size, lambda value: list(group.allgather(value)), None, group=group)
    names: tuple[FrameworkName, ...] = ("torch", "paddle")
    for name in names:
        library = sys.modules.get(f"{name}.distributed")
        if library is None:
            continue
        if group is None:
            if not library.is_initialized():
                continue
        elif not any(kind.__module__.startswith(f"{name}.") for kind in type(group).__mro__):
            continue
        if name == "torch" and group is not None:
            rank, size = group.rank(), group.size()  # It need not be registered.
        else:
            rank, size = library.get_rank(group), library.get_world_size(group)
        if rank < 0:
            raise InvalidArgumentError("this process is not in the group")
        gather = functools.partial(_gather, library, group, size, name)
        return Members(rank, size, gather, name, _name_of(library, group), group)
    if group is None:
        raise InvalidArgumentError("group is None, and there is no default process group")
    raise InvalidArgumentError(
        f"group is a {type(group).__name__}, not a PyTorch, Paddle or MPI group"
    )


def _name_of(library: Any, group: Any) -> str:
    with contextlib.suppress(AttributeError, RuntimeError):
        return str((library.group.WORLD if group is None else group).group_name)
    return ""


def _gather(library: Any, group: Any, size: int, name: FrameworkName, value: Any) -> list[Any]:
    if size == 1:
        return [value]
    values = [None] * size if name == "torch" else []
    # Gloo writes the results from a thread of its own, which is not in inference mode.
    with _frameworks.named(name).inference_mode(False):
        library.all_gather_object(values, value, group=group)
    return values
