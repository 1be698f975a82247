"""What dispatch and combine should give, worked out plainly on the CPU."""

import math

import pytest

torch = pytest.importorskip("torch")

LAYOUTS = ("flat", "batched", "grouped", "rank_major")
EXPANDED = ("batched", "grouped")


def as_bytes(tensor):
    tensor = tensor.cpu().contiguous()
    return (
        tensor.flatten()
        .view(torch.uint8)
        .reshape(*tensor.shape[:-1], tensor.shape[-1] * tensor.itemsize)
    )


def assert_same(actual, expected):
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    assert actual.dtype == expected.dtype, (actual.dtype, expected.dtype)
    if expected.numel() > 0:
        wrong = (as_bytes(actual) != as_bytes(expected)).nonzero()
        assert len(wrong) == 0, f"{len(wrong)} bytes differ, first at {wrong[0].tolist()}"


class Traffic:
    """Every rank's tokens for one call. Ranks that ask in the same order get the same."""

    def __init__(
        self,
        worker,
        ep,
        tokens,
        hidden=None,
        top_k=None,
        dtype=torch.bfloat16,
        routing="distinct",
        ids=torch.int64,
    ):
        self.worker, self.ep, self.rank, self.ranks = worker, ep, worker.rank, worker.world_size
        self.experts, self.top_k = ep.num_experts, top_k or ep.top_k
        self.hidden, self.dtype = hidden or ep.hidden, dtype
        self.random = torch.Generator().manual_seed(next(worker.seeds))
        counts = tokens if isinstance(tokens, list) else [tokens]
        self.tokens = [counts[rank % len(counts)] for rank in range(self.ranks)]
        self.all_x = self.draw(self.hidden, dtype)
        self.all_weights = self.draw(self.top_k, torch.float32)
        self.all_ids = [self.route(count, routing).to(ids) for count in self.tokens]
        self.x, self.ids, self.weights = map(self.own, (self.all_x, self.all_ids, self.all_weights))
        sizes = [len(range(rank, self.experts, self.ranks)) for rank in range(self.ranks)]
        self.owned = [
            range(sum(sizes[:rank]), sum(sizes[: rank + 1])) for rank in range(self.ranks)
        ]

    def draw(self, width, dtype):
        return [
            (torch.randn(count, width, generator=self.random) * 9).to(dtype)
            for count in self.tokens
        ]

    def own(self, tensors):
        return tensors[self.rank].to(self.worker.device)

    def route(self, count, routing):
        if routing == "one_expert":
            return torch.full((count, self.top_k), self.experts - 1)
        if routing == "distinct":
            return torch.rand(count, self.experts, generator=self.random).topk(self.top_k).indices
        ids = torch.randint(self.experts, (count, self.top_k), generator=self.random)
        ids[::3, -1] = ids[::3, 0]
        ids[torch.rand(ids.shape, generator=self.random) < 0.2] = -1
        ids[1::7] = -1
        return ids

    def dispatch(self, **options):
        return self.ep.dispatch(self.x, self.ids, self.weights, **options)

    def runs(self, rank, layout):
        """Each run of rows on `rank`, as the (source, token, choices) of each row."""
        groups = (
            [[expert] for expert in self.owned[rank]] if layout in EXPANDED else [self.owned[rank]]
        )
        place = {expert: index for index, group in enumerate(groups) for expert in group}
        runs = [[] for _ in range(self.ranks if layout == "rank_major" else len(groups))]
        for source, ids in enumerate(self.all_ids):
            for token, chosen in enumerate(ids.tolist()):
                for index in {place[expert] for expert in chosen if expert in place}:
                    choices = [k for k, expert in enumerate(chosen) if place.get(expert) == index]
                    runs[source if layout == "rank_major" else index].append(
                        (source, token, choices)
                    )
        return runs

    def rows(self, rank, handle, alignment=1):
        """From each row in use on `rank` to what it holds."""
        apart = {"batched": self.ranks * handle.max_tokens, "rank_major": handle.max_tokens}
        rows, start = {}, 0
        for run in self.runs(rank, handle.layout):
            rows |= dict(enumerate(run, start))
            start += apart.get(handle.layout, math.ceil(len(run) / alignment) * alignment)
        return rows

    def check_plane(self, got, received, sent, alignment=1):
        rows = self.rows(self.rank, got.handle, alignment)
        leading = 2 if got.handle.layout in ("batched", "rank_major") else 1
        assert (received.dtype, received.shape[leading:]) == (sent[0].dtype, sent[0].shape[1:])
        if rows:
            actual = received.flatten(0, leading - 1)[list(rows)]
            assert_same(
                actual, torch.stack([sent[source][token] for source, token, _ in rows.values()])
            )

    def check_counts(self, counts, layout, alignment=1, max_tokens=None):
        experts = [len(run) for run in self.runs(self.rank, "grouped")]
        padded = [math.ceil(count / alignment) * alignment for count in experts]
        steps = [self.ranks * max_tokens] * len(experts) if layout == "batched" else padded
        ranks = [len(run) for run in self.runs(self.rank, "rank_major")]
        assert counts.expert_rows.tolist() == experts
        assert counts.expert_offsets.tolist() == [sum(steps[:i]) for i in range(len(steps) + 1)]
        assert counts.rank_rows.tolist() == ranks
        assert counts.rows.tolist() == [sum(padded if layout in EXPANDED else ranks)]

    def check_dispatch(self, got, alignment=1):
        layout, first = got.handle.layout, self.owned[self.rank].start
        self.check_plane(got, got.x, self.all_x, alignment)
        self.check_counts(got.handle, layout, alignment, got.handle.max_tokens)
        count = math.prod(got.x.shape[:-1])
        ids = torch.full((count, self.top_k), -1, dtype=self.ids.dtype)
        weights = torch.zeros(count, 1 if layout in EXPANDED else self.top_k)
        sources = torch.full((count,), -1, dtype=torch.int32)
        for row, (source, token, choices) in self.rows(self.rank, got.handle, alignment).items():
            chosen, given = self.all_ids[source][token], self.all_weights[source][token]
            sources[row] = source * got.handle.max_tokens + token
            if layout in EXPANDED:
                weights[row] = sum(given[choices])
            elif layout == "flat":
                ids[row, choices], weights[row, choices] = chosen[choices] - first, given[choices]
            else:
                ids[row], weights[row] = chosen, given
        assert_same(got.topk_weights.reshape(weights.shape), weights)
        if layout not in EXPANDED:
            assert_same(got.topk_idx.reshape(ids.shape), ids)
        if got.sources is not None:
            assert_same(got.sources.flatten(), sources)

    def factor(self, rank, row):
        """What the experts multiply a row by. It tells the rows of one token apart."""
        return 1 + rank / 4 + row % 5 / 8

    def run_experts(self, got, out=None):
        rows = torch.arange(math.prod(got.x.shape[:-1]), device=self.worker.device)
        result = (got.x.float() * self.factor(self.rank, rows).reshape(*got.x.shape[:-1], 1)).to(
            self.dtype
        )
        return result if out is None else out.copy_(result)

    def check_combine(self, combined, handle, weights=None, biases=(), alignment=1):
        x = self.all_x[self.rank].float()
        terms = [[bias[token].float().cpu() for bias in biases] for token in range(len(x))]
        for island in self.worker.islands():
            shares = [{} for _ in x]
            for rank in island:
                for row, (source, token, choices) in self.rows(rank, handle, alignment).items():
                    if source == self.rank:
                        result = (x[token] * self.factor(rank, row)).to(self.dtype).float()
                        for k in choices[: 1 if weights is None else None]:
                            weight = 1 if weights is None else weights[token, k]
                            shares[token][k] = result * weight
            for token, share in enumerate(shares):
                if share:
                    terms[token].append(
                        in_order([share[k] for k in sorted(share)]).to(self.dtype).float()
                    )
        expected = torch.zeros_like(x)
        for token, parts in enumerate(terms):
            expected[token] = in_order(parts) if parts else 0
        assert_same(combined, expected.to(self.dtype))

    def round_trip(self, **options):
        got = self.dispatch(sources=True, **options)
        alignment, budget = options.get("alignment", 1), options.get("sm_budget", 0)
        weighted = got.handle.layout in EXPANDED
        room = self.ep.empty(got.x.shape, self.dtype) if options.get("arena") else None
        combined = self.ep.combine(
            self.run_experts(got, room),
            got.handle,
            self.weights if weighted else None,
            sm_budget=budget,
        )
        self.worker.sync()
        self.ep.check()
        self.check_dispatch(got, alignment)
        self.check_combine(
            combined, got.handle, self.all_weights[self.rank] if weighted else None, (), alignment
        )
        return got


