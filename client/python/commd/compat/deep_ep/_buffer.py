"""DeepEP's first `Buffer`."""

import math
from typing import Any, ClassVar

from commd._frameworks import FrameworkName
from commd.compat import _settings, _sglang
from commd.compat._arena import TensorRing
from commd.compat._takeover import DEEP_EP, original, replaced
from commd.compat.deep_ep import _joining
from commd.compat.deep_ep._config import Config, low_latency_size_hint, round_up
from commd.compat.deep_ep._events import EventHandle, EventOverlap, Overlap
from commd.compat.deep_ep._high_throughput import HighThroughputCalls
from commd.compat.deep_ep._low_latency import LowLatencyCalls
from commd.compat.deep_ep._masks import Masks
from commd.errors import InvalidArgumentError

# DeepEP's. An engine waits longer than this for a stalled rank to be masked, and then gives up.
_SHRINK_SECONDS = 100


class Buffer(HighThroughputCalls, LowLatencyCalls):
    """Where the original library is installed, the static helpers are its own, since their results
    may go to one of its buffers."""

    num_sms = 20
    _module: ClassVar[str] = DEEP_EP
    _framework: ClassVar[FrameworkName | None] = None

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        given, home = _joining.bind(Buffer.__init__, arguments, options), (cls._module, "Buffer")
        objection = None
        if given["low_latency_mode"] and not given["allow_nvlink_for_low_latency_mode"]:
            objection = "allow_nvlink_for_low_latency_mode=False needs RDMA, which commd lacks"
        elif given["low_latency_mode"] and _sglang.overlaps_combine() and original(*home):
            objection = "single-batch overlap needs a combine that runs beside the matmul"
        shrinks = bool(given["enable_shrink"])
        timeout = _settings.unless_set("COMMD_TIMEOUT", _SHRINK_SECONDS if shrinks else None)
        elastic = {"mask_lost": shrinks, "_shrinks": shrinks, "timeout": timeout}
        made = _joining.make(cls, home, given, objection, **elastic)
        return made or original(*home)(*arguments, **options)

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool | None = None,
        **unknown: Any,
    ) -> None:
        channel = self._channel
        self.rank, self.group_size = channel.buffer.rank, channel.buffer.world_size
        self.group = comm if group is None else group
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy
        self.enable_shrink = enable_shrink
        self._overlap = Overlap(channel.library, channel.buffer.device)
        self._masks = Masks(channel) if enable_shrink else None
        # DeepEP promises two results at a time.
        self._received, self._combine_inputs = TensorRing(channel, 2), TensorRing(channel, 1)
        self._scratch: dict[bool, Any] = {}

    def destroy(self) -> None:
        self._channel.buffer.close()

    def get_comm_stream(self) -> Any:
        return self._overlap.stream()

    def get_local_buffer_tensor(
        self, dtype: Any, size: Any = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Any:
        """Scratch memory, as large as has been asked for. No call reads or writes it."""
        library, device = self._overlap.library, self._overlap.device
        like = library.tensor([0] * 128, "uint8", device)
        scratch = self._scratch.setdefault(bool(use_rdma_buffer), like)
        count = 0 if size is None else math.prod(size)
        needed = round_up((offset + count) * like.view(dtype).element_size(), 128)
        if needed > scratch.shape[0]:
            grown = self._scratch[bool(use_rdma_buffer)] = like.new_zeros([needed])
            grown[: scratch.shape[0]] = scratch
            scratch = grown
        values = scratch.view(dtype)[offset:]
        return values if size is None else values[:count].reshape(list(size))

    @classmethod
    def is_sm90_compiled(cls) -> bool:
        return True

    @classmethod
    def set_num_sms(cls, new_num_sms: int) -> None:
        if new_num_sms < 2 or new_num_sms % 2:
            raise InvalidArgumentError(f"new_num_sms {new_num_sms} is not even and positive")
        cls.num_sms = new_num_sms
        if own := cls._original():
            own.set_num_sms(new_num_sms)

    @classmethod
    def capture(cls) -> Any:
        own = cls._original()
        return own.capture() if own else EventOverlap(EventHandle(cls._framework))

    @classmethod
    def get_low_latency_rdma_size_hint(
        cls, num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        sizes = num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts
        if own := cls._original():
            return int(own.get_low_latency_rdma_size_hint(*sizes))
        return low_latency_size_hint(num_max_dispatch_tokens_per_rank, hidden, num_experts)

    @classmethod
    def get_dispatch_config(cls, num_ranks: int) -> Any:
        if (own := cls._original()) and _is_tuned(num_ranks):
            return own.get_dispatch_config(num_ranks)
        return Config(cls.num_sms, 6, 256, 6, 128)

    @classmethod
    def get_combine_config(cls, num_ranks: int) -> Any:
        if (own := cls._original()) and _is_tuned(num_ranks):
            return own.get_combine_config(num_ranks)
        return Config(cls.num_sms, 4, 256, 6, 128)

    @classmethod
    def _original(cls) -> Any:
        return replaced.get((cls._module, "Buffer"))


_joining.refuse(
    Buffer,
    (DEEP_EP, "Buffer"),
    "it is for several nodes",
    "internode_dispatch",
    "internode_combine",
)


def _is_tuned(num_ranks: int) -> bool:
    return num_ranks in (2, 4) or num_ranks % 8 == 0
