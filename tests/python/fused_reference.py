"""What the fused all-reduces should give, worked out plainly on the CPU."""

import dataclasses

import commd
from moe_reference import as_bytes, assert_same, e2m1, e4m3
from worker import EPS, assert_identical, rank_order_sum, torch


def times(tensor, scale):
    return (tensor.float() * torch.tensor(scale)).to(tensor.dtype)


def finalize(x):
    rows = x.rows.flatten(0, -2)
    if x.row_map is None:
        row_map = torch.arange(len(rows)).view(x.rows.shape[:2]).T
        weights = None if x.weights is None else x.weights.T
    else:
        row_map, weights = x.row_map.long(), x.weights
    total = torch.zeros(len(row_map), rows.shape[-1])
    for k, named in enumerate(row_map.T):
        term = rows[named].float() * (1 if weights is None else weights[:, k, None].float())
        total = torch.where(named[:, None] >= 0, total + term, total)
    routed = times(total.to(rows.dtype), x.scale)
    return routed if x.shared is None else rank_order_sum([routed, x.shared])


def assert_is_norm(actual, rows, weight, bias):
    """Within the rounding of the dtype, and a few steps of float32."""
    wide = rows.double()
    wide = wide / (wide.square().mean(-1, keepdim=True) + EPS).sqrt()
    if weight is not None:
        wide = wide * (weight.float() + bias).double()
    kind = torch.finfo(rows.dtype)
    rtol, atol = kind.eps / 2 + 1e-6, kind.smallest_normal * kind.eps
    torch.testing.assert_close(actual.cpu().double(), wide, rtol=rtol, atol=atol)


