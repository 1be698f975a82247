"""The MoE benchmark's cases, and what runs them."""

import ctypes
import dataclasses

import torch
import torch.distributed as dist

from gpu_contenders import check, shared_bytes, stream

RANKS, HIDDEN, EXPERTS, TOP_K, SMS = 8, 7168, 256, 8, 16
MAX_TOKENS = 4096
FP8_BYTES, BF16_BYTES = HIDDEN + HIDDEN // 32, 2 * HIDDEN


@dataclasses.dataclass(frozen=True)
class Case:
    contender: str
    layout: str
    tokens: int
    input: str = "fp8"
    tensors: str = "arena"
    routing: str = "uniform"


def cases():
    for tokens in (4096, 128):
        for given in ("fp8", "bf16"):
            yield from (
                Case("inline", "flat", tokens, given, place) for place in ("arena", "ordinary")
            )
        yield Case("inline", "flat", tokens, routing="skewed")
        yield Case("inline", "grouped", tokens, tensors="ordinary")
        yield from (
            Case("daemon", "flat", tokens, tensors=place) for place in ("arena", "ordinary")
        )
    for tokens in (1, 16, 128):
        yield from (
            Case("inline", "batched", tokens, given, "ordinary") for given in ("fp8", "bf16")
        )
    yield Case("inline", "batched", 128, tensors="ordinary", routing="skewed")
    yield Case("daemon", "batched", 128)
    for tokens in (1, 16, 32, 64, 128, 4096):
        yield from (Case(contender, "rank_major", tokens) for contender in ("inline", "FlashInfer"))


class Tokens:
    """Small whole numbers, which every format holds and whose sums are exact."""

    def __init__(self, case):
        torch.manual_seed(dist.get_rank())
        # Skewed: expert e is 1 / (e + 1) as popular as the first, in a shuffled order.
        order = torch.randperm(EXPERTS, generator=torch.Generator().manual_seed(0)).cuda()
        popularity = 1 / (order + 1) if case.routing == "skewed" else torch.ones_like(order).float()
        self.ids = torch.multinomial(popularity.expand(case.tokens, -1), TOP_K).int()
        self.weights = torch.ones(case.tokens, TOP_K, device="cuda")
        self.scales = torch.ones(case.tokens, HIDDEN // 128, device="cuda")
        dtype = torch.float8_e4m3fn if case.input == "fp8" else torch.bfloat16
        self.x = torch.empty(case.tokens, HIDDEN, dtype=dtype, device="cuda")
        self.out = torch.empty(case.tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
        owners = self.ids // (EXPERTS // RANKS)
        self.in_rank = (owners[..., None] == torch.arange(RANKS, device="cuda")).any(1)
        self.expanded = case.layout in ("batched", "grouped")
        self.refill()

    def refill(self):
        self.x.copy_(torch.randint(-4, 5, self.x.shape, device="cuda"))

    def is_right(self):
        copies = TOP_K if self.expanded else self.in_rank.sum(1, keepdim=True)
        return torch.equal(self.out.float(), self.x.float() * copies)

    def rows(self):
        return self.ids.numel() if self.expanded else int(self.in_rank.sum())

    def crossings(self):
        return int(self.in_rank.sum() - self.in_rank[:, dist.get_rank()].sum())


def decode(codes, scales, out):
    """In pieces, since eight ranks share the GPU's memory."""
    pieces = (tensor.flatten(0, -2).split(4096) for tensor in (codes, scales, out))
    for some_codes, some_scales, some_out in zip(*pieces, strict=True):
        values = some_codes.unflatten(1, (-1, 128)).float() * some_scales[..., None]
        some_out.copy_(values.round_().flatten(1))


class Commd:
    spinning_kernel = None

    def __init__(self, ep, case, tokens):
        self.ep, self.tokens = ep, tokens
        arena = case.tensors == "arena"
        if arena and ep.launch == "daemon":
            for name in ("x", "scales", "ids", "weights", "out"):
                tensor = getattr(tokens, name)
                setattr(tokens, name, ep.empty(tensor.shape, tensor.dtype).copy_(tensor))
        self.options = {"layout": case.layout, "max_tokens": case.tokens, "sm_budget": SMS}
        self.options |= (
            {"scales": tokens.scales} if case.input == "fp8" else {"quantise": "fp8_block"}
        )
        if case.layout == "grouped":
            self.options["rows"] = case.tokens * TOP_K * 3 // 2
        self.got = None
        self.got = self.dispatch(False, arena=arena)
        shape = self.got.x.shape
        self.results = ep.empty(shape) if arena else tokens.out.new_empty(shape)

    def dispatch(self, pdl, **options):
        t = self.tokens
        return self.ep.dispatch(
            t.x, t.ids, t.weights, out=self.got, pdl=pdl, **self.options, **options
        )

    def run_experts(self):
        decode(self.got.x, self.got.scales, self.results)

    def combine(self, pdl):
        weights = "dispatched" if self.tokens.expanded else None
        self.ep.combine(
            self.results, self.got.handle, weights, out=self.tokens.out, sm_budget=SMS, pdl=pdl
        )


class Exchange(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_int * 6),
        ("payload_bytes", ctypes.c_int * 4),
        ("payloads", ctypes.c_void_p * 4),
        ("shared", ctypes.POINTER(ctypes.c_void_p) * 6),
        ("scratch", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
    )


class FlashInferWorkspace:
    WIDTHS = (HIDDEN, HIDDEN // 32, 4 * TOP_K, 4 * TOP_K)

    def __init__(self, library):
        self.library = library
        sizes = [RANKS * MAX_TOKENS * width for width in (*self.WIDTHS, BF16_BYTES)]
        self.regions = [shared_bytes(size) for size in (*sizes, 4096)]
        self.tables = [(ctypes.c_void_p * RANKS)(*addresses) for _, addresses in self.regions]
        self.scratch = torch.zeros(256 + 2 * MAX_TOKENS * TOP_K, dtype=torch.int32, device="cuda")


class FlashInfer:
    # It has a block for each token, and every one of them waits for the peers.
    spinning_kernel = "moeA2ACombineKernel"

    def __init__(self, workspace, case, t):
        self.library, self.regions, self.rows = (
            workspace.library,
            workspace.regions,
            RANKS * case.tokens,
        )
        self.exchange = Exchange(
            (dist.get_rank(), RANKS, case.tokens, EXPERTS, TOP_K, HIDDEN),
            workspace.WIDTHS,
            tuple(tensor.data_ptr() for tensor in (t.x, t.scales, t.ids, t.weights)),
            tuple(workspace.tables),
            workspace.scratch.data_ptr(),
            t.out.data_ptr(),
        )

    def view(self, region, dtype, width):
        return self.regions[region][0].view(dtype)[: self.rows * width].view(self.rows, width)

    def dispatch(self, pdl):
        check(
            self.library.flashinfer_dispatch(
                ctypes.byref(self.exchange), ctypes.c_bool(pdl), stream()
            )
        )

    def run_experts(self):
        codes, scales = (
            self.view(0, torch.float8_e4m3fn, HIDDEN),
            self.view(1, torch.float32, HIDDEN // 128),
        )
        decode(codes, scales, self.view(4, torch.bfloat16, HIDDEN))

    def combine(self, pdl):
        check(
            self.library.flashinfer_combine(
                ctypes.byref(self.exchange), ctypes.c_bool(pdl), stream()
            )
        )
