"""The drop-ins' buffers by process group, for an engine that sleeps or is snapshotted."""

import weakref
from typing import Any

from commd.buffer import Buffer

# In the order of their making, which all ranks share. An id keeps no process group alive.
_groups: "weakref.WeakKeyDictionary[Buffer, int]" = weakref.WeakKeyDictionary()


def note(buffer: Buffer, group: object) -> None:
    if group is not None:
        _groups[buffer] = id(group)


def prepare(communicator: Any) -> None:
    for buffer in _buffers_of(communicator):
        buffer.checkpoint_prepare()


def restore(communicator: Any, group: object = None) -> None:
    for buffer in _buffers_of(communicator):
        buffer.checkpoint_restore(group=group)


def _buffers_of(communicator: Any) -> list[Buffer]:
    own = id(communicator.cpu_group), id(communicator.device_group)
    return [buffer for buffer, group in _groups.items() if group in own and not buffer._is_closed]
