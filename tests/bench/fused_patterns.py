"""The patterns of the fused benchmark. Each has operands, contenders and a check of the result."""

import ctypes
import functools
import itertools
import struct

import torch
import torch.distributed as dist

import commd
from cell import EPS, Cell, Operands, relative_error, rms_norm
from gpu_contenders import MAX_BYTES, Variant, check, pointers, shared_bytes, stream

GROUP = 128  # commd's default.
TOP_K = 8


class Vllm:
    """Its input already lies in registered memory, as it does under graphs."""

    def __init__(self, library):
        self.library = library
        self.memory, inputs = shared_bytes(MAX_BYTES)
        self.scratch, signals = shared_bytes(library.vllm_signal_bytes() + MAX_BYTES)
        self.signals = (ctypes.c_void_p * len(signals))(*signals)
        self.rank_data = torch.tensor(inputs + [0] * (8 - len(inputs)), device="cuda")

    def variants(self, cell, o):
        for blocks in (16, 36):

            def step(blocks=blocks):
                group = [self.signals, *pointers(self.rank_data), dist.get_rank(), cell.ranks]
                call = [*pointers(o.input, o.out), o.out.numel(), blocks, stream()]
                check(self.library.vllm_all_reduce(*group, *call))

            yield Variant(f"{blocks} blocks", o, step, spinning_kernel="cross_device_reduce")


