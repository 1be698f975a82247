"""The MoE benchmark's cases, and what runs them."""

import ctypes
import dataclasses

import torch
import torch.distributed as dist

from commd.compat import deep_ep
from gpu_contenders import check, shared_bytes, stream

RANKS, HIDDEN, EXPERTS, TOP_K = 8, 7168, 256, 8
MAX_TOKENS = 4096
# FlashInfer as its kernels are at their fastest, and as its Python class runs them.
PEERS = ("FlashInfer", "FlashInfer, marked")
SHRINKING = "DeepEP drop-in, enable_shrink"


@dataclasses.dataclass(frozen=True)
class Case:
    contender: str
    layout: str
    tokens: int
    input: str = "fp8"
    tensors: str = "arena"
    routing: str = "uniform"
    ranks: int = RANKS
    hidden: int = HIDDEN
    experts: int = EXPERTS
    sms: int = 0
    """commd's sm_budget. Its default on a shared GPU is half of a rank's SMs."""

    @property
    def scales(self):
        return -(-self.hidden // 128)

    @property
    def fp8_bytes(self):
        return self.hidden + 4 * self.scales


def cases():
    for tokens in (1, 4, 16, 32, 128, 4096):
        yield from (Case(name, "rank_major", tokens) for name in ("inline", *PEERS))
        yield Case("inline", "rank_major", tokens, sms=16)
    for tokens in (1, 4, 16, 32, 128):
        for sms in (0, 16):
            yield Case("inline", "flat", tokens, tensors="ordinary", sms=sms)
        yield from (
            Case("DeepEP drop-in", "batched", tokens, "bf16", t) for t in ("arena", "ordinary")
        )
    yield from (Case(SHRINKING, "batched", tokens, "bf16", "ordinary") for tokens in (1, 16))
    yield Case("inline", "batched", 128, "bf16", sms=16)
    yield Case("daemon", "batched", 128, sms=16)
    for place in ("arena", "ordinary"):
        yield from (
            Case(name, "flat", 4096, tensors=place, sms=16) for name in ("inline", "daemon")
        )
    yield Case("inline", "flat", 4096, "bf16", sms=16)
    yield Case("inline", "grouped", 4096, tensors="ordinary", sms=16)
    others = [{"hidden": 2048}, {"hidden": 2880}, {"experts": 32}, {"experts": 896}]
    for other in (*others, {"routing": "skewed"}, {"ranks": 4}, {"ranks": 2}):
        for tokens in (1, 16):
            yield from (Case(name, "rank_major", tokens, **other) for name in ("inline", *PEERS))


class Tokens:
    """Small whole numbers, which every format holds and whose sums are exact."""

    def __init__(self, case):
        torch.manual_seed(dist.get_rank())
        # Skewed: expert e is 1 / (e + 1) as popular as the first, in a shuffled order.
        order = torch.randperm(case.experts, generator=torch.Generator().manual_seed(0)).cuda()
        popularity = 1 / (order + 1) if case.routing == "skewed" else torch.ones_like(order).float()
        self.ids = torch.multinomial(popularity.expand(case.tokens, -1), TOP_K).int()
        self.weights = torch.ones(case.tokens, TOP_K, device="cuda")
        self.scales = torch.ones(case.tokens, case.scales, device="cuda")
        dtype = torch.float8_e4m3fn if case.input == "fp8" else torch.bfloat16
        self.x = torch.empty(case.tokens, case.hidden, dtype=dtype, device="cuda")
        self.out = torch.empty(case.tokens, case.hidden, dtype=torch.bfloat16, device="cuda")
        owners = self.ids // (case.experts // case.ranks)
        self.in_rank = (owners[..., None] == torch.arange(case.ranks, device="cuda")).any(1)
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
    """In pieces, since all ranks share the GPU's memory."""
    pieces = (tensor.flatten(0, -2).split(4096) for tensor in (codes, scales, out))
    for some_codes, some_scales, some_out in zip(*pieces, strict=True):
        scaled = some_codes.float() * some_scales.repeat_interleave(128, 1)[:, : codes.shape[-1]]
        some_out.copy_(scaled.round_())


class Commd:
    spinning_kernel = None

    def __init__(self, ep, case, tokens):
        self.ep, self.tokens, self.sms = ep, tokens, case.sms
        if ep.num_experts != case.experts:
            ep.resize(num_experts=case.experts)
        arena = case.tensors == "arena"
        if arena and ep.launch == "daemon":
            for name in ("x", "scales", "ids", "weights", "out"):
                tensor = getattr(tokens, name)
                setattr(tokens, name, ep.empty(tensor.shape, tensor.dtype).copy_(tensor))
        self.options = {"layout": case.layout, "max_tokens": case.tokens, "sm_budget": case.sms}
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
            self.results, self.got.handle, weights, out=self.tokens.out, sm_budget=self.sms, pdl=pdl
        )


