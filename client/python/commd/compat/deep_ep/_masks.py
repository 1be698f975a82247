"""Which ranks get no tokens from this one."""

from typing import Any

from commd._frameworks import Framework
from commd.errors import InvalidArgumentError
from commd.moe_buffer import MoeBuffer
from commd.routing import experts_by_rank


class Masks:
    """They act through placement tables on the device, so captured graphs follow them."""

    def __init__(self, library: Framework, world_size: int, device: int | None) -> None:
        self._library, self._device = library, device
        self._masked = [False] * world_size
        self._status = library.tensor([0] * world_size, "int32", device)
        self._placements: dict[int, Any] = {}

    def placement(self, experts: int) -> Any:
        if experts not in self._placements:
            self._placements[experts] = self._make_placement(experts)
        return self._placements[experts]

    def read(self, buffers: list[MoeBuffer]) -> Any:
        """1 for a rank that the caller has masked, or that one of `buffers` has lost."""
        status = self._status
        for buffer in buffers:
            status = status | buffer.read_mask(status.clone())
        return status

    def update(self, ranks: range, masked: bool) -> None:
        for rank in ranks:
            if not 0 <= rank < len(self._masked):
                raise InvalidArgumentError(f"rank_to_mask {rank} is not in the group")
            self._masked[rank] = masked
            self._status[rank] = int(masked)
        for experts, table in self._placements.items():
            table[:] = self._make_placement(experts)

    def _make_placement(self, experts: int) -> Any:
        owned = zip(self._masked, experts_by_rank(experts, len(self._masked)), strict=True)
        places = [-1 if masked else expert for masked, own in owned for expert in own]
        return self._library.tensor(places, "int32", self._device)
