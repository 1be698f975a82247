from collections.abc import Sequence
from typing import Any

version: str
count_words: int
max_ranks: int
max_hidden: int
max_rank_tokens: int
max_top_k: int
max_moe_tokens: int
max_choices: int

def read_directly(kind: type, /) -> bool: ...

class Buffer:
    @property
    def device(self) -> int: ...
    @property
    def launch(self) -> int: ...
    @property
    def shares_gpu(self) -> bool: ...
    def is_relayed(self) -> bool: ...
    def reject_call(self, stream: int, /) -> None: ...
    def empty(self, shape: Sequence[int], dtype: int, /) -> object: ...
    def check(self) -> None: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def resize(
        self,
        max_tokens: int | None,
        hidden: int | None,
        dtype: int | None,
        arena_bytes: int | None,
        num_experts: int | None,
        top_k: int | None,
        role: int | None,
        /,
    ) -> None: ...
    def suspend(self) -> None: ...
    def resume(self) -> None: ...
    def reset(
        self, join_token: str, group_token: str, step: int | None, /
    ) -> list[tuple[int, int, int | None]]: ...
    def stops(self) -> list[tuple[int, int, int | None]]: ...
    def synchronize(self, stream: int, /) -> None: ...
    def close(self, may_wait: bool, /) -> None: ...
    # Each kind has its own, which starts with max_tokens, hidden and dtype.
    def sizes(self) -> tuple[int, ...]: ...

class ArenaRoute:
    def __init__(self, buffer: Buffer, /) -> None: ...
    def open(self) -> None: ...
    def close(self) -> None: ...
    def raise_refusal(self) -> None: ...

class CallOptions:
    def __init__(
        self, stream: int, algorithm: int, sm_budget: int, pdl: bool, holds_next: bool, /
    ) -> None: ...

class AllReduceBuffer(Buffer):
    def all_reduce(self, x: object, out: object, options: CallOptions, /) -> None: ...
    def all_reduce_rmsnorm(
        self,
        x: object,
        residual: object,
        weight: object,
        eps: float,
        out: object,
        residual_out: object,
        options: CallOptions,
        /,
    ) -> None: ...
    def exchange(
        self, gathers: bool, x: object, out: object, counts: list[int], options: CallOptions, /
    ) -> None: ...
    def fused(
        self, call: object, sandwich: bool, counts: list[int] | None, options: CallOptions, /
    ) -> None: ...
    def barrier(self, options: CallOptions, /) -> None: ...
    def one_shot_max_bytes(self) -> int | None: ...

def scale_bytes(format: int, layout: int, group_size: int, tokens: int, hidden: int, /) -> int: ...

class MoeOptions:
    def __init__(
        self, stream: int, sm_budget: int, pdl: bool, holds_next: bool, hook: bool, /
    ) -> None: ...

class Arrangement:
    layout: int
    max_tokens: int
    alignment: int
    rows: int
    def __init__(
        self, layout: int, max_tokens: int | None, alignment: int, rows: int | None, /
    ) -> None: ...

class MoeHandle:
    arrangement: Arrangement
    tokens: int
    top_k: int
    world_size: int
    num_experts: int
    def with_rows(self, rows: int, /) -> MoeHandle: ...
    def find_counts(self, which: int, /) -> tuple[int, int]: ...
    def find_tables(self) -> tuple[int, int, int, int]: ...

class DispatchShape:
    arrangement: Arrangement
    run_rows: int
    row_bytes: int
    scale_bytes: int
    handle_words: int
    top_k: int

class DispatchCall:
    def __init__(
        self,
        routes: list[Any],
        handle: MoeHandle | None,
        arrangement: Arrangement,
        quantise: int,
        column_major_scales: bool,
        tensors: list[Any],
        extras: list[Any],
        /,
    ) -> None: ...
    def shape(self, buffer: MoeBuffer, /) -> DispatchShape: ...
    def run(
        self, buffer: MoeBuffer, tensors: list[Any], extras: list[Any], options: MoeOptions, /
    ) -> MoeHandle: ...

class MoeBuffer(Buffer):
    def combine(
        self,
        handle: MoeHandle,
        tensors: list[Any],
        use_dispatched_weights: bool,
        biases: list[Any],
        options: MoeOptions,
        /,
    ) -> None: ...
    def receive(self, stream: int, /) -> None: ...
    def follow(self, stream: int, /) -> None: ...
    def count_rows(
        self, routes: list[Any], arrangement: Arrangement, words: object, options: MoeOptions, /
    ) -> MoeHandle: ...
    def count_tokens(self, routes: list[Any], counts: list[Any], stream: int, /) -> None: ...
    def balance_shape(
        self, routes: list[Any], slots: int, arrangement: Arrangement, /
    ) -> DispatchShape: ...
    def balance(
        self,
        routes: list[Any],
        slots: int,
        arrangement: Arrangement,
        tensors: list[Any],
        options: MoeOptions,
        /,
    ) -> MoeHandle: ...
    def prefetch(self, tensors: list[Any], options: MoeOptions, /) -> None: ...
    def view_peer(self, rank: int, own: object, shape: Sequence[int], dtype: int, /) -> object: ...
    def members(self) -> tuple[int, list[int], list[int]]: ...
    def change_members(
        self, add: list[int], remove: list[int], timeout: float | None, /
    ) -> None: ...
    def mask(self, ranks: list[int], /) -> None: ...
    def read_mask(self, out: object, stream: int, /) -> None: ...
    def replace_tables(
        self, tensors: list[Any], replicas: list[list[int]], stream: int, /
    ) -> None: ...

def address_of(tensor: object, /) -> int: ...
def route(
    tensors: list[Any],
    normalise: bool,
    groups: tuple[int, int, float] | None,
    tables: list[Any],
    stream: int,
    /,
) -> None: ...

class Joining:
    def __init__(
        self,
        rank: int,
        world_size: int,
        nodes: int,
        join_token: str,
        group_token: str,
        job: str | None,
        max_tokens: int,
        hidden: int,
        dtype: int,
        arena_bytes: int | None,
        allowed_uids: Sequence[int],
        device: int | None,
        launch: int | None,
        timeout: float | None,
        join_timeout: float | None,
        on_fault: int | None,
        peer_access: bool,
        /,
    ) -> None: ...

class Client:
    def __init__(self, socket: str, namespace: str, wait: float | None, /) -> None: ...
    @property
    def backend(self) -> int: ...
    @property
    def socket(self) -> str: ...
    @property
    def namespace(self) -> str: ...
    def make_join_token(self, nodes: int, /) -> str: ...
    def daemon_id(self) -> int: ...
    def destroy(self, name: str, force: bool, /) -> bool: ...
    def all_reduce_buffer(
        self,
        name: str,
        joining: Joining,
        one_shot_max_bytes: int | None,
        any_dtype: bool,
        multicast: bool,
        /,
    ) -> AllReduceBuffer: ...
    def moe_buffer(
        self,
        name: str,
        joining: Joining,
        num_experts: int,
        top_k: int,
        role: int,
        elastic: bool,
        mask_lost: bool,
        shared_arenas: bool,
        first_ranks: list[int],
        any_shape: bool,
        /,
    ) -> MoeBuffer: ...