def in_order(terms):
    return sum(terms[1:], terms[0])


def e4m3(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn)


def over(numerator, denominator):
    """A true division, which PyTorch does not do for plain numbers."""
    return torch.div(
        *torch.broadcast_tensors(
            torch.as_tensor(numerator).float(), torch.as_tensor(denominator).float()
        )
    )


def e2m1(values):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    # The nudge gives ties to the even code.
    distances = (values.abs().double().clamp(max=6)[..., None] - magnitudes).abs() + torch.arange(
        8
    ) % 2 * 1e-12
    codes = (distances.argmin(-1) + 8 * values.signbit()).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def quantised(x, kind, factor=None):
    """The codes and the scales."""
    tokens, hidden = x.shape
    size = {"mxfp8": 32, "nvfp4": 16, "fp8_token": hidden, "fp8_tensor": hidden}.get(kind, 128)
    unit = 4 * size if kind == "fp8_block_ue8m0" else size
    padded = torch.nn.functional.pad(x.float(), (0, -hidden % unit))
    blocks = padded.reshape(tokens, padded.shape[1] // size, size)
    largest = blocks.abs().amax(-1, keepdim=True)
    if kind == "nvfp4":
        factor = 1 if factor is None else factor
        scales = e4m3(over(factor * largest, 6))
        multipliers = torch.where(scales.float() == 0, 0, over(factor, scales.float()))
        return e2m1(blocks * multipliers).flatten(1)[:, : (hidden + 1) // 2], scales[..., 0].view(
            torch.uint8
        )
    if kind == "fp8_tensor" and tokens > 0:
        largest = largest.max().expand_as(largest)
    if kind == "fp8_token" and factor is not None:
        largest = largest.clamp(max=factor)
    if kind in ("fp8_token", "fp8_tensor"):
        scales = over(largest, 448).clamp(min=1 / (448 * 512))
        if kind == "fp8_tensor" and factor is not None:
            scales = torch.full_like(scales, factor)
        multipliers = over(1, scales)
    elif kind == "fp8_block":
        largest = largest.clamp(min=1e-4)
        scales, multipliers = largest * over(1, 448), over(448, largest)
    else:
        exact = over(largest, 448) if kind == "mxfp8" else largest.clamp(min=1e-4) * over(1, 448)
        exponents = exact.double().log2().ceil().clamp(min=-127)
        multipliers = (2.0**-exponents).float()
        scales = (
            (2.0**exponents).float()
            if kind == "fp8_block_pow2"
            else (exponents + 127).to(torch.uint8)
        )
    scales = scales[..., 0].contiguous()
    if kind == "fp8_block_ue8m0":
        scales = scales.flatten().view(torch.int32).reshape(tokens, scales.shape[1] // 4)
    return e4m3(blocks * multipliers).flatten(1)[:, :hidden], scales


def quantised_by_expert(row, kind, factor):
    if kind == "fp8_by_expert":
        return e4m3(row.float() * (448 * factor))
    scaled = (row.float() * (127 * factor)).clamp(-127, 127).double()
    return (scaled.sign() * (scaled.abs() + 0.5).floor()).to(torch.int8)