class Sglang:
    """Its pulls read the memory of `registered`, and the two-shot one overwrites it."""

    ALGORITHMS = ("one-shot push", "two-shot push", "one-shot pull", "two-shot pull")
    MOST_PUSHED_BYTES = 8 << 20  # It pushes no more on any GPU.

    def __init__(self, library, registered):
        self.library, ranks = library, dist.get_world_size()
        self.blocks = torch.cuda.get_device_properties(0).multi_processor_count // ranks
        self.shared = [
            shared_bytes(n) for n in (2 * ranks * self.MOST_PUSHED_BYTES, 128 * self.blocks)
        ]
        self.tables = [(ctypes.c_void_p * ranks)(*addresses) for _, addresses in self.shared]
        self.counters = torch.zeros(self.blocks, dtype=torch.int32, device="cuda")
        self.workspace = struct.pack(
            "4P2I",
            *map(ctypes.addressof, self.tables),
            registered.rank_data.data_ptr(),
            self.counters.data_ptr(),
            self.MOST_PUSHED_BYTES,
            dist.get_rank(),
        )

    def variants(self, cell, o):
        first = 0 if o.input.nbytes <= self.MOST_PUSHED_BYTES else 2
        # Idle warps release the next launch at once, so with PDL two grids of each rank must fit.
        modes = [(256, False), (1024, False), (256, True), (512, True)]
        for algorithm, (threads, pdl) in itertools.product(range(first, 4), modes):

            def step(algorithm=algorithm, threads=threads, pdl=pdl):
                call = [*pointers(o.input, o.out), o.input.nbytes // 16, algorithm]
                launch = [self.blocks, threads, ctypes.c_bool(pdl), stream()]
                check(self.library.sglang_all_reduce(self.workspace, cell.ranks, *call, *launch))

            yield Variant(
                f"{self.ALGORITHMS[algorithm]}, {threads} threads{', PDL' * pdl}", o, step
            )


class Norm:
    """`peers` has the library, the buffer, and the other libraries' workspaces."""

    def __init__(self, cell, peers):
        self.cell, self.peers, self.tp = cell, peers, peers.tp
        self.o = Operands.allocate(cell, "cuda")

    def contenders(self):
        return {"commd": [Variant("defaults", self.o, self.call)]}

    def prepare(self, contender):
        pass

    def call(self):
        self.o.run(self.tp)

    def load(self, problem):
        problem.load(self.o)

    def error(self, problem):
        return problem.error(self.o)


class Sum(Norm):
    def __init__(self, cell, peers):
        super().__init__(cell, peers)
        registered = peers.vllm.memory[: self.o.input.nbytes]
        self.registered = registered.view(torch.bfloat16).view(self.o.input.shape)
        self.o.input = self.registered
        self.in_arena, self.own_out = self.tp.empty(self.o.input.shape), self.o.out

    def prepare(self, contender):
        self.o.input = self.in_arena if contender == "commd, arena" else self.registered
        self.o.out = self.own_out
        if contender == "NCCL":
            self.o.input, self.o.out = self.peers.nccl.operands(self.registered)

    def contenders(self):
        nccl = {"NCCL": self.peers.nccl.variants(self.o)} if self.peers.nccl else {}
        return (
            super().contenders()
            | nccl
            | {
                "commd, arena": super().contenders()["commd"],
                "SGLang": self.peers.sglang.variants(self.cell, self.o),
                "FlashInfer": self.peers.flashinfer.pattern_variants(self.cell, self.o, 0),
                "vLLM": self.peers.vllm.variants(self.cell, self.o),
            }
        )

    def call(self):
        self.tp.all_reduce(self.o.input, out=self.o.out)

    def error(self, problem):
        overwrote = not self.o.input.equal(problem.input)
        got = self.o.input if overwrote else self.o.out
        return relative_error(got, problem.hidden - problem.residual)


class Quantising(Norm):
    def __init__(self, name, code, keeps, cell, peers):
        super().__init__(cell, peers)
        self.code, self.keeps = code, keeps
        factor = torch.full([1], 0.05, device="cuda") if name == "fp8_static" else None
        self.how = commd.Quantise(name, factor)
        words = torch.empty(cell.hidden // GROUP // 4, cell.tokens + -cell.tokens % 4).int().cuda()
        scales = {
            "fp8_token": torch.empty(cell.tokens, 1).cuda(),
            "fp8_group": words.T[: cell.tokens],
        }
        codes = torch.empty_like(self.o.out, dtype=torch.float8_e4m3fn)
        self.out = commd.Quantised(codes, scales.get(name), self.o.out if keeps else None)

    def contenders(self):
        narrow = self.out.codes, self.out.scales, self.how.factor
        peer = self.peers.flashinfer.pattern_variants(self.cell, self.o, self.code, narrow, GROUP)
        return super().contenders() | {"FlashInfer": peer}

    def call(self):
        o = self.o
        outputs = {"quantise": self.how, "out": self.out, "residual_out": o.residual_out}
        self.tp.all_reduce_rmsnorm(o.input, o.residual, o.weight, EPS, **outputs)

    def load(self, problem):
        super().load(problem)
        self.out.codes.view(torch.uint8).fill_(0xFF)

    def error(self, problem):
        scales = self.how.factor if self.out.scales is None else self.out.scales
        if self.how.format == "fp8_group":
            exponents = scales.flatten().contiguous().view(torch.uint8).view(len(scales), -1)
            scales = (exponents.float() - 127).exp2().repeat_interleave(GROUP, -1)
        relative_error(self.o.residual_out, problem.hidden)
        if self.keeps:
            relative_error(self.o.out, problem.normed)
        return relative_error(self.out.codes.float() * scales, problem.normed, limit=5e-2)


class Sandwich(Norm):
    SCALES = (0.6, 0.8)

    def __init__(self, cell, peers):
        super().__init__(cell, peers)
        self.post_weight = torch.empty_like(self.o.weight)

    def call(self):
        o = self.o
        norms = {
            "post_norm": commd.Norm(self.post_weight, EPS),
            "next_norm": commd.Norm(o.weight, EPS),
        }
        outputs = {"out": o.out, "residual_out": o.residual_out}
        self.tp.all_reduce_sandwich(o.input, o.residual, scales=self.SCALES, **norms, **outputs)

    def load(self, problem):
        super().load(problem)
        self.post_weight.copy_(problem.weight.flip(0))

    def error(self, problem):
        posted = rms_norm(problem.hidden - problem.residual, self.post_weight)
        hidden = posted * self.SCALES[0] + problem.residual.double() * self.SCALES[1]
        relative_error(self.o.residual_out, hidden)
        return relative_error(self.o.out, rms_norm(hidden, problem.weight), limit=2e-2)


class Finalize(Norm):
    """Each token has TOP_K rows, shuffled. Their weighted sum is exactly the problem's input."""

    def __init__(self, cell, peers):
        super().__init__(cell, peers)
        rows = self.o.input.new_empty(cell.tokens * TOP_K, cell.hidden)
        row_map = torch.randperm(len(rows)).view(-1, TOP_K).int().cuda()
        self.multiples = torch.tensor([1.0, -2, 4, -1, 2, -4, 0.5, -0.5])
        weights = (1 / self.multiples / TOP_K).repeat(cell.tokens, 1).cuda()
        self.x = commd.ExpertRows(rows, row_map, weights)

    def contenders(self):
        contenders = super().contenders()
        if self.x.row_map is not None:
            contenders["commd, unfused"] = [Variant("defaults", self.o, self.unfused)]
            if not self.peers.runs_flashinfer_finalize:
                return contenders
            # The first call after a large one clears much of a slot, and so falls behind its peers.
            next(
                self.peers.flashinfer.pattern_variants(Cell(self.cell.ranks, 4096, 1), self.o, 0)
            ).step()
        peer = self.peers.flashinfer.expert_variants(self.cell, self.o, self.x, TOP_K)
        return contenders | {"FlashInfer": peer}

    def call(self):
        o = self.o
        outputs = {"out": o.out, "residual_out": o.residual_out}
        self.tp.all_reduce_rmsnorm(self.x, o.residual, o.weight, EPS, **outputs)

    def unfused(self):
        tensors = pointers(*self.x[:3], self.o.input)
        sizes = [self.cell.tokens, self.cell.hidden, ctypes.c_bool(True)]
        check(self.peers.library.launch_finalize(*tensors, *sizes, stream()))
        super().call()

    def load(self, problem):
        super().load(problem)
        self.o.input.fill_(torch.nan)
        for k, multiple in enumerate(self.multiples.tolist()):
            self.x.rows[self.x.row_map[:, k]] = problem.input * multiple


class Dense(Finalize):
    """The experts' rows give half of the problem's input, and a shared expert the other."""

    def __init__(self, cell, peers):
        super().__init__(cell, peers)
        rows = self.x.rows.view(TOP_K, cell.tokens, cell.hidden)
        weights = (self.x.weights.T / 2).contiguous()
        self.x = commd.ExpertRows(rows, None, weights, self.o.input)

    def load(self, problem):
        Norm.load(self, problem)
        self.x.shared.mul_(0.5)
        for rows, multiple in zip(self.x.rows, self.multiples.tolist(), strict=True):
            rows.copy_(problem.input * multiple)


PATTERNS = {"sum": Sum, "norm": Norm, "sandwich": Sandwich} | {
    name + "+out" * keeps: functools.partial(Quantising, name, codes[keeps], keeps)
    for name, codes in [("fp8_static", (2, 4)), ("fp8_group", (8, 9)), ("fp8_token", (10, 11))]
    for keeps in (False, True)
}
PATTERNS |= {"dense": Dense, "finalize": Finalize}
