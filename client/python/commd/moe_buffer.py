"""One rank's handle on an MoE buffer."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

from commd import _frameworks, _native
from commd._arguments import Layout, Pdl, Quantisation, Role, integer, optional_integer
from commd._frameworks import FrameworkName
from commd._moe_arguments import (
    as_rows,
    count_slots,
    native_handle,
    settle,
)
from commd._native import Arrangement, MoeOptions
from commd._nodes import Place
from commd._outputs import Empty, Outputs, describe_outputs, make_outputs, reuse_outputs, row_of
from commd._refusals import operation
from commd.balanced import ExpertWeights
from commd.dispatched import Dispatched, Handle, Plan, RowCounts, TokenCounts
from commd.elastic import ElasticBuffer
from commd.errors import ConflictError, InvalidArgumentError
from commd.routing import experts_by_rank

Arranged = tuple[str, object, object, object]
"""A dispatch's layout, max_tokens, alignment and rows."""


class MoeBuffer(ElasticBuffer):
    """Made by `Client.moe_buffer`. `Buffer` lists the errors of its operations.

    Some arguments can be checked only by the kernel, such as an expert id that is out of range, or
    more rows than the outputs have. Those fail the buffer, with InvalidArgumentError or
    MismatchError.

    Operations share these options:

    - `sm_budget` is the most SMs to use, the same on all ranks. 0 uses at most 32.
    - `pdl` is as in `AllReduceBuffer.all_reduce`.
    - With `hook=True` a call only sends, and gives a function, the hook, that receives. Until that
      is called, the outputs are not valid and the inputs must not change. The buffer's next
      operation calls a hook that is still due.
    """

    def __init__(self, native: Any, name: str, place: Place, client: _native.Client) -> None:
        super().__init__(native, name, place, client)
        # Keeps these in step with the native buffer's own record of which hook is due.
        self._lock = threading.RLock()
        self._calls = 0
        self._unreceived: object = None

    @property
    def top_k(self) -> int:
        return self._native.spec().top_k

    @property
    def role(self) -> Role:
        return cast(Role, self._native.spec().role)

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
        layout: Layout | Literal["balanced"] | None = None,
        max_tokens: int | None = None,
        alignment: int | None = None,
        rows: int | Literal["exact"] | None = None,
        placement: Any = None,
        handle: Handle | None = None,
        prefetch: Sequence[ExpertWeights] = (),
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
        pdl: Pdl = None,
    ) -> Dispatched:
        """Sends each token, once, to every rank that has one of its experts.

        Args:
            x: [tokens, hidden], of any dtype. Ranks may have different numbers of tokens.
            topk_idx: [tokens, top_k] expert ids, int32 or int64. -1 chooses nothing.
            topk_weights: [tokens, top_k] float32, to go with the tokens.
            layout: How received rows are arranged; see `Dispatched`. By default "flat". "balanced"
                is `balance`, a `prefetch`, and a dispatch by that plan.
            max_tokens: The most that any rank has in this call. By default, the buffer's.
            alignment: Each expert's first row is a multiple of this.
            rows: How many the outputs of "flat" or "grouped" have. By default, enough for any
                routing. "exact" counts them first, which waits for the GPU and so cannot be
                captured; all ranks must then ask for it.
            placement: An int32 table. An id other than -1 then stands for expert `placement[id]`.
            handle: An earlier dispatch's, in place of `topk_idx`, to reuse its routing and layout.
            prefetch: For "balanced", the weights whose borrowed experts to copy here.
            quantise: A format to convert bfloat16 or float16 to on the way.
            factors: A float32 vector, which some of those formats take.
            scales: A row for each token, if `x` is quantised already.
            column_major_scales: Gives the received scales a stride of 1 between rows.
            extras: Up to four more tensors, with a row for each token.
            sources: Also returns where each row came from.
            arena: Makes the outputs in the arena, where peers can often store rows directly.
            out: The result of a like call, to fill again. It gives the defaults of `layout`,
                `max_tokens`, `alignment`, `rows` and `sources`.

        Returns:
            The rows for this rank's experts, and the handle that `combine` takes.
        """
        _frameworks.of("x", x)
        given = {"max_tokens": max_tokens, "alignment": alignment, "rows": rows}
        refills_plan = layout is None and isinstance(out, Dispatched) and out.plan is not None
        balances = handle is None and (layout == "balanced" or refills_plan)
        has_plan = (
            balances or getattr(handle, "_plan", None) is not None or isinstance(handle, Plan)
        )
        layout = "grouped" if has_plan and layout in (None, "balanced") else layout
        asked = settle({"layout": layout, **given}, handle, placement, out)
        slots = count_slots(prefetch, has_plan)
        had_slots = 0 if out is None or out.plan is None else out.plan.slot_experts.shape[0]
        if balances and had_slots and not prefetch:
            raise InvalidArgumentError(
                f"out has {had_slots} slots, which would keep the last plan's weights; "
                "pass prefetch, or a plan as handle"
            )
        if not isinstance(extras, list | tuple):
            raise InvalidArgumentError("extras is not a list of tensors")
        if arena and out is not None and not out._in_arena:
            raise InvalidArgumentError("arena was asked for, but out is not in it")
        if balances:
            del asked["layout"]
            handle = self.balance(topk_idx, slots=slots, placement=placement, **asked)
            asked, topk_idx, placement = handle._arrangement(), None, None
        if has_plan and handle is not None:
            for weights in prefetch:
                self.prefetch(handle._plan or handle, weights, sm_budget=sm_budget)
        sizes, arrange = (asked["layout"], asked["max_tokens"], asked["alignment"]), None
        rows = asked["rows"]
        if isinstance(rows, str) and rows == "exact":
            rows = None
            if sizes[0] in ("flat", "grouped"):

                def arrange(counts: RowCounts) -> Arranged:
                    return (*sizes, counts._exact_rows())

        return self._dispatch(
            x,
            topk_idx,
            topk_weights,
            (*sizes, rows),
            arrange=arrange,
            sm_budget=sm_budget,
            scales=scales,
            sources=sources,
            placement=placement,
            quantise=quantise,
            factors=factors,
            column_major_scales=column_major_scales,
            hook=hook,
            handle=handle,
            extras=extras,
            arena=arena,
            out=out,
            pdl=pdl,
        )

    @operation
    def _dispatch(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        arrangement: Arranged,
        *,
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
        pdl: Pdl = None,
        num_experts: int | None = None,
        arrange: Callable[[RowCounts], Arranged] | None = None,
        make: Callable[[Outputs, Empty], Outputs] = make_outputs,
    ) -> Dispatched:
        """The drop-ins start here. `arrange` gives the final arrangement, from the counts."""
        library, buffer = _frameworks.of("x", x), self._native
        options = MoeOptions(library.stream(self.device), sm_budget, pdl, hook)
        quantise, column_major_scales = quantise or "none", bool(column_major_scales)
        if scales is not None:
            scales = _frameworks.of("scales", scales).contiguous(scales)
        call = _native.DispatchCall(
            x,
            topk_idx,
            topk_weights,
            placement,
            num_experts,
            None if handle is None else native_handle(handle),
            Arrangement(*arrangement),
            quantise,
            factors,
            None if scales is None else as_rows(scales),
            column_major_scales,
            [as_rows(extra) for extra in extras],
        )
        with self._lock:
            if arrange is not None:
                call.arrange(Arrangement(*arrange(self._begin(call, x, options))))
            shape = call.shape(buffer)
            id_dtype = topk_idx.dtype if handle is None else handle._id_dtype
            if type(topk_idx) is not type(x):
                id_dtype = library.dtype(id_dtype)
            sizes = describe_outputs(
                library,
                shape,
                ((x.shape[-1],), x.dtype),
                None if scales is None else row_of(scales),
                tuple(map(row_of, extras)),
                id_dtype,
                quantise,
                column_major_scales,
                topk_weights is not None,
                sources or (out is not None and out.sources is not None),
            )
            if out is None:
                outputs = make(sizes, self._maker(x, arena))
            else:
                outputs = reuse_outputs(out, sizes, column_major_scales)
                if handle is out.handle:  # It is read while the new one is written.
                    outputs = outputs._replace(words=_frameworks.empty_like(outputs.words))
            native = call.run(buffer, *outputs, options)
            receive = self._hook(x, (call, handle, outputs) if hook else None)
        made = Handle(buffer, native, outputs.words, id_dtype, sizes.x[0][:-1])
        if handle is not None:
            made._plan = handle if isinstance(handle, Plan) else handle._plan
        if out is None:
            shown = outputs.scales.mT if column_major_scales else outputs.scales
            out = Dispatched(
                outputs.x,
                shown,
                outputs.extras,
                outputs.topk_idx,
                outputs.topk_weights,
                outputs.sources,
                made,
            )
            out._column_major_scales, out._in_arena = column_major_scales, bool(arena)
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
        pdl: Pdl = None,
    ) -> Any:
        """Sends the experts' results back, and sums each token's on the rank that it came from.

        Args:
            x: A row for each row of the dispatch. In the arena, peers can often read it in place,
                which is faster.
            handle: That dispatch's.
            topk_weights: This rank's [tokens, top_k], or "dispatched" for those that the dispatch
                had. By default, each row counts once.
            topk_idx: Beside a tensor of weights: the dispatch's ids, with -1 to leave a choice out.
            bias: A tensor like the result, or two, to add.
            out: Receives the sum. By default, a new tensor.

        Returns:
            The sum, as [tokens, hidden]. With `hook`, the sum and the hook.
        """
        options = self._options(x, sm_budget, pdl, hook)
        native = native_handle(handle)
        _frameworks.of("x", x)
        if x.ndim > 2 and tuple(x.shape[:-1]) != handle._row_shape:
            raise InvalidArgumentError(
                f"x has shape {list(x.shape)}, but its dispatch gave {list(handle._row_shape)}"
            )
        if out is None:
            out = self._maker(x, False)([native.tokens, *x.shape[-1:]], x.dtype)
        dispatched = isinstance(topk_weights, str) and topk_weights == "dispatched"
        given = [b for b in (bias if isinstance(bias, tuple | list) else [bias]) if b is not None]
        with self._lock:
            self._native.combine(
                x,
                native,
                out,
                topk_weights=None if dispatched else topk_weights,
                use_dispatched_weights=dispatched,
                topk_idx=topk_idx,
                biases=given,
                options=options,
            )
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
        pdl: Pdl = None,
        _num_experts: int | None = None,
    ) -> RowCounts:
        """Returns the counts that a dispatch would bring this rank, and sends no rows.

        All ranks call it. The arguments are those of `dispatch`, but `max_tokens` may exceed the
        buffer's, to hear from ranks that have just grown it.
        """
        int32 = _frameworks.of("topk_idx", topk_idx).dtype("int32")
        options = self._options(topk_idx, sm_budget, pdl, False)
        arrangement = Arrangement(layout, max_tokens, alignment, None)
        words = self._maker(topk_idx, False)([_native.count_words], int32)
        with self._lock:
            native = self._native.count_rows(
                topk_idx, placement, _num_experts, arrangement, words, options
            )
            self._hook(topk_idx, None)
        return RowCounts(self._native, native, words)

    @operation
    def balance(
        self,
        topk_idx: Any,
        *,
        slots: int = 0,
        max_tokens: int | None = None,
        alignment: int = 1,
        rows: int | None = None,
        placement: Any = None,
    ) -> Plan:
        """Returns a plan by which every rank gets the same number of rows, give or take one.

        All ranks call it, and then pass the plan to `dispatch` as its `handle`. A rank with too few
        rows borrows some, and so needs other ranks' experts.

        Args:
            topk_idx: As in `dispatch`, and so are `max_tokens`, `rows` and `placement`.
            slots: How many borrowed experts `prefetch` copies to a rank; the same on all. Those
                with the most rows get them, and the rest are read in their owners' arenas.
            alignment: Each group of rows is padded to a multiple of this.
        """
        options = self._options(topk_idx, 0, False, False)
        arrangement = Arrangement("grouped", max_tokens, alignment, rows)
        call = _native.BalanceCall(topk_idx, placement, integer("slots", slots, 32), arrangement)
        shape = call.shape(self._native)
        library, empty = _frameworks.of("topk_idx", topk_idx), self._maker(topk_idx, False)
        sizes = [shape.handle_words], [2, self.num_experts + slots], [slots]
        words, groups, lent = (empty(size, library.dtype("int32")) for size in sizes)
        with self._lock:
            native = call.run(self._native, words, groups, lent, options)
            self._hook(topk_idx, None)
        return Plan(self._native, native, words, topk_idx.dtype, groups, lent)

    @operation
    def prefetch(self, plan: Handle, weights: ExpertWeights, *, sm_budget: int = 0) -> None:
        """Fills `weights.slots` with the experts that `plan` has put there. All ranks call it."""
        if not isinstance(plan, Plan) or not isinstance(weights, ExpertWeights):
            raise InvalidArgumentError("prefetch takes a Plan and ExpertWeights")
        options = self._options(weights.slots, sm_budget, False, False)
        with self._lock:
            self._native.prefetch(plan.slot_experts, *weights._as_rows(), options)
            self._hook(weights.slots, None)

    def expert_weights(
        self,
        shape: Sequence[int],
        dtype: object = None,
        *,
        slots: int | ExpertWeights = 4,
        framework: FrameworkName | None = None,
    ) -> ExpertWeights:
        """Makes room in the arena for one weight tensor of each expert, where peers can read it.

        It must have the same place on every rank, so make all weights first and in one order.

        Args:
            shape: That of one expert's tensor.
            dtype: As in `empty`, and so is `framework`.
            slots: Room for this many borrowed experts; or another layer's weights, to share theirs.

        Raises:
            OutOfMemoryError: The arena is full.
        """
        return ExpertWeights(self, shape, dtype, slots, framework)

    def count_tokens(
        self, topk_idx: Any, *, placement: Any = None, _num_experts: int | None = None
    ) -> TokenCounts:
        """Returns how many tokens this rank would send to each rank and each expert.

        The arguments are those of `dispatch`. Other ranks need not call it, but an id that is out
        of range fails the buffer for all.
        """
        library, empty = _frameworks.of("topk_idx", topk_idx), self._maker(topk_idx, False)
        experts = optional_integer("num_experts", _num_experts, 32) or self.num_experts
        counts = TokenCounts(
            empty([self.world_size], library.dtype("int32")),
            empty([max(experts, 0)], library.dtype("int32")),
            empty([*topk_idx.shape[:-1], self.world_size], library.dtype("bool")),
        )
        self._native.count_tokens(
            topk_idx, placement, _num_experts, *counts, self._stream("topk_idx", topk_idx)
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
        two calls. If NCCL relays the buffer, that holds for growing it too.

        Raises:
            OutOfMemoryError: There is no room. Nothing has changed.
            DeadlineError: It needed every rank, and one did not call it in time.
        """
        self._native.resize(locals())

    def _options(self, x: object, sm_budget: int, pdl: Pdl, hook: bool) -> MoeOptions:
        return MoeOptions(self._stream("x", x), sm_budget, pdl, hook)

    def _begin(self, call: _native.DispatchCall, x: Any, options: MoeOptions) -> RowCounts:
        library = _frameworks.of("x", x)
        if library.is_capturing(self.device):
            raise ConflictError("exact rows wait for the GPU, and so cannot be captured")
        words = library.empty([_native.count_words], library.dtype("int32"), x)
        counts = RowCounts(self._native, call.begin(self._native, words, options), words)
        self._hook(x, None)
        return counts

    def _maker(self, like: object, arena: bool) -> Empty:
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
            stream = library.stream(self.device)
            with self._lock:
                if call == self._calls and self._unreceived is not None:
                    self._native.receive(stream)
                    self._unreceived = None
                else:
                    self._native.follow(stream)

        return receive
