"""One cell of the benchmark's grid: its operands, and the check of its result."""

import dataclasses
import itertools
import math

import torch

HIDDEN_SIZES = (4096, 7168)
TOKEN_COUNTS = (1, 16, 128, 512, 2048)
MAX_HIDDEN = max(HIDDEN_SIZES)
MAX_TOKENS = max(TOKEN_COUNTS)
EPS = 1e-6


@dataclasses.dataclass(frozen=True)
class Cell:
    ranks: int
    hidden: int
    tokens: int


def add_grid_options(parser):
    parser.add_argument("--hidden", type=int, nargs="+", default=HIDDEN_SIZES)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKEN_COUNTS)


def grid(ranks, options):
    """Without the cells that are too large for the peers' workspaces."""
    cells = itertools.product(options.hidden, options.tokens)
    return [Cell(ranks, *cell) for cell in cells if math.prod(cell) <= MAX_HIDDEN * MAX_TOKENS]


@dataclasses.dataclass
class Operands:
    input: torch.Tensor
    residual: torch.Tensor
    weight: torch.Tensor
    out: torch.Tensor
    residual_out: torch.Tensor

    @classmethod
    def allocate(cls, cell, device, empty=None):
        def make(*shape):
            tensor = (
                empty(shape) if empty else torch.empty(shape, dtype=torch.bfloat16, device=device)
            )
            return tensor.zero_()

        rows = (cell.tokens, cell.hidden)
        return cls(make(*rows), make(*rows), make(cell.hidden), make(*rows), make(*rows))

    def run(self, buffer, **options):
        outputs = {"out": self.out, "residual_out": self.residual_out}
        buffer.all_reduce_rmsnorm(self.input, self.residual, self.weight, EPS, **outputs, **options)


class Problem:
    """Seeded data, which every rank can make for all ranks, and the result in float64."""

    def __init__(self, cell, rank, device, seed):
        generator = torch.Generator(device).manual_seed(seed)

        def draw(*shape):
            return torch.randn(shape, generator=generator, device=device).bfloat16()

        inputs = [draw(cell.tokens, cell.hidden) for _ in range(cell.ranks)]
        self.input = inputs[rank]
        self.residual = draw(cell.tokens, cell.hidden)
        self.weight = draw(cell.hidden)
        self.hidden = sum(term.double() for term in [*inputs, self.residual])
        self.normed = rms_norm(self.hidden, self.weight)

    def load(self, operands):
        operands.input.copy_(self.input)
        operands.residual.copy_(self.residual)
        operands.weight.copy_(self.weight)
        operands.out.fill_(torch.nan)
        operands.residual_out.fill_(torch.nan)

    def error(self, operands):
        pairs = [(operands.out, self.normed), (operands.residual_out, self.hidden)]
        return max(relative_error(got, want) for got, want in pairs)


def rms_norm(rows, weight):
    return rows * (rows.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight.double()


def relative_error(got, want, limit=1e-2):
    """That of the worst row. The default limit is what bfloat16 explains."""
    worst = ((got.double() - want).norm(dim=-1) / want.norm(dim=-1)).max().item()
    if not worst < limit:
        raise AssertionError(f"wrong result: relative error {worst}")
    return worst
