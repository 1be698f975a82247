"""vLLM's custom all-reduce, as FlashInfer exposes it.

commd reads any tensor where it is, so there is nothing to share or to register. A shared buffer
only tells `init_custom_ar` its group.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from commd import _frameworks
from commd._groups import members_of
from commd._peers import Peers
from commd._refusals import layer_call
from commd.compat import _reducer
from commd.compat._reducer import Reducer
from commd.compat._takeover import FLASHINFER, fallback_for, owner_of_foreign
from commd.errors import InvalidArgumentError

_META_BYTES = 3456


class _Shared(NamedTuple):
    peers: Peers
    size: int
    memory: Any  # Callers zero it.


_shared: dict[int, _Shared] = {}
_reducers: dict[int, Reducer] = {}


def create_shared_buffer(size_in_bytes: int, group: Any = None) -> list[int]:
    peers = Peers(members_of(group))
    if original := fallback_for(peers, FLASHINFER, "create_shared_buffer"):
        return list(original(size_in_bytes, group))
    library = _frameworks.named(peers.framework)
    device = library.current_device() if peers.client().backend == "cuda" else None
    like = library.tensor([], "uint8", device)
    memory = like.new_zeros([max(size_in_bytes, 1)])
    _shared[memory.data_ptr()] = _Shared(peers, size_in_bytes, memory)
    return [memory.data_ptr() if rank == peers.rank else 0 for rank in range(peers.world_size)]


def free_shared_buffer(pointers: Sequence[int], group: Any = None) -> None:
    if _shared.pop(max(pointers, default=0), None) is None:
        owner_of_foreign(FLASHINFER, "free_shared_buffer", "pointers")(pointers, group)


def meta_size() -> int:
    return _META_BYTES


def init_custom_ar(ipc_tensors: Sequence[int], rank_data: Any, rank: int, full_nvlink: bool) -> int:
    shared = _shared.get(max(ipc_tensors, default=0))
    if shared is None:
        original = owner_of_foreign(FLASHINFER, "vllm_init_custom_ar", "ipc_tensors")
        return int(original(ipc_tensors, rank_data, rank, full_nvlink))
    if rank != shared.peers.rank:
        raise InvalidArgumentError(f"rank is {rank}, but is {shared.peers.rank} in the group")
    reducer = Reducer.for_bytes(shared.peers, "the custom all-reduce", shared.size)
    _reducers[reducer.key] = reducer
    return reducer.key


def register_buffer(fa: int, fake_ipc_ptrs: Sequence[int]) -> None:
    if fa not in _reducers:
        _pass_on("register_buffer", fa, fake_ipc_ptrs)
    else:
        _check_count(fa, "fake_ipc_ptrs", fake_ipc_ptrs)


def _count_refusal(given: list[Any]) -> None:
    _reducer.count_refusal(next((fa for fa in given if isinstance(fa, int)), None), given)


@layer_call(_count_refusal)
def all_reduce(
    fa: int, inp: Any, out: Any, reg_buffer: int, reg_buffer_sz_bytes: int, num_ctas: int = 36
) -> None:
    if fa not in _reducers:
        _pass_on("all_reduce", fa, inp, out, reg_buffer, reg_buffer_sz_bytes, num_ctas)
    else:
        _reducer.all_reduce(fa, inp, out)


def get_graph_buffer_ipc_meta(fa: int) -> Any:
    return ([], []) if fa in _reducers else _pass_on("get_graph_buffer_ipc_meta", fa)


def register_graph_buffers(fa: int, handles: Sequence[Any], offsets: Sequence[Any]) -> None:
    if fa not in _reducers:
        _pass_on("register_graph_buffers", fa, handles, offsets)
    else:
        _check_count(fa, "handles", handles)
        _check_count(fa, "offsets", offsets)


def dispose(fa: int) -> None:
    if fa not in _reducers:
        _pass_on("dispose", fa)
    else:
        _reducers.pop(fa).buffer.close()


def _check_count(fa: int, name: str, items: Sequence[Any]) -> None:
    ranks = _reducers[fa].buffer.world_size
    if len(items) != ranks:
        raise InvalidArgumentError(f"{name} has {len(items)} entries, but there are {ranks} ranks")


def _pass_on(name: str, fa: int, *arguments: Any) -> Any:
    if _reducer.was_key(fa):
        raise InvalidArgumentError(f"{name}: handle {fa} has been disposed of")
    return owner_of_foreign(FLASHINFER, f"vllm_{name}", "the handle")(fa, *arguments)
