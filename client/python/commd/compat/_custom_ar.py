"""vLLM's custom all-reduce, as FlashInfer exposes it.

commd reads any tensor where it is, so it has nothing to register, and a shared buffer only tells
`init_custom_ar` its group. Other kernels use shared buffers too, so FlashInfer makes them if it
can.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from commd import _frameworks
from commd._groups import Members, members_of
from commd._refusals import collective
from commd.all_reduce import AllReduceBuffer
from commd.compat import _reducer
from commd.compat._fallback import Offer
from commd.compat._reducer import Reducer
from commd.compat._takeover import FLASHINFER, original, owner_of_foreign
from commd.errors import InvalidArgumentError

_META_BYTES = 3456


class _Shared(NamedTuple):
    members: Members
    size: int
    memory: Any  # Callers zero it. None if the buffer is FlashInfer's.


_shared: dict[tuple[int, ...], _Shared] = {}
_handles = itertools.count(1)  # FlashInfer's own are addresses.
_reducers: dict[int, Reducer] = {}
_disposed: set[int] = set()


def create_shared_buffer(size_in_bytes: int, group: Any = None) -> list[int]:
    members = members_of(group)
    library = _frameworks.named(members.framework)
    on_gpu, memory = library.uses_gpu(), None
    if on_gpu and (create := original(FLASHINFER, "create_shared_buffer")):
        pointers = list(create(size_in_bytes, group))
    else:
        like = library.tensor([], "uint8", library.current_device() if on_gpu else None)
        memory = like.new_zeros([max(size_in_bytes, 1)])
        pointers = [0] * members.world_size
        pointers[members.rank] = memory.data_ptr()
    _shared[tuple(pointers)] = _Shared(members, size_in_bytes, memory)
    return pointers


def free_shared_buffer(pointers: Sequence[int], group: Any = None) -> None:
    shared = _shared.pop(tuple(pointers), None)
    if shared is None or shared.memory is None:
        owner_of_foreign(FLASHINFER, "free_shared_buffer", "pointers")(pointers, group)


def meta_size() -> int:
    return _META_BYTES


def init_custom_ar(ipc_tensors: Sequence[int], rank_data: Any, rank: int, full_nvlink: bool) -> int:
    shared = _shared.get(tuple(ipc_tensors))
    if shared is not None and (reducer := _offer(shared, rank)):
        _reducers[handle := next(_handles)] = reducer
        return handle
    init = owner_of_foreign(FLASHINFER, "vllm_init_custom_ar", "ipc_tensors")
    return int(init(ipc_tensors, rank_data, rank, full_nvlink))


def _offer(shared: _Shared, rank: int) -> Reducer | None:
    if rank != shared.members.rank:
        raise InvalidArgumentError(f"rank is {rank}, but is {shared.members.rank} in the group")

    def serve(offer: Offer) -> Reducer:
        reducer = Reducer.for_bytes(offer, shared.size)
        offer.announce(reducer.buffer, "every call on its handle")
        return reducer

    owner = "FlashInfer's custom all-reduce"
    return Offer(shared.members, owner, lambda: shared.memory is None).take(serve)


def register_buffer(fa: int, fake_ipc_ptrs: Sequence[int]) -> None:
    if fa not in _reducers:
        _pass_on("register_buffer", fa, fake_ipc_ptrs)
    else:
        _check_count(fa, "fake_ipc_ptrs", fake_ipc_ptrs)


def _find_buffer(given: list[Any]) -> AllReduceBuffer | None:
    handle = next((fa for fa in given if isinstance(fa, int)), None)
    return _reducer.find_buffer(_reducers[handle].key) if handle in _reducers else None


@collective(_find_buffer)
def all_reduce(
    fa: int, inp: Any, out: Any, reg_buffer: int, reg_buffer_sz_bytes: int, num_ctas: int = 36
) -> None:
    if fa not in _reducers:
        _pass_on("all_reduce", fa, inp, out, reg_buffer, reg_buffer_sz_bytes, num_ctas)
    else:
        _reducer.all_reduce(_reducers[fa].key, inp, out)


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
        _disposed.add(fa)
        _reducers.pop(fa).buffer.close()


def _check_count(fa: int, name: str, items: Sequence[Any]) -> None:
    ranks = _reducers[fa].buffer.world_size
    if len(items) != ranks:
        raise InvalidArgumentError(f"{name} has {len(items)} entries, but there are {ranks} ranks")


def _pass_on(name: str, fa: int, *arguments: Any) -> Any:
    if fa in _disposed:
        raise InvalidArgumentError(f"{name}: handle {fa} has been disposed of")
    return owner_of_foreign(FLASHINFER, f"vllm_{name}", "the handle")(fa, *arguments)
