"""MoE traffic whose sums are exact."""

import types

from moe_reference import Traffic
from worker import torch

EXPERTS, TOP_K = 12, 3


class Tokens(Traffic):
    """Small whole numbers and weights that are powers of two, so that every sum is exact."""

    def __init__(self, w, tokens, hidden=512, top_k=TOP_K, experts=EXPERTS):
        super().__init__(w, types.SimpleNamespace(num_experts=experts), tokens, hidden, top_k)
        self.all_x = [(x / 4).round().clamp(-4, 4) + 0 for x in self.all_x]
        self.all_weights = [2.0 ** (weights > 0) for weights in self.all_weights]
        for ids in self.all_ids:
            ids[1::3, 0] = ids[2::5] = -1
        self.x, self.ids, self.weights = map(self.own, (self.all_x, self.all_ids, self.all_weights))
        self.local = self.owned[self.rank]

    def received(self, layout="flat"):
        return self.runs(self.rank, layout)

    def rows_of(self, run, tensors=None):
        tensors = tensors or self.all_x
        return torch.cat([tensors[0][:0], *(tensors[s][t][None] for s, t, _ in run)])

    def local_ids(self, run):
        ids = self.rows_of(run, self.all_ids) - self.local.start
        return ids.masked_fill((ids < 0) | (ids >= len(self.local)), -1)

    def in_rank(self):
        ids = self.all_ids[self.rank]
        return torch.stack([((ids >= o.start) & (ids < o.stop)).any(-1) for o in self.owned], -1)

    def assert_summed(self, actual, times):
        assert torch.equal(actual.cpu().float(), self.all_x[self.rank].float() * times[:, None])

    def weight_sums(self, ids=None):
        return (self.weights * ((self.ids if ids is None else ids) >= 0)).sum(-1).cpu()


def check_batched(t, x, counts, masked=()):
    runs = [[row for row in run if (row[0], t.rank) not in masked] for run in t.received("batched")]
    assert counts.tolist() == [len(run) for run in runs]
    for rows, run in zip(x, runs, strict=True):
        torch.testing.assert_close(
            rows[: len(run)].cpu().float(), t.rows_of(run).float(), rtol=0.07, atol=0
        )
    return runs