class LowLatency:
    """With "arena" tensors, the experts write to the buffer that the drop-in offers. With
    "ordinary" ones it is called as vLLM calls it, and so both calls have a hook."""

    spinning_kernel = None

    def __init__(self, case, tokens):
        self.case, self.tokens = case, tokens
        self.hooks = case.tensors == "ordinary"
        self.buffer = deep_ep.Buffer(
            dist.group.WORLD, low_latency_mode=True, enable_shrink=case.contender == SHRINKING
        )
        self.dispatch(True)
        self.results = self.buffer.get_next_low_latency_combine_buffer(self.handle)
        if case.tensors == "ordinary":
            self.results = torch.empty_like(self.results)

    def dispatch(self, _pdl):
        self.got = None
        t, case = self.tokens, self.case
        self.got, _, self.handle, _, hook = self.buffer.low_latency_dispatch(
            t.x, t.ids, case.tokens, case.experts, return_recv_hook=self.hooks
        )
        if hook:
            hook()

    def run_experts(self):
        decode(*self.got, self.results)

    def combine(self, _pdl):
        t = self.tokens
        *_, hook = self.buffer.low_latency_combine(
            self.results, t.ids, t.weights, self.handle, return_recv_hook=self.hooks, out=t.out
        )
        if hook:
            hook()


class Exchange(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_int * 6),
        ("payload_bytes", ctypes.c_int * 4),
        ("payloads", ctypes.c_void_p * 4),
        ("shared", ctypes.POINTER(ctypes.c_void_p) * 6),
        ("scratch", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
    )


def payload_bytes(case):
    return case.hidden, 4 * case.scales, 4 * TOP_K, 4 * TOP_K


class FlashInferWorkspace:
    def __init__(self, library, ranks):
        self.library = library
        widths = (*payload_bytes(Case("", "", 0)), 2 * HIDDEN)
        sizes = [ranks * MAX_TOKENS * width for width in widths]
        self.regions = [shared_bytes(size) for size in (*sizes, 4096)]
        self.tables = [(ctypes.c_void_p * ranks)(*addresses) for _, addresses in self.regions]
        self.scratch = torch.zeros(256 + 2 * MAX_TOKENS * TOP_K, dtype=torch.int32, device="cuda")


class FlashInfer:
    # It has a block for each token, and every one of them waits for the peers.
    spinning_kernel = "moeA2ACombineKernel"

    def __init__(self, workspace, case, t):
        self.library, self.regions, self.case = workspace.library, workspace.regions, case
        self.exchange = Exchange(
            (dist.get_rank(), case.ranks, case.tokens, case.experts, TOP_K, case.hidden),
            payload_bytes(case),
            tuple(tensor.data_ptr() for tensor in (t.x, t.scales, t.ids, t.weights)),
            tuple(workspace.tables),
            workspace.scratch.data_ptr(),
            t.out.data_ptr(),
        )

    def view(self, region, dtype, width):
        rows = self.case.ranks * self.case.tokens
        return self.regions[region][0].view(dtype)[: rows * width].view(rows, width)

    def dispatch(self, pdl):
        check(
            self.library.flashinfer_dispatch(
                ctypes.byref(self.exchange),
                ctypes.c_bool(pdl),
                ctypes.c_bool(self.case.contender == PEERS[1]),
                stream(),
            )
        )

    def run_experts(self):
        codes, scales = (
            self.view(0, torch.float8_e4m3fn, self.case.hidden),
            self.view(1, torch.float32, self.case.scales),
        )
        decode(codes, scales, self.view(4, torch.bfloat16, self.case.hidden))

    def combine(self, pdl):
        check(
            self.library.flashinfer_combine(
                ctypes.byref(self.exchange), ctypes.c_bool(pdl), stream()
            )
        )
