"""The handle of DeepEP's second interface."""

from typing import Any

from commd import _frameworks
from commd.compat.deep_ep._events import EventOverlap
from commd.compat.deep_ep._routes import Route
from commd.routing import experts_by_rank


class EPHandle:
    """Its tensors are made on the current stream each time that they are read."""

    token_metadata_at_forward = channel_linked_list = None  # They are for several nodes.
    event = EventOverlap()
    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    num_recv_tokens: int
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]

    def __init__(self, route: Route, rank: int, uncopied_ids: Any, **attributes: Any) -> None:
        self.route, self._rank = route, rank
        self._ids, self._copies_ids = uncopied_ids, uncopied_ids is None
        self._assigned_metadata: Any = None
        vars(self).update(attributes)

    @property
    def topk_idx(self) -> Any:
        if self._copies_ids:
            ids = self._route().own_ids()
            self._ids = ids if self._ids is None else self._ids.copy_(ids)
        return self._ids

    @property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Any:
        rows = self._route().rank_rows()
        return rows.cumsum(0, dtype=rows.dtype)

    @property
    def num_unaligned_recv_tokens_per_expert(self) -> Any:
        return self._route().expert_rows()

    @property
    def psum_num_recv_tokens_per_expert(self) -> Any:
        """After `do_expand`, an expert's own padding is left out."""
        route, step = self._route(), self.expert_alignment
        rows = route.expert_rows()
        if self.do_expand and (offsets := route.expert_offsets()) is not None:
            return offsets[:-1] + rows
        padded = (rows + (step - 1)) // step * step
        ends = padded.cumsum(0, dtype=rows.dtype)
        return ends - padded + rows if self.do_expand else ends

    @property
    def recv_src_metadata(self) -> Any:
        """A row for each token that came, and then rows of -1.

        The columns are source rank * num_max_tokens_per_rank + token, source rank * top_k + the
        token's last choice here, and the row of each choice.
        """
        if self._assigned_metadata is not None:
            return self._assigned_metadata
        ranks, tokens, rows = self._route().choices()
        torch, top_k = _frameworks.of("the handle", rows).module, rows.shape[1]
        columns = torch.arange(top_k, dtype=rows.dtype, device=rows.device)
        last = columns.where(rows >= 0, -1).amax(1)
        sources = ranks * self.num_max_tokens_per_rank + tokens
        places = ((last >= 0).cumsum(0) - 1).where(last >= 0, self.num_recv_tokens)
        table = rows.new_full([self.num_recv_tokens + 1, 2 + top_k], -1)
        table[places] = torch.column_stack([sources, ranks * top_k + last, rows])
        return table[:-1]

    @recv_src_metadata.setter
    def recv_src_metadata(self, table: Any) -> None:
        self._assigned_metadata = table

    @property
    def dst_buffer_slot_idx(self) -> Any:
        """At a token's first choice on each rank, its place among this rank's there. Else -1."""
        ids = self._route().own_ids()
        slots = ids.new_full(ids.shape, -1, dtype=self.route.words.dtype)
        first_slot = self._rank * self.num_max_tokens_per_rank
        for own in experts_by_rank(self.num_experts, len(self.route.rank_rows())):
            chosen = (ids >= own.start) & (ids < own.stop)
            place = first_slot + chosen.any(1).cumsum(0, dtype=slots.dtype) - 1
            slots = place[:, None].where(chosen & (chosen.cumsum(1) == 1), slots)
        return slots

    def spread_weights(self, weights: Any) -> Any:
        """One for each expanded row, as rows whose sum puts each at its token's choice."""
        rows = self.route.choices()[2]
        torch, count = _frameworks.of("topk_weights", weights).module, self.route.rows
        is_chosen = torch.zeros([count + 1, rows.shape[1]], dtype=torch.bool, device=rows.device)
        is_chosen.scatter_(0, rows.where(rows >= 0, count).long(), True)
        return weights[:, None].where(is_chosen[:-1], 0)

    def record_stream(self, stream: Any) -> None:
        self.route.record_stream(stream)

    def _route(self) -> Route:
        self.event.current_stream_wait()
        return self.route
