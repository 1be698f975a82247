"""Runs a Llama-style model tensor-parallel through commd, and compares it with the whole model.

Each worker holds some of every layer's attention heads and MLP columns, and some embeddings.
Every reduction, with its residual add and RMSNorm, is one commd call. Needs a running daemon,
PyTorch and Transformers:

    python tensor_parallel.py --ranks 3 --launch inline
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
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


class Layer:
    """One rank's share of a decoder layer. Both halves stop before their last projection."""

    def __init__(self, layer: Any, rank: int, ranks: int, device: str) -> None:
        def shard(linear: Any, axis: int) -> Tensor:
            return linear.weight.tensor_split(ranks, axis)[rank].to(device, copy=True)

        attention, mlp = layer.self_attn, layer.mlp
        self.head_size = attention.head_dim
        self.qkv = [shard(p, 0) for p in (attention.q_proj, attention.k_proj, attention.v_proj)]
        self.gate, self.up = shard(mlp.gate_proj, 0), shard(mlp.up_proj, 0)
        self.out, self.down = shard(attention.o_proj, 1), shard(mlp.down_proj, 1)
        self.attention_norm = layer.input_layernorm.weight.to(device)
        self.mlp_norm = layer.post_attention_layernorm.weight.to(device)
        self.cache: tuple[Tensor, Tensor] | None = None

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotate(heads: Tensor) -> Tensor:
            low, high = heads.chunk(2, -1)
            return heads * cos + torch.cat((-high, low), -1) * sin

        q, k, v = ((x @ w.T).view(1, len(x), -1, self.head_size).transpose(1, 2) for w in self.qkv)
        q, k = rotate(q), rotate(k)
        is_prompt = self.cache is None
        if self.cache is not None:
            k, v = torch.cat((self.cache[0], k), 2), torch.cat((self.cache[1], v), 2)
        self.cache = k, v
        mixed = functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_prompt, enable_gqa=True
        )
        return mixed.transpose(1, 2).reshape(len(x), -1)

    def mlp(self, x: Tensor) -> Tensor:
        return functional.silu(x @ self.gate.T) * (x @ self.up.T)


class ShardedModel:
    def __init__(self, model: Any, tp: commd.AllReduceBuffer, device: str) -> None:
        self.tp = tp
        self.eps = model.config.rms_norm_eps
        self.layers = [Layer(layer, tp.rank, tp.world_size, device) for layer in model.model.layers]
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
            partial = self.project(layer.attend(x, cos, sin), layer.out)
            x, residual = self.reduce(partial, residual, layer.mlp_norm)
            partial = self.project(layer.mlp(x), layer.down)
        x, _ = self.reduce(partial, residual, self.final_norm)
        return self.head @ x[-1]


def generate_sharded(
    rank: int, name: str, prompt: list[int], options: argparse.Namespace
) -> list[int]:
    torch.set_grad_enabled(False)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // options.ranks))
    client = commd.connect()
    gpu = rank % torch.cuda.device_count() if client.backend == "cuda" else None
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    whole = load_model(options)
    spec = {"max_tokens": len(prompt), "hidden": whole.config.hidden_size, "launch": options.launch}
    with client.all_reduce_buffer(
        name, rank=rank, world_size=options.ranks, dtype="float32", device=gpu, **spec
    ) as tp:
        model = ShardedModel(whole, tp, device)
        del whole
        tokens = torch.tensor(prompt, device=device)
        positions = torch.arange(len(prompt), device=device)
        generated = []
        for _ in range(options.new_tokens):
            tokens, positions = model.logits(tokens, positions).argmax()[None], positions[-1:] + 1
            generated.append(int(tokens))
        tp.check()
        if rank == 0:
            print(
                f"{options.ranks} ranks, {client.backend} backend, {tp.launch} launch", flush=True
            )
        return generated


def generate_whole(model: Any, prompt: list[int], count: int) -> list[int]:
    """With Transformers' own forward pass, which shares nothing with the code above."""
    tokens, cache, generated = torch.tensor([prompt]), None, []
    for _ in range(count):
        with torch.no_grad():
            output = model(tokens, past_key_values=cache, use_cache=True)
        tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        generated.append(int(tokens))
    return generated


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

    with ProcessPoolExecutor(options.ranks, multiprocessing.get_context("spawn")) as pool:
        name = f"example-{os.getpid()}"
        workers = [
            pool.submit(generate_sharded, rank, name, prompt, options)
            for rank in range(options.ranks)
        ]
        expected = generate_whole(model, prompt, options.new_tokens)
        results = [worker.result() for worker in workers]

    print(f"whole:   {decode(expected)!r}\nsharded: {decode(results[0])!r}")
    same = all(result == expected for result in results)
    print(f"all {len(expected)} tokens match on every rank" if same else "the tokens differ")
    return 0 if same else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except commd.Error as error:
        sys.exit(str(error))
