from collections.abc import Sequence

version: str

class CallOptions:
    def __init__(self, stream: int, algorithm: int, sm_budget: int, pdl: bool, /) -> None: ...

class AllReduceBuffer:
    @property
    def device(self) -> int: ...
    @property
    def launch(self) -> int: ...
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
    def reject_call(self, options: CallOptions, /) -> None: ...
    def empty(self, shape: Sequence[int], dtype: int, /) -> object: ...
    def check(self) -> None: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def resize(
        self,
        max_tokens: int | None,
        hidden: int | None,
        dtype: int | None,
        arena_bytes: int | None,
        /,
    ) -> None: ...
    def suspend(self) -> None: ...
    def resume(self) -> None: ...
    def reset(self) -> None: ...
    def sizes(self) -> tuple[int, int, int]: ...
    def close(self) -> None: ...

class Client:
    def __init__(self, socket: str, namespace: str, /) -> None: ...
    @property
    def backend(self) -> int: ...
    def destroy(self, name: str, force: bool, /) -> bool: ...
    def all_reduce_buffer(
        self,
        name: str,
        rank: int,
        world_size: int,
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
        /,
    ) -> AllReduceBuffer: ...
