"""Runs a Llama-style model tensor-parallel through commd, and compares it with the whole model.

Each worker holds some of every layer's attention heads and MLP columns, and some embeddings.
Every reduction, with its residual add and RMSNorm, is one commd call. A worker that is killed is
replaced, and the text goes on. Needs a running daemon, PyTorch and Transformers:

    python tensor_parallel.py --ranks 3 --launch inline
"""

import argparse
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

import commd

# The architecture of SmolLM2-135M. Weights of the usual spread would repeat one token forever.
SEEDED_CONFIG = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "initializer_range": 0.04,
    "tie_word_embeddings": True,
}
SLOW_SECONDS = 0.5


def load_model(options: argparse.Namespace) -> Any:
    transformers.logging.disable_progress_bar()
    if not options.seeded:
        return transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SEEDED_CONFIG))
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return model


class Cache:
    """A layer's keys and values. They keep their addresses, as a CUDA graph needs."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.planes: list[Tensor] = []

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        if not self.planes:
            self.planes = [k.new_zeros(*k.shape[:2], self.length, k.shape[3]) for _ in "kv"]
        keys, values = self.planes
        keys.index_copy_(2, positions, k)
        values.index_copy_(2, positions, v)
        visible = torch.arange(self.length, device=q.device) <= positions[:, None]
        return functional.scaled_dot_product_attention(q, keys, values, visible, enable_gqa=True)

    def clear(self) -> None:
        """A failed step leaves NaN, which no mask would hide."""
        for plane in self.planes:
            plane.zero_()


class Layer:
    """One rank's share of a decoder layer. Both halves stop before their last projection."""

    def __init__(self, layer: Any, rank: int, ranks: int, device: str, length: int) -> None:
        def shard(linear: Any, axis: int) -> Tensor:
            return linear.weight.tensor_split(ranks, axis)[rank].to(device, copy=True)

        attention, mlp = layer.self_attn, layer.mlp
        self.head_size = attention.head_dim
        self.qkv = [shard(p, 0) for p in (attention.q_proj, attention.k_proj, attention.v_proj)]
        self.gate, self.up = shard(mlp.gate_proj, 0), shard(mlp.up_proj, 0)
        self.out, self.down = shard(attention.o_proj, 1), shard(mlp.down_proj, 1)
        self.attention_norm = layer.input_layernorm.weight.to(device)
        self.mlp_norm = layer.post_attention_layernorm.weight.to(device)
        self.cache = Cache(length)

    def attend(self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotate(heads: Tensor) -> Tensor:
            low, high = heads.chunk(2, -1)
            return heads * cos + torch.cat((-high, low), -1) * sin

        q, k, v = ((x @ w.T).view(1, len(x), -1, self.head_size).transpose(1, 2) for w in self.qkv)
        mixed = self.cache.attend(rotate(q), rotate(k), v, positions)
        return mixed.transpose(1, 2).reshape(len(x), -1)

    def mlp(self, x: Tensor) -> Tensor:
        return functional.silu(x @ self.gate.T) * (x @ self.up.T)


class ShardedModel:
    def __init__(self, model: Any, tp: commd.AllReduceBuffer, device: str, length: int) -> None:
        self.tp = tp
        self.eps = model.config.rms_norm_eps
        self.layers = [
            Layer(layer, tp.rank, tp.world_size, device, length) for layer in model.model.layers
        ]
        self.embeddings = model.model.embed_tokens.weight[tp.rank :: tp.world_size].to(device)
        self.rotary = model.model.rotary_emb.to(device)
        self.final_norm = model.model.norm.weight.to(device)
        self.head = model.lm_head.weight.to(device)

    def project(self, x: Tensor, weight: Tensor) -> Tensor:
        """This rank's term of a sum."""
        return x @ weight.T

    def reduce(
        self, partial: Tensor, residual: Tensor | None, norm: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.tp.all_reduce_rmsnorm(partial, residual, norm, self.eps)

    def logits(self, tokens: Tensor, positions: Tensor) -> Tensor:
        ranks, rank = self.tp.world_size, self.tp.rank
        rows = (tokens // ranks).clamp(max=len(self.embeddings) - 1)
        partial = self.embeddings[rows] * (tokens % ranks == rank)[:, None]
        cos, sin = self.rotary(partial, positions[None])
        residual = None
        for layer in self.layers:
            x, residual = self.reduce(partial, residual, layer.attention_norm)
            partial = self.project(layer.attend(x, positions, cos, sin), layer.out)
            x, residual = self.reduce(partial, residual, layer.mlp_norm)
            partial = self.project(layer.mlp(x), layer.down)
        x, _ = self.reduce(partial, residual, self.final_norm)
        return self.head @ x[-1]


class Decoder:
    """Picks the next token. On a GPU, a decode step is a graph that is captured only once."""

    def __init__(self, model: ShardedModel, device: str) -> None:
        self.model, self.device = model, device
        self.token, self.position, self.choice = torch.zeros(3, 1, dtype=torch.long, device=device)
        self.step: Callable[[], None] | None = None

    def prefill(self, text: list[int]) -> int:
        for layer in self.model.layers:
            layer.cache.clear()
        positions = torch.arange(len(text), device=self.device)
        self.choose(torch.tensor(text, device=self.device), positions)
        return self.read_choice()

    def decode(self, text: list[int]) -> int:
        self.token.fill_(text[-1])
        self.position.fill_(len(text) - 1)
        self.step = self.step or self.capture(lambda: self.choose(self.token, self.position))
        self.step()
        return self.read_choice()

    def choose(self, tokens: Tensor, positions: Tensor) -> None:
        self.choice.copy_(self.model.logits(tokens, positions).argmax())

    def read_choice(self) -> int:
        choice = int(self.choice)
        self.model.tp.check()  # A failed step has chosen among NaNs.
        return choice

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        if self.device == "cpu":
            return step
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        replay: Callable[[], None] = graph.replay
        return replay


def share_text(tp: commd.AllReduceBuffer, text: list[int], device: str) -> list[int]:
    """After a reset: as much as all survivors had, which the first of them sends as a sum."""
    known = min(stop.step or 0 for stop in tp.stops)
    part = torch.zeros(known, 1, device=device)
    if tp.rank == tp.stops[0].rank:
        part[:, 0] = torch.tensor(text[:known])
    total = tp.all_reduce(part).cpu()
    tp.check()
    return [int(token) for token in total]


def generate_sharded(
    rank: int, prompt: list[int], options: argparse.Namespace, results: Any
) -> None:
    def say(text: str) -> None:
        if rank == 0:
            print(text, flush=True)

    torch.set_grad_enabled(False)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // options.ranks))
    client = commd.connect()
    device = "cpu"
    if client.backend == "cuda":
        device = f"cuda:{rank % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
    whole, length = load_model(options), len(prompt) + options.new_tokens
    spec = {"max_tokens": length, "hidden": whole.config.hidden_size, "launch": options.launch}
    with client.all_reduce_buffer(
        options.name, rank=rank, world_size=options.ranks, dtype="float32", **spec
    ) as tp:
        decoder = Decoder(ShardedModel(whole, tp, device, length), device)
        del whole
        is_slow = rank == options.slow_rank and not tp.stops  # Only a replacement has those.
        say(f"{options.ranks} ranks, {client.backend} backend, {tp.launch} launch")
        text = list(prompt)
        while True:
            try:
                text = share_text(tp, text, device) if tp.stops else text
                pick = decoder.prefill
                while len(text) < length:
                    time.sleep(SLOW_SECONDS if is_slow else 0)
                    text.append(pick(text))
                    pick = decoder.decode
                    if (len(text) - len(prompt)) % 10 == 0:
                        say(f"{len(text) - len(prompt)} tokens")
                if options.slow_rank is None or tp.stops:
                    break
                text = list(prompt)
            except commd.AbortedError as error:
                say(f"{error}; waiting for a replacement")
                tp.reset(step=len(text))
        results.put(text[len(prompt) :])


def run_workers(prompt: list[int], options: argparse.Namespace) -> list[list[int]]:
    """Starts a process for each rank, and a new one for any that a signal kills."""
    context = multiprocessing.get_context("spawn")
    results = context.Queue()

    def start(rank: int) -> Any:
        arguments = rank, prompt, options, results
        worker = context.Process(target=generate_sharded, args=arguments, daemon=True)
        worker.start()
        return worker

    workers = {rank: start(rank) for rank in range(options.ranks)}
    while workers:
        multiprocessing.connection.wait([worker.sentinel for worker in workers.values()])
        for rank, status in [(rank, worker.exitcode) for rank, worker in workers.items()]:
            if status == 0:
                del workers[rank]
            elif status is not None and status < 0 and len(workers) == options.ranks:
                print(f"rank {rank} was killed; starting another worker", flush=True)
                workers[rank] = start(rank)
            elif status is not None:
                sys.exit(f"rank {rank} ended with status {status}")
    return [results.get() for _ in range(options.ranks)]


def generate_whole(model: Any, prompt: list[int], count: int) -> list[int]:
    """With Transformers' own forward pass, which shares nothing with the code above."""
    model.generation_config = transformers.GenerationConfig()  # Greedy, and no token ends it.
    text = model.generate(torch.tensor([prompt]), max_new_tokens=count)[0]
    return [int(token) for token in text[len(prompt) :]]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeded", action="store_true", help="random weights; downloads nothing")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--launch", choices=["auto", "daemon", "inline"], default="auto")
    parser.add_argument("--name", default=f"example-{os.getpid()}", help="the buffer's")
    parser.add_argument("--slow-rank", type=int, help="late; the job repeats until it is killed")
    options = parser.parse_args()

    commd.connect()
    model = load_model(options)
    if options.ranks < 1 or model.config.num_key_value_heads % options.ranks != 0:
        parser.error(f"--ranks must divide the {model.config.num_key_value_heads} key-value heads")
    prompt, decode = list(options.prompt.encode()), str
    if not options.seeded:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        chat = [{"role": "user", "content": options.prompt}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        prompt, decode = tokenizer.encode(text, add_special_tokens=False), tokenizer.decode

    results = run_workers(prompt, options)
    expected = generate_whole(model, prompt, options.new_tokens)
    print(f"whole:   {decode(expected)!r}\nsharded: {decode(results[0])!r}")
    same = all(result == expected for result in results)
    print(f"all {len(expected)} tokens match on every rank" if same else "the tokens differ")
    return 0 if same else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except commd.Error as error:
        sys.exit(str(error))
