"""Times a layer's sum and norm inside a whole vLLM at 2 ranks, with commd and without.

A call's time runs from its kernel's start, or the end of the one before if that is later, to the
end of the norm. The rank that came last has waited for nobody, so the shorter of the two counts.
"""

import contextlib
import re
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

import torch

from cut_down_models import Model
from report import markdown
from vllm_engine import NO_FUSION, Engine, prompt

ENGINES = {
    "commd": ("-tp 2", {"COMMD_ENABLE": "1"}),
    "vLLM": (f"-tp 2 {NO_FUSION[0]}", NO_FUSION[1]),
}
# Requests, the length of each prompt, and tokens to make.
LOADS = {"batch 1": (1, 16, 65), "batch 64": (64, 16, 65), "prefill of 2000": (8, 2000, 1)}
FUSED = re.compile("commd.*(RmsNorm|FusedNorm)")
SUM, NORM = re.compile("cross_device_reduce|nccl.*AllReduce"), re.compile("rms_?norm")


def calls_of(kernels):
    """The microseconds and the kernel of each sum that has a norm."""
    for before, (start, end, name), after in zip(kernels, kernels[1:], kernels[2:], strict=False):
        own = end - max(start, before[1])
        if FUSED.search(name):
            yield own, name
        elif SUM.search(name) and NORM.search(after[2]):
            yield own + after[1] - max(after[0], end), name


def measure(engine, requests, length, tokens):
    prompts = [prompt(length, seed) for seed in range(requests)]
    batches = [prompts] if tokens > 1 else [[each] for each in prompts]
    engine.complete(batches[0], tokens)
    engine.call_workers("probe_start_profile")
    for batch in batches:
        engine.complete(batch, tokens)
    ranks = map(calls_of, engine.call_workers("probe_end_profile"))
    times, names = zip(*map(min, zip(*ranks, strict=True)), strict=True)
    return round(statistics.median(times), 1), re.search(r"(\w+)[<(]", statistics.mode(names))[1]


def main():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model, engines = Model("dense", folder / "model", "cuda"), {}
        for name, settings in ENGINES.items():
            (folder / name).mkdir()
            engine = Engine(model, folder / name, 2, torch.cuda.device_count(), *settings)
            engines[name] = stack.enter_context(engine)
        for engine in engines.values():
            engine.wait_until_ready(400)
        rows = [
            [label, *(each for engine in engines.values() for each in measure(engine, *load))]
            for label, load in LOADS.items()
        ]
    print(markdown(["load", "commd", "kernel", "vLLM", "kernel"], rows))


if __name__ == "__main__":
    main()
