"""Which ranks get no tokens from this one."""

from typing import Any

from commd.compat._channel import Channel
from commd.errors import InvalidArgumentError
from commd.routing import experts_by_rank


class Masks:
    """They act through placement tables on the device, so captured graphs follow them."""

    def __init__(self, channel: Channel) -> None:
        self._channel, buffer = channel, channel.buffer
        with channel.library.inference_mode(False):
            self._status = channel.library.tensor([0] * buffer.world_size, "int32", buffer.device)
        self._placements: dict[int, Any] = {}

    def placement(self, experts: int) -> Any:
        if experts in self._placements:
            return self._placements[experts]
        with self._channel.library.inference_mode(False):
            table = self._make_placement(experts)
        if not self._channel.is_capturing():  # Or else each replay makes it.
            self._placements[experts] = table
        return table

    def read(self) -> Any:
        """1 for a rank that the caller has masked, or that the buffer has lost."""
        return self._status | self._channel.buffer.read_mask(self._status.clone())

    def update(self, ranks: range, masked: bool) -> None:
        if ranks.start < 0 or ranks.stop > len(self._status):
            raise InvalidArgumentError(f"rank_to_mask {ranks.start} is not in the group")
        self._status[ranks.start : ranks.stop] = int(masked)
        for experts, table in self._placements.items():
            table[:] = self._make_placement(experts)

    def _make_placement(self, experts: int) -> Any:
        status = self._status
        owned = enumerate(experts_by_rank(experts, len(status)))
        flags = [status[rank : rank + 1].expand([len(own)]) for rank, own in owned]
        ids = status.new_ones([experts]).cumsum(0, dtype=status.dtype) - 1
        return ids.masked_fill(self._channel.library.module.concat(flags) > 0, -1)
