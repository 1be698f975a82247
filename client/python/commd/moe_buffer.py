"""One rank's handle on an MoE buffer."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

from commd import _arguments, _frameworks, _native
from commd._arguments import Layout, Quantisation, Role, choice, integer, optional_integer
from commd._frameworks import export, export_optional
from commd._native import MoeOptions
from commd._outputs import Inputs, make_outputs, reuse_outputs
from commd.buffer import Buffer, operation
from commd.dispatched import Dispatched, Handle, RowCounts, TokenCounts
from commd.errors import InvalidArgumentError
from commd.routing import experts_by_rank


class MoeBuffer(Buffer):
    """Made by `Client.moe_buffer`.

    Operations take these options. `sm_budget` caps the SMs used, and must be the same on all ranks;
    0 uses at most 32. `pdl` allows programmatic dependent launch. With `hook`, the call only sends:
    its outputs are valid after the hook has been called, and until then its inputs must not change.
    The buffer's next operation calls a hook that is still due.
    """

    _native: _native.MoeBuffer

    def __init__(self, native: Any, name: str, rank: int, world_size: int) -> None:
        super().__init__(native, name, rank, world_size)
        # Keeps these in step with the native buffer's own record of which hook is due.
        self._lock = threading.RLock()
        self._calls = 0
        self._unreceived: object = None

    @property
    def num_experts(self) -> int:
        return self._native.sizes()[3]

    @property
    def top_k(self) -> int:
        return self._native.sizes()[4]

    @property
    def role(self) -> Role:
        return _arguments.ROLES[self._native.sizes()[5]]

    @property
    def local_experts(self) -> range:
        """This rank's. The first ranks have one more if the experts do not divide evenly."""
        return experts_by_rank(self.num_experts, self.world_size)[self.rank]

    @operation
    def dispatch(
        self,
        x: Any,
        topk_idx: Any = None,
        topk_weights: Any = None,
        *,
        layout: Layout | None = None,
        max_tokens: int | None = None,
        alignment: int | None = None,
        rows: int | Literal["exact"] | None = None,
        placement: Any = None,
        handle: Handle | None = None,
        quantise: Quantisation | None = None,
        factors: Any = None,
        scales: Any = None,
        column_major_scales: bool = False,
        extras: Sequence[Any] = (),
        sources: bool = False,
        arena: bool = False,
        out: Dispatched | None = None,
        hook: bool = False,
        sm_budget: int = 0,
        pdl: bool = False,
    ) -> Dispatched:
        """Sends each row of `x`, once, to every rank that has one of its experts.

        `topk_idx` is [tokens, top_k], where -1 chooses nothing and any other id stands for
        `placement[id]` if that is given. With a `handle` in its place, the routing and the layout
        are those of an earlier dispatch.

        `layout` is "flat" by default. Outputs are made for any routing of `max_tokens` on each
        rank, by default the buffer's. "flat" and "grouped" take fewer `rows`; "exact" counts them
        first, which waits for the GPU, and all ranks must ask for it. `alignment` is that of each
        expert's offset.

        `quantise` converts bfloat16 or float16 on the way, with `factors` for some formats.
        Otherwise `x` may have any dtype, and `scales` go with it. So do up to four `extras`.

        `arena` puts the outputs in the arena. `out` refills the result of a like call, and gives
        the defaults of `layout`, `max_tokens`, `alignment`, `rows` and `sources`.
        """
        try:
            _frameworks.of("x", x)
            sizes = {"max_tokens": max_tokens, "alignment": alignment, "rows": rows}
            asked = _settle({"layout": layout, **sizes}, handle, placement, out)
            if not isinstance(extras, list | tuple):
                raise InvalidArgumentError("extras is not a list of tensors")
            if arena and out is not None and not out._in_arena:
                raise InvalidArgumentError("arena was asked for, but out is not in it")
        except Exception as error:
            self._reject(x, error)
        if isinstance(asked["rows"], str) and asked["rows"] == "exact":
            del asked["rows"]
            counts = self.count_rows(topk_idx, placement=placement, sm_budget=sm_budget, **asked)
            asked["rows"] = counts.read().rows if asked["layout"] in ("flat", "grouped") else None
        return self._dispatch(
            x,
            topk_idx,
            topk_weights,
            (asked["layout"], asked["max_tokens"], asked["alignment"], asked["rows"]),
            sm_budget,
            scales,
            sources,
            placement,
            quantise,
            factors,
            column_major_scales,
            hook,
            handle,
            extras,
            arena,
            out,
            pdl,
        )

    def _dispatch(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        arrangement: tuple[str, object, object, object],
        sm_budget: int = 0,
        scales: Any = None,
        sources: bool = False,
        placement: Any = None,
        quantise: Quantisation | None = None,
        factors: Any = None,
        column_major_scales: bool = False,
        hook: bool = False,
        handle: Handle | None = None,
        extras: Sequence[Any] = (),
        arena: bool = False,
        out: Dispatched | None = None,
        pdl: bool = False,
    ) -> Dispatched:
        """With the layout, max_tokens, alignment and rows settled. The drop-ins start here."""
        try:
            library = _frameworks.of("x", x)
            options = self._options(x, sm_budget, pdl, hook)
            if scales is not None:
                scales = _frameworks.of("scales", scales).contiguous(scales)
            call = _native.DispatchCall(
                _routes(topk_idx, placement),
                None if handle is None else _native_handle(handle),
                _arrangement(*arrangement),
                choice("quantise", quantise or "none", _arguments.QUANTISATIONS),
                bool(column_major_scales),
                [
                    export("x", x),
                    export_optional("topk_weights", topk_weights),
                    export_optional("factors", factors),
                    _rows("scales", scales),
                ],
                [_rows("an extra", extra) for extra in extras],
            )
            shape = call.shape(self._native)
            id_dtype = library.dtype(topk_idx.dtype if handle is None else handle._id_dtype)
            wanted = Inputs(
                x,
                scales,
                extras,
                id_dtype,
                quantise or "none",
                bool(column_major_scales),
                topk_weights is not None,
                sources or (out is not None and out.sources is not None),
            )
            if out is None:
                outputs = make_outputs(wanted, shape, library, self._maker(x, arena))
            else:
                outputs = reuse_outputs(out, wanted, shape, library)
                if handle is out.handle:  # It is read while the new one is written.
                    outputs = outputs._replace(words=_frameworks.empty_like(outputs.words))
            targets = [export_optional("out", tensor) for tensor in outputs[:-1]]
            extra_targets = [export("out", tensor) for tensor in outputs.extras]
        except Exception as error:
            self._reject(x, error)

        with self._lock:
            native = call.run(self._native, targets, extra_targets, options)
            receive = self._hook(x, (call, handle, outputs) if hook else None)
        made = Handle(native, outputs.words, id_dtype, list(outputs.x.shape[:-1]))
        if out is None:
            shown = outputs.scales.mT if column_major_scales else outputs.scales
            out = Dispatched(outputs.x, shown, outputs.extras, *outputs[3:6], handle=made)
            out._column_major_scales, out._in_arena = bool(column_major_scales), bool(arena)
        else:
            out.handle._overwritten = handle is not out.handle
            out.handle = made
        out.hook = receive
        return out

    @operation
    def combine(
        self,
        x: Any,
        handle: Handle,
        topk_weights: Any = None,
        *,
        topk_idx: Any = None,
        bias: Any = None,
        out: Any = None,
        hook: bool = False,
        sm_budget: int = 0,
        pdl: bool = False,
    ) -> Any:
        """Sums each token's rows of `x`, which is laid out as the dispatch's, on the token's rank.

        The sum is plain unless `topk_weights` is this rank's [tokens, top_k], or "dispatched" for
        those that its dispatch had. With the former, `topk_idx` repeats the dispatch's ids, with -1
        to leave a choice out. `bias` is a tensor like the result, or two. Peers read a plain "flat"
        or "rank_major" `x` in place if it is in the arena.

        Returns the sum, or with `hook` the sum and the hook.
        """
        try:
            options = self._options(x, sm_budget, pdl, hook)
            native = _native_handle(handle)
            source = export("x", x)
            if x.ndim > 2 and list(x.shape[:-1]) != handle._row_shape:
                raise InvalidArgumentError(
                    f"x has shape {list(x.shape)}, but its dispatch gave {handle._row_shape}"
                )
            if out is None:
                out = self._maker(x, False)([native.tokens, *x.shape[-1:]], x.dtype)
            dispatched = isinstance(topk_weights, str) and topk_weights == "dispatched"
            weights = None if dispatched else export_optional("topk_weights", topk_weights)
            tensors = [source, export("out", out), weights, export_optional("topk_idx", topk_idx)]
            given = [
                b for b in (bias if isinstance(bias, tuple | list) else [bias]) if b is not None
            ]
            biases = [export("bias", tensor) for tensor in given]
        except Exception as error:
            self._reject(x, error)
        with self._lock:
            self._native.combine(native, tensors, dispatched, biases, options)
            receive = self._hook(
                x, (x, handle, topk_weights, topk_idx, given, out) if hook else None
            )
        return (out, receive) if hook else out

    @operation
    def count_rows(
        self,
        topk_idx: Any,
        *,
        layout: Layout = "flat",
        max_tokens: int | None = None,
        alignment: int = 1,
        placement: Any = None,
        sm_budget: int = 0,
    ) -> RowCounts:
        """What a dispatch would bring this rank. All ranks call it.

        `max_tokens` may exceed the buffer's, to hear from ranks that have just grown it.
        """
        try:
            routes = [export("topk_idx", topk_idx), export_optional("placement", placement)]
            options = self._options(topk_idx, sm_budget, False, False)
            arrangement = _arrangement(layout, max_tokens, alignment, None)
            int32 = _frameworks.of("topk_idx", topk_idx).dtype("int32")
            words = self._maker(topk_idx, False)([_native.count_words], int32)
        except Exception as error:
            self._reject(topk_idx, error)
        with self._lock:
            native = self._native.count_rows(routes, arrangement, export("words", words), options)
            self._hook(topk_idx, None)
        return RowCounts(native, words)

    def count_tokens(self, topk_idx: Any, *, placement: Any = None) -> TokenCounts:
        """What this rank would send. Other ranks need not call it."""
        library, empty = _frameworks.of("topk_idx", topk_idx), self._maker(topk_idx, False)
        counts = TokenCounts(
            empty([self.world_size], library.dtype("int32")),
            empty([self.num_experts], library.dtype("int32")),
            empty([*topk_idx.shape[:-1], self.world_size], library.dtype("bool")),
        )
        targets = [export("counts", tensor) for tensor in counts]
        self._native.count_tokens(
            _routes(topk_idx, placement), targets, self._stream("topk_idx", topk_idx)
        )
        return counts

    def resize(
        self,
        *,
        max_tokens: int | None = None,
        hidden: int | None = None,
        dtype: object = None,
        num_experts: int | None = None,
        top_k: int | None = None,
        role: Role | None = None,
        arena_bytes: int | None = None,
    ) -> None:
        """Changes the sizes that are given. Addresses stay the same, so graphs stay valid.

        Any one rank may grow the buffer, under traffic, and gets at least what it asks for. To
        shrink it, or change its dtype, experts or role, every rank must call this between the same
        two calls.
        """
        self._resize(max_tokens, hidden, dtype, arena_bytes, num_experts, top_k, role)

    def _options(self, x: object, sm_budget: int, pdl: bool, hook: bool) -> MoeOptions:
        budget = integer("sm_budget", sm_budget, 32)
        return MoeOptions(self._stream("x", x), budget, bool(pdl), bool(hook))

    def _maker(self, like: object, arena: bool) -> Callable[[Sequence[int], Any], Any]:
        library = _frameworks.of("x", like)
        if arena:
            return lambda shape, dtype: library.in_arena(self._native, shape, dtype)
        return lambda shape, dtype: library.empty(shape, dtype, like)

    def _hook(self, x: object, tensors: object) -> Callable[[], None] | None:
        """Keeps `tensors` alive until their call has been received. Any earlier one has been."""
        self._unreceived = tensors
        call = self._calls = self._calls + 1
        if tensors is None:
            return None
        library = _frameworks.of("x", x)

        def receive() -> None:
            stream = 0 if self.device is None else library.stream(self.device)
            with self._lock:
                if call == self._calls and self._unreceived is not None:
                    self._native.receive(stream)
                    self._unreceived = None
                else:
                    self._native.follow(stream)

        return receive


