"""One object that sends tokens to their experts and brings the results back, as a backend would."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from commd import _frameworks
from commd._arguments import Quantisation, choice, integer
from commd._frameworks import FrameworkName
from commd._fused import token_counts
from commd._groups import ALONE, Members, members_of
from commd._peers import Peers, engine_options
from commd._refusals import collective
from commd.balanced import ExpertWeights
from commd.client import connect
from commd.dispatched import Handle, Plan
from commd.errors import InvalidArgumentError, MismatchError
from commd.moe.backends import BACKENDS, backend_name, bytes_per_token, wire_format
from commd.moe.configs import LayerConfig, ParallelConfig, QuantConfig
from commd.moe_buffer import MoeBuffer
from commd.routing import experts_by_rank, round_robin_placement

_NO_EXPERT = -2  # Unlike -1, a dispatch refuses it.

_collective = collective(lambda given: given[0].buffer)


@dataclass
class Prepared:
    """The experts' input. `handle` has its counts, on the device."""

    x: Any
    scales: Any
    """None unless `x` was sent quantised."""
    topk_idx: Any
    """Global ids. None if the rows are by expert."""
    topk_weights: Any
    """For each of `topk_idx`, or for each grouped row. None if `finalize` applies them."""
    extras: list[Any]
    handle: Handle
    expert_counts: list[int] | None
    """The rows for each local expert, from a backend that waits for exact sizes."""
    _weighted: bool = False

    @property
    def plan(self) -> Plan | None:
        """From "moonep": its `cu_seqlens` say which rows are for which expert or slot."""
        return self.handle._plan


