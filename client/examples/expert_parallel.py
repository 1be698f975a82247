"""Runs a Transformers MoE block expert-parallel through commd, and compares it with the whole one.

Each worker holds some of the experts and has tokens of its own. On one buffer it runs a prefill,
with exact-size outputs, and then decode steps, which on a GPU replay one captured graph. The
weights are seeded. Needs a running daemon, PyTorch and Transformers:

    python expert_parallel.py --ranks 3 --launch inline
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import commd

HIDDEN, WIDTH, EXPERTS, TOP_K = 512, 128, 32, 4
PREFILL_TOKENS, DECODE_TOKENS, DECODE_STEPS = 200, 4, 5
TOLERANCE = 1e-4


class ShardedBlock:
    def __init__(self, weights: dict[str, Tensor], ep: commd.MoeBuffer, device: str) -> None:
        own = slice(ep.local_experts.start, ep.local_experts.stop)
        self.ep = ep
        self.gate = weights["gate.weight"].to(device)
        self.gate_up = weights["experts.gate_up_proj"][own].to(device)
        self.down = weights["experts.down_proj"][own].to(device)

    def experts(self, rows: Tensor, which: int | slice) -> Tensor:
        gate, up = (rows @ self.gate_up[which].mT).chunk(2, -1)
        return (functional.silu(gate) * up) @ self.down[which].mT

    def prefill(self, x: Tensor) -> Tensor:
        ids, weights = commd.route_softmax(x @ self.gate.T, TOP_K)
        got = self.ep.dispatch(x, ids, weights, layout="grouped", rows="exact")
        runs = got.x.split(got.handle.expert_rows.tolist())
        results = torch.cat([self.experts(rows, expert) for expert, rows in enumerate(runs)])
        combined: Tensor = self.ep.combine(results, got.handle, "dispatched")
        return combined

    def decode(self, x: Tensor) -> Tensor:
        """Every shape is fixed and the counts stay on the device, so this can be captured."""
        ids, weights = commd.route_softmax(x @ self.gate.T, TOP_K)
        got = self.ep.dispatch(x, ids, weights, layout="batched", max_tokens=DECODE_TOKENS)
        combined: Tensor = self.ep.combine(
            self.experts(got.x, slice(None)), got.handle, "dispatched"
        )
        return combined


def captured(step: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
    x, graph = example.clone(), torch.cuda.CUDAGraph()
    step(x)
    with torch.cuda.graph(graph):
        result = step(x)

    def replay(new_x: Tensor) -> Tensor:
        x.copy_(new_x)
        graph.replay()
        return result

    return replay


def run_sharded(
    rank: int,
    name: str,
    weights: dict[str, Tensor],
    batches: list[Tensor],
    options: argparse.Namespace,
) -> list[Any]:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // options.ranks))
    client = commd.connect()
    gpu = rank % torch.cuda.device_count() if client.backend == "cuda" else None
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    if gpu is not None:
        torch.cuda.set_device(gpu)
    with client.moe_buffer(
        name,
        rank=rank,
        world_size=options.ranks,
        max_tokens=PREFILL_TOKENS,
        hidden=HIDDEN,
        num_experts=EXPERTS,
        top_k=TOP_K,
        dtype="float32",
        device=gpu,
        launch=options.launch,
    ) as ep:
        block = ShardedBlock(weights, ep, device)
        prompt, *steps = (batch.to(device) for batch in batches)
        results = [block.prefill(prompt).cpu()]
        decode = block.decode if gpu is None else captured(block.decode, steps[0])
        results += [decode(x).cpu() for x in steps]
        ep.check()
        if rank == 0:
            print(
                f"{options.ranks} ranks, {client.backend} backend, {ep.launch} launch", flush=True
            )
        return [result.numpy() for result in results]


def make_block() -> Any:
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS}
    settings: dict[str, Any] = {"num_experts_per_tok": TOP_K, "norm_topk_prob": True, **sizes}
    config = qwen.Qwen3MoeConfig(experts_implementation="eager", **settings)
    block = qwen.Qwen3MoeSparseMoeBlock(config).requires_grad_(False)
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    return block


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=3, choices=range(1, 17), metavar="1..16")
    parser.add_argument("--launch", choices=["auto", "daemon", "inline"], default="auto")
    options = parser.parse_args()

    commd.connect()
    torch.manual_seed(0)
    block = make_block()
    batches = [
        [
            torch.randn(tokens, HIDDEN)
            for tokens in [PREFILL_TOKENS // (rank + 1)] + [DECODE_TOKENS] * DECODE_STEPS
        ]
        for rank in range(options.ranks)
    ]
    with ProcessPoolExecutor(options.ranks, multiprocessing.get_context("spawn")) as pool:
        name, weights = f"example-{os.getpid()}", block.state_dict()
        workers = [
            pool.submit(run_sharded, rank, name, weights, own, options)
            for rank, own in enumerate(batches)
        ]
        errors = [
            (torch.from_numpy(result) - block(x[None])[0]).abs().max()
            for worker, own in zip(workers, batches, strict=True)
            for result, x in zip(worker.result(), own, strict=True)
        ]

    error = float(torch.stack(errors).max())
    print(f"the largest difference from the whole block is {error:.1e}")
    same = error <= TOLERANCE
    print("prefill and decode match on every rank" if same else "the results differ")
    return 0 if same else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except commd.Error as error:
        sys.exit(str(error))
