"""Times the tensor-parallel example's decode step, with Llama-8B-sized layers, from a graph.

Ranks are processes that share one GPU under a private MPS server.
"""

import argparse
import contextlib
import copy
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))
sys.path.append(str(Path(__file__).parents[2] / "client/examples"))

import torch
import torch.distributed as dist
import transformers
from tensor_parallel import ShardedModel

import commd
from cell import relative_error
from gpu_contenders import shared_bytes
from report import markdown
from sharing import run_sharing_a_gpu
from timing import line_up, time_replays

HIDDEN, LAYERS, CONTEXT = 4096, 32, 256
# Every rank has all of the last projection, which on one GPU would hide the layers.
CONFIG = {"vocab_size": 1024, "hidden_size": HIDDEN, "intermediate_size": 14336}
CONFIG |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 1}


class ContextCache:
    """Keeps only the first call's keys and values, so every step has the same context, and needs no
    mask."""

    planes = None

    def attend(self, q, k, v, _positions):
        is_prompt = self.planes is None
        if is_prompt:
            self.planes = k, v
        else:
            k, v = torch.cat((self.planes[0], k), 2), torch.cat((self.planes[1], v), 2)
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_prompt, enable_gqa=True
        )


def use_symmetric_memory(model, memory, reduction):
    """The projections write straight into it."""
    shared = memory.view(torch.bfloat16).view(1, HIDDEN)

    def reduce(partial, residual, norm):
        source = partial if partial is shared else shared.copy_(partial)
        total = reduction(source, "sum", dist.group.WORLD.group_name, torch.empty_like(source))
        total = total if residual is None else total + residual
        return torch.rms_norm(total, [HIDDEN], norm, model.eps), total

    model.project = lambda x, weight: torch.matmul(x, weight.T, out=shared)
    model.reduce = reduce


def time_step(model, pool=None):
    """Returns microseconds and logits."""
    token, position = (torch.tensor([value], device="cuda") for value in (7, CONTEXT))

    def step():
        return model.logits(token, position)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    line_up()
    with torch.cuda.stream(stream):
        step()
    line_up()
    with torch.cuda.graph(graph, stream=stream), pool or contextlib.nullcontext():
        logits = step()
    return time_replays(graph, 1, replays=21), logits.clone()


def rank_main(rank, ranks):
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    with torch.device("cuda"):
        whole = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG)).bfloat16()
    whole.model.layers.extend([whole.model.layers[0]] * (LAYERS - 1))  # Each is copied.
    spec = {"rank": rank, "world_size": ranks, "max_tokens": CONTEXT, "hidden": HIDDEN}
    spec |= {"arena_bytes": 256 << 20, "timeout": 30}
    inline, daemon = (
        commd.connect().all_reduce_buffer(f"{launch}{ranks}", **spec, launch=launch)
        for launch in ("inline", "daemon")
    )
    model = ShardedModel(whole, inline, "cuda", CONTEXT)
    for layer in model.layers:
        layer.cache = ContextCache()
    prompt = torch.arange(CONTEXT, device="cuda")
    model.logits(prompt, prompt)

    results = {"commd inline": time_step(model)}
    memory, _ = shared_bytes(2 * HIDDEN)
    tried = []
    for name in ("one_shot_all_reduce_out", "two_shot_all_reduce_out"):
        peer = copy.copy(model)
        use_symmetric_memory(peer, memory, getattr(torch.ops.symm_mem, name))
        tried.append(time_step(peer))
    results["PyTorch symmetric"] = min(tried, key=lambda result: result[0])
    model.tp = daemon
    results["commd daemon"] = time_step(model)
    pool = daemon.make_arena_pool()
    with pool:
        for layer in model.layers:
            layer.attention_norm, layer.mlp_norm = (
                norm.clone() for norm in (layer.attention_norm, layer.mlp_norm)
            )
    results["commd daemon, arena pool"] = time_step(model, pool)

    inline.check(), daemon.check()
    expected = results["PyTorch symmetric"][1].double()
    for _, logits in results.values():
        relative_error(logits, expected, limit=0.1)  # PyTorch rounds in other places.
    return {name: round(us) for name, (us, _) in results.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", choices=[2, 4, 8], default=[2, 4, 8])
    parser.add_argument("--no-lingering", action="store_true", help="the daemon launches each call")
    options = parser.parse_args()
    config = "linger_microseconds = 0" if options.no_lingering else ""
    times = run_sharing_a_gpu(rank_main, options.ranks, config)
    rows = [[ranks, *row.values()] for ranks, row in zip(options.ranks, times, strict=True)]
    print(markdown(["ranks", *times[0]], rows))


if __name__ == "__main__":
    main()