def quantise(y, how):
    """The codes, and the scales row by row."""
    y = y.float()
    one, most = torch.ones(1), torch.tensor([448.0])
    factor = one if how.factor is None else how.factor.reshape(1)
    if how.format == "fp8_static":
        return e4m3(y * (one / factor)), None
    if how.format == "fp8_token":
        scale = torch.maximum(y.abs().amax(-1, keepdim=True) / most, 2**-9 / most)
        return e4m3(y / scale), scale
    size = 16 if how.format == "nvfp4" else how.group_size or 128
    groups = y.unflatten(-1, (y.shape[-1] // size, size))
    largest = groups.abs().amax(-1, keepdim=True)
    if how.format == "fp8_group":
        exponent = (largest / most).clamp(min=1e-10).double().log2().ceil()
        codes = e4m3(groups / (2**exponent).float())
        return codes.flatten(1), (exponent + 127).to(torch.uint8).flatten(1)
    scale = e4m3(factor * (largest * (one / 6)))
    multiplier = torch.where(scale.float() == 0, 0, factor / scale.float())
    return e2m1((groups * multiplier).flatten(1)), scale.view(torch.uint8).flatten(1)


def lay_out(scales, layout):
    """As the caller sees them, padded with zeros."""
    if layout == "linear":
        return scales
    tokens, groups = scales.shape
    words = -(-groups // 4)
    m, k = torch.meshgrid(torch.arange(tokens), torch.arange(groups), indexing="ij")
    tile = {"128x4": 128, "8x4": 8, "packed": 1}[layout]
    offsets = {
        "128x4": 512 * (m // 128 * words + k // 4) + 16 * (m % 32) + 4 * (m % 128 // 32) + k % 4,
        "8x4": 32 * (m // 8 * words + k // 4) + 4 * (m % 8) + k % 4,
        "packed": 4 * m * words + k,  # The strides of its view do the rest.
    }[layout]
    padded = torch.zeros(-(-tokens // tile) * tile, 4 * words, dtype=torch.uint8)
    padded.view(-1)[offsets] = scales
    return padded.view(torch.int32) if layout == "packed" else padded


def assert_is_quantised(actual, y, how):
    codes, scales = quantise(y.cpu(), how)
    assert_same(actual.codes, codes)
    if scales is None:
        assert actual.scales is None
        return
    default = {"fp8_group": "packed", "nvfp4": "128x4"}.get(how.format, "linear")
    assert_same(actual.scales, lay_out(scales, how.layout or default))


@dataclasses.dataclass
class Fused:
    """One call. A list of tokens makes it a gather, in which ranks take its items in turn."""

    tokens: int | list = 3
    hidden: int = 256
    sandwich: bool = False
    residual: bool = True
    post_norm: bool = False
    scales: tuple | None = None
    next_norm: bool = True
    weights: str | None = "same"  # Or "wide".
    bias: float = 0.0
    experts: str | None = None  # Or "mapped" or "dense".
    top_k: int = 4
    expert_weights: str | None = "wide"
    shared: bool = False
    quantise: commd.Quantise | None = None
    options: dict = dataclasses.field(default_factory=dict)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def on(self, worker, tp, place=None):
        return Trial(self, worker, tp, place or (lambda tensor: tensor.to(worker.device)))


class Trial:
    """Seeded operands for every rank. `place` makes this rank's tensor of a CPU one."""

    def __init__(self, call, worker, tp, place):
        self.call, self.tp, self.place = call, tp, place
        self.dtype = getattr(torch, tp.dtype)
        self.random = torch.Generator().manual_seed(next(worker.seeds))
        self.gathers = isinstance(call.tokens, list)
        cycle = call.tokens if self.gathers else [call.tokens]
        self.counts = [cycle[rank % len(cycle)] for rank in range(worker.world_size)]
        inputs = [self.draw_input(count) for count in self.counts]
        terms = [finalize(x) if call.experts else x for x in inputs]
        self.total = torch.cat(terms) if self.gathers else worker.total(terms)
        self.residual = self.draw(*self.total.shape) if call.residual else None
        self.weights = [self.draw_weights(call.weights, call.hidden) for _ in range(2)]
        self.x = self.placed(inputs[worker.rank])
        self.operands = self.placed((self.residual, *self.weights, call.quantise))

    def draw(self, *shape):
        return torch.randn(shape, generator=self.random).to(self.dtype)

    def draw_weights(self, kind, *shape):
        weights = torch.randn(shape, generator=self.random)
        return {None: None, "wide": weights, "same": weights.to(self.dtype)}[kind]

    def draw_input(self, tokens):
        call = self.call
        if not call.experts:
            return self.draw(tokens, call.hidden)
        shared = self.draw(tokens, call.hidden) if call.shared else None
        if call.experts == "dense":
            weights = self.draw_weights(call.expert_weights, call.top_k, tokens)
            return commd.ExpertRows(
                self.draw(call.top_k, tokens, call.hidden), None, weights, shared
            )
        row_map = torch.randint(-3, 9, (tokens, call.top_k), generator=self.random).clamp(min=-1)
        row_map[1::5] = -1
        weights = self.draw_weights(call.expert_weights, tokens, call.top_k)
        if weights is not None:
            weights[row_map < 0] = torch.nan
        return commd.ExpertRows(self.draw(9, call.hidden), row_map.int(), weights, shared, 2.3)

    def placed(self, value):
        if isinstance(value, tuple):
            items = [self.placed(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else items
        return self.place(value) if torch.is_tensor(value) else value

    def sandwich(self, residual, **stages):
        stages |= {"weight_bias": self.call.bias} | self.call.options
        if self.gathers:
            return self.tp.all_gather_sandwich(self.x, residual, self.counts, **stages)
        return self.tp.all_reduce_sandwich(self.x, residual, **stages)

    def run(self, **outputs):
        call = self.call
        residual, post_weight, weight, how = self.operands
        if not call.sandwich:
            options = {"weight_bias": call.bias, "quantise": how} | outputs | call.options
            return self.tp.all_reduce_rmsnorm(self.x, residual, weight, EPS, **options)
        return self.sandwich(
            residual,
            post_norm=commd.Norm(post_weight, EPS) if call.post_norm else None,
            scales=call.scales,
            next_norm=commd.Norm(weight, EPS) if call.next_norm else None,
            quantise=how,
            **outputs,
        )

    def junk(self, like):
        if like is None:
            return None
        if like.is_contiguous():
            raw = torch.full_like(as_bytes(like), 0x5A)
            return self.place(raw.view(like.dtype).view(like.shape)) if raw.numel() else like
        return torch.empty_strided(
            like.shape, like.stride(), dtype=like.dtype, device=like.device
        ).fill_(0x5A5A5A5A)

    def check(self):
        """Each stage is checked from the one before, since a norm may round either way."""
        call = self.call
        first, hidden = self.run()
        out = self.junk(hidden) if call.next_norm else None
        if call.quantise:
            out = commd.Quantised(self.junk(first.codes), self.junk(first.scales), out)
        second, hidden = self.run(out=out, residual_out=self.junk(hidden))

        x, residual = self.total, self.residual
        if call.post_norm:
            posted = self.sandwich(None, post_norm=commd.Norm(self.operands[1], EPS))[1].cpu()
            assert_is_norm(posted, x, self.weights[0], call.bias)
            x = posted
        if call.scales:
            x = times(x, call.scales[0])
            residual = None if residual is None else times(residual, call.scales[1])
        assert_identical(hidden, x if residual is None else rank_order_sum([x, residual]))
        if not call.next_norm:
            assert first is None
            return
        normed = second.unquantised if call.quantise else second
        assert_is_norm(normed, hidden.cpu(), self.weights[1], call.bias)
        if not call.quantise:
            assert_same(first, normed.cpu())
            return
        assert first.unquantised is None
        for result in (first, second):
            assert_is_quantised(result, normed, call.quantise)