def _settle(
    asked: dict[str, Any], handle: Handle | None, placement: object, out: Dispatched | None
) -> dict[str, Any]:
    """Fills in the arrangement from the handle, or else from `out`, or else with the defaults."""
    given = {name: value for name, value in asked.items() if value is not None}
    if out is not None and not isinstance(out, Dispatched):
        raise InvalidArgumentError("out is not the result of a dispatch")
    if handle is None:
        defaults = {"layout": "flat", "alignment": 1} if out is None else out.handle._arrangement()
        return asked | defaults | given
    _native_handle(handle)
    if placement is not None:
        raise InvalidArgumentError("a handle has had its placement, and takes no other")
    fixed = handle._arrangement()
    for name, value in given.items():
        if value != fixed[name]:
            raise InvalidArgumentError(f"the handle has {name}={fixed[name]!r}, not {value!r}")
    return fixed


def _routes(topk_idx: object, placement: object) -> list[object]:
    return [export_optional("topk_idx", topk_idx), export_optional("placement", placement)]


def _arrangement(
    layout: str, max_tokens: object, alignment: object, rows: object
) -> _native.Arrangement:
    return _native.Arrangement(
        choice("layout", layout, _arguments.LAYOUTS),
        optional_integer("max_tokens", max_tokens),
        integer("alignment", alignment, 32),
        optional_integer("rows", rows),
    )


def _rows(name: str, tensor: Any) -> object:
    """A vector has a number for each token."""
    return export_optional(name, tensor[:, None] if getattr(tensor, "ndim", 0) == 1 else tensor)


def _native_handle(handle: object) -> _native.MoeHandle:
    if not isinstance(handle, Handle):
        raise InvalidArgumentError(f"handle is a {type(handle).__name__}, not that of a dispatch")
    if handle._overwritten:
        raise InvalidArgumentError("the handle is stale: a later dispatch had its result as `out`")
    return handle._native
