"""Seeded models with a few layers of well-known ones, and the judge of what an engine says."""

import tokenizers
import torch
import transformers

WORDS = 2048
_SHARED = {"vocab_size": WORDS, "max_position_embeddings": 4096, "tie_word_embeddings": False}
_SHARED |= {"bos_token_id": 0, "eos_token_id": 1, "num_attention_heads": 32, "head_dim": 128}
CONFIGS = {
    # Llama-3-8B.
    "dense": lambda: transformers.LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_key_value_heads=8,
        num_hidden_layers=3,
        **_SHARED,
    ),
    # Qwen3-30B-A3B, with a quarter of its experts.
    "moe": lambda: transformers.Qwen3MoeConfig(
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=32,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_key_value_heads=4,
        num_hidden_layers=3,
        **_SHARED,
    ),
    "tiny": lambda: transformers.LlamaConfig(
        hidden_size=256,
        intermediate_size=256,
        num_key_value_heads=2,
        num_hidden_layers=2,
        **_SHARED | {"num_attention_heads": 4, "head_dim": 64},
    ),
}


class Model:
    """Its weights are bfloat16 numbers, so an engine and the float32 judge have the same."""

    @torch.no_grad()
    def __init__(self, name, folder, device):
        self.folder = folder
        torch.manual_seed(0)
        with torch.device(device):
            self._model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]())
        for key, weight in self._model.named_parameters():
            if weight.ndim == 1:
                weight.normal_(1, 0.1)
            else:  # Each layer adds about as much as it is given, so a wrong sum shows.
                gain = 2 if any(part in key for part in ("down", "lm_head", "gate.")) else 1
                weight.normal_(0, 1 if "embed" in key else gain / weight.shape[-1] ** 0.5)
        self._model.bfloat16().save_pretrained(folder)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._model.to(device)

        words = tokenizers.models.WordLevel({f"w{n}": n for n in range(WORDS)}, unk_token="w2")
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), bos_token="w0", eos_token="w1"
        ).save_pretrained(folder)

    @torch.no_grad()
    def mean_error(self, answers):
        """Of the logprobs. It reads the engine's own tokens, so a near tie spoils nothing."""
        errors = []
        for prompt, tokens, logprobs in answers:
            ids = torch.tensor([prompt + tokens], device=self._model.device)
            right = self._model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1).cpu()
            errors.append(right[range(len(tokens)), tokens] - torch.tensor(logprobs))
        return torch.cat(errors).abs().mean().item()