class PrepareFinalize:
    """Made by `make_prepare_finalize`."""

    def __init__(
        self,
        parallel: ParallelConfig,
        layer: LayerConfig,
        quant: QuantConfig,
        framework: FrameworkName | None,
    ) -> None:
        members = ALONE if parallel.group is None else members_of(parallel.group)
        default = "local" if members.world_size == 1 else "allgather_reducescatter"
        self.backend = backend_name(parallel.backend or default)
        kind = self._kind = BACKENDS[self.backend]
        members = ALONE if kind.alone else members
        expands = parallel.eager and self.backend == "deepep_v2"
        self.layout = "grouped" if expands else kind.layout
        self.wire_format = wire_format(self.backend, quant)
        self.payload_bytes, self.scale_bytes = bytes_per_token(
            self.backend, layer.hidden, quant, layer.dtype
        )
        self._exact = kind.exact or expands
        self._factors = quant.scale if self.wire_format in ("fp8_tensor", "nvfp4") else None
        round_robin = choice("placement", parallel.placement, ("linear", "round_robin")) == 1
        if round_robin and kind.layout == "rank_major":
            raise InvalidArgumentError(f"{self.backend} takes no round_robin placement")

        ranks, experts = members.world_size, layer.num_experts
        self.buffer = self._join(members, parallel, layer)
        self.num_dispatchers = self.buffer.world_size
        self._library = library = _frameworks.named(framework or members.framework)
        self._alignment = parallel.token_padding if kind.balanced else None

        self._id_dtypes = library.dtype("int32"), library.dtype("int64")
        self._max_tokens = layer.max_tokens

        def table(values: Sequence[int], dtype: str = "int32") -> Any:
            return library.tensor(values, dtype, self.buffer.device)

        places = round_robin_placement(experts, ranks) if round_robin else list(range(experts))
        by_place = _inverse(places)
        self.local_experts = [by_place[at] for at in experts_by_rank(experts, ranks)[members.rank]]
        spare = [_NO_EXPERT] * (self.buffer.num_experts - experts if kind.elastic else 0)
        self.global_to_physical = table(places + spare) if round_robin else None
        self.physical_to_global = table(by_place + spare) if round_robin else None
        self.local_expert_global_ids = table(self.local_experts) if round_robin else None
        foreign = by_place[-1] if members.rank == 0 else by_place[0]
        self.invalid_id = {"foreign": foreign if ranks > 1 else -1, "past_end": experts}.get(
            kind.ids, -1
        )
        # A local id of -1 finds the last entry.
        self._global_ids = table([*self.local_experts, self.invalid_id], kind.id_dtype or "int64")
        self._all_ranks = (
            table(list(range(ranks)) * layer.max_tokens).reshape([-1, ranks])
            if kind.gathers
            else None
        )

    def _join(self, members: Members, parallel: ParallelConfig, layer: LayerConfig) -> MoeBuffer:
        kind, ranks = self._kind, members.world_size
        options: dict[str, Any] = engine_options(members.rank, ranks) | {
            "max_tokens": layer.max_tokens,
            "hidden": layer.hidden,
            "dtype": layer.dtype,
            "num_experts": ranks if kind.gathers else layer.num_experts,
            "top_k": ranks if kind.gathers else layer.top_k,
            "role": "decode" if kind.layout == "batched" else "prefill",
        }
        if kind.balanced:
            options |= {"arena_bytes": parallel.weight_bytes, "shared_arenas": True}
        if kind.elastic:
            options |= _elastic_options(ranks, parallel.max_ranks, layer.num_experts)
        elif parallel.max_ranks is not None or parallel.name is not None:
            raise InvalidArgumentError(f"{self.backend} takes no max_ranks or name")
        if parallel.name is not None:
            return connect().moe_buffer(parallel.name, **options)
        peers = Peers(members)
        asked = peers.gather((self.backend, self.layout, parallel.placement, self.wire_format))
        if len(set(asked)) > 1:
            raise MismatchError(f"ranks differ in (backend, layout, placement, format): {asked}")
        return peers.client().moe_buffer(
            peers.new_name("moe"), job=peers.options()["job"], **options
        )

    @_collective
    def prepare(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        *,
        extras: Sequence[Any] = (),
        counts: Sequence[int] | None = None,
        apply_router_weight_on_input: bool = False,
        defer_input_quant: bool = False,
        prefetch: Sequence[ExpertWeights] = (),
    ) -> Prepared:
        """Sends tokens to their experts, and returns this rank's as the backend arranges them.

        The first three arguments, and the errors, are those of `MoeBuffer.dispatch`.

        Args:
            extras: Tensors with a row for each token, to go with it.
            counts: Every rank's number of tokens. With it, "allgather_reducescatter" does not wait
                for the GPU, and so can be captured.
            apply_router_weight_on_input: Multiplies `x` by its weight first. For top-1 only.
            defer_input_quant: Sends `x` as it is, for the experts to quantise.
            prefetch: For "moonep", the weights whose borrowed experts to copy here.
        """
        kind, buffer = self._kind, self.buffer
        self._check_tensors(x, topk_idx, topk_weights, extras)
        self._check_options(topk_idx, counts, apply_router_weight_on_input, defer_input_quant)
        if apply_router_weight_on_input:
            x = x * topk_weights.to(x.dtype)
        if kind.id_dtype is not None:
            topk_idx = topk_idx.to(self._library.dtype(kind.id_dtype))
        ids, weights, placement = topk_idx, topk_weights, self.global_to_physical
        carries = kind.ids == "original" and self.layout == "flat"
        if carries:
            extras, weights = [topk_idx, topk_weights, *extras], None
        if self._all_ranks is not None:
            ids, placement = self._all_ranks[: x.shape[0]], None
        rows, expert_counts = None, None
        if kind.gathers and (counts is not None or kind.alone):
            rows = x.shape[0] if counts is None else self._sum_counts(counts, x.shape[0])
        elif self._exact:
            counted = buffer.count_rows(ids, layout=self.layout, placement=placement).read()
            buffer.check()
            rows, expert_counts = counted.rows, None if kind.gathers else counted.expert_rows
        sent: Quantisation = "none" if defer_input_quant else self.wire_format
        batched = self.layout == "batched"
        zero_fills = kind.balanced or self.backend == "batched"
        got = buffer.dispatch(
            x,
            ids,
            None if batched and apply_router_weight_on_input else weights,
            layout="balanced" if kind.balanced else self.layout,
            alignment=self._alignment,
            prefetch=prefetch,
            rows=rows,
            placement=placement,
            quantise=sent,
            factors=None if defer_input_quant else self._factors,
            column_major_scales=batched and not kind.alone and sent != "none",
            extras=extras,
            sources=zero_fills,
        )
        if zero_fills:
            got._zero_unused(got.x)
        if carries:
            got.topk_idx, got.topk_weights, *got.extras = got.extras
        elif self.layout == "flat":
            got.topk_idx = self._global_ids[got.topk_idx]
        return Prepared(
            got.x,
            self._shape_scales(got.scales, sent),
            got.topk_idx,
            None if batched else got.topk_weights,
            got.extras,
            got.handle,
            expert_counts,
            apply_router_weight_on_input,
        )

    @_collective
    def finalize(self, expert_output: Any, prepared: Prepared, *, out: Any = None) -> Any:
        """Returns the sum of each of this rank's tokens, as [tokens, hidden], in `out` if given.

        `prepared` is what `prepare` returned. The errors are those of `MoeBuffer.combine`.

        For "batched" rows it applies the weights. Otherwise the experts have, unless they give a
        result for each of `topk_idx`, with zeros for other ranks' experts.
        """
        if not isinstance(prepared, Prepared) or not hasattr(expert_output, "ndim"):
            kinds = f"{type(expert_output).__name__} and a {type(prepared).__name__}"
            raise InvalidArgumentError(
                f"finalize takes a tensor and what prepare returned, not a {kinds}"
            )
        if self.layout == "batched":
            weights = None if prepared._weighted else "dispatched"
            return self.buffer.combine(expert_output, prepared.handle, weights, out=out)
        if prepared.topk_idx is not None and expert_output.ndim > prepared.x.ndim:
            shapes = list(expert_output.shape), list(prepared.topk_idx.shape)
            if shapes[0][:-1] != shapes[1]:
                raise InvalidArgumentError(
                    f"expert_output has shape {shapes[0]}, but its topk_idx has {shapes[1]}"
                )
            terms = expert_output.float()
            if not prepared._weighted:
                terms = terms * prepared.topk_weights[..., None]
            expert_output = terms.sum(-2).to(expert_output.dtype)
        return self.buffer.combine(expert_output, prepared.handle, out=out)

    def connect_ranks(self, ranks: Sequence[int]) -> None:
        """For "nixl_ep": lets `ranks` in. The errors are those of `MoeBuffer.change_members`.

        Every member calls it between two steps, while those ranks call `make_prepare_finalize`.
        """
        self.buffer.change_members(add=ranks)
        self._follow_members()

    def disconnect_ranks(self, ranks: Sequence[int]) -> None:
        """Removes `ranks`. Every member calls it, those too, which can then only close."""
        self.buffer.change_members(remove=ranks)
        self._follow_members()

    def _follow_members(self) -> None:
        """Deals the experts round the ranks up to the last member, in place, for graphs' sake."""
        if self.global_to_physical is None:
            return
        ranks, local = self.buffer.members.ranks[-1] + 1, self.buffer.local_experts
        if self.buffer.rank >= ranks:
            return
        places = round_robin_placement(len(local) * ranks, ranks)
        by_place = _inverse(places)
        self.local_experts = [by_place[at] for at in local]
        spare = [_NO_EXPERT] * (self.buffer.num_experts - len(places))
        tables: list[tuple[Any, list[int]]] = [
            (self.global_to_physical, places + spare),
            (self.physical_to_global, by_place + spare),
            (self.local_expert_global_ids, self.local_experts),
        ]
        for table, values in tables:
            table[:] = self._library.tensor(values, "int32", self.buffer.device)

    def close(self) -> None:
        """Leaves the buffer, as `MoeBuffer.close` does."""
        self.buffer.close()

    def _check_tensors(self, x: Any, topk_idx: Any, topk_weights: Any, extras: object) -> None:
        for name, tensor in (("x", x), ("topk_idx", topk_idx), ("topk_weights", topk_weights)):
            _frameworks.of(name, tensor)
        if topk_idx.dtype not in self._id_dtypes:
            raise InvalidArgumentError(f"topk_idx is {topk_idx.dtype}, not int32 or int64")
        if not isinstance(extras, (list, tuple)):
            raise InvalidArgumentError("extras is not a list of tensors")
        # The buffer may see the ids and weights only as extras, or the weights not at all.
        shapes = [list(tensor.shape) for tensor in (x, topk_idx, topk_weights)]
        if shapes[1] != shapes[2] or shapes[0][:-1] != shapes[1][:-1]:
            raise InvalidArgumentError(f"x, topk_idx and topk_weights have the shapes {shapes}")
        if self._kind.ids == "original" and shapes[0][0] > self._max_tokens:
            raise InvalidArgumentError(
                f"x has {shapes[0][0]} tokens, above max_tokens {self._max_tokens}"
            )

    def _check_options(self, topk_idx: Any, counts: object, weighs: bool, defers: bool) -> None:
        if weighs and (self.backend == "mori" or topk_idx.shape[-1] != 1):
            needs = "is not for mori" if self.backend == "mori" else "needs a top-k of 1"
            raise InvalidArgumentError(f"apply_router_weight_on_input {needs}")
        if defers and self.layout == "batched":
            raise InvalidArgumentError(f"{self.backend} takes no defer_input_quant")
        if counts is not None and not self._kind.gathers:
            raise InvalidArgumentError(f"{self.backend} takes no counts")

    def _sum_counts(self, counts: object, tokens: int) -> int:
        numbers, rank = token_counts(counts, self.buffer.world_size), self.buffer.rank
        if numbers[rank] != tokens:
            raise InvalidArgumentError(
                f"counts {numbers} gives rank {rank} {numbers[rank]} tokens, but x has {tokens}"
            )
        return sum(numbers)

    def _shape_scales(self, scales: Any, sent: Quantisation) -> Any:
        if sent != "mxfp8":
            return scales
        packs = self.backend == "deepep_v2"
        width = -(-self.scale_bytes // 4) * 4 if packs else self.scale_bytes
        if width > scales.shape[-1]:
            padded = scales.new_zeros([*scales.shape[:-1], width])
            padded[..., : scales.shape[-1]] = scales
            scales = padded
        return scales.view(self._library.dtype("int32")) if packs else scales


def _inverse(places: list[int]) -> list[int]:
    return sorted(range(len(places)), key=places.__getitem__)


def _elastic_options(ranks: int, max_ranks: int | None, experts: int) -> dict[str, Any]:
    """Every rank that comes has as many experts as those that are there."""
    most = ranks if max_ranks is None else integer("max_ranks", max_ranks)
    if most < ranks or experts % ranks != 0:
        raise InvalidArgumentError(
            f"nixl_ep needs the group's {ranks} ranks to divide its {experts} experts, and to be "
            f"no more than max_ranks, {most}"
        )
    sizes = {"world_size": most, "num_experts": experts // ranks * most}
    return sizes | {"first_ranks": range(ranks), "mask_lost": True}


def make_prepare_finalize(
    parallel: ParallelConfig,
    layer: LayerConfig,
    quant: QuantConfig | None = None,
    *,
    framework: FrameworkName | None = None,
) -> PrepareFinalize:
    """Joins a buffer that acts as one of vLLM's all-to-all backends. All ranks call it together.

    The errors are those of `Client.all_reduce_buffer`.

    Args:
        parallel: The backend and the process group.
        layer: The layer's sizes.
        quant: How the experts want their input. By default, unquantised.
        framework: "torch" or "paddle". By default, the group's.
    """
    return PrepareFinalize(parallel, layer, quant or QuantConfig(), framework)
