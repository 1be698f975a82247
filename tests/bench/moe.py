"""Measures MoE dispatch and combine beside FlashInfer's, and writes moe.json.

Ranks are processes that share one GPU under a private MPS server. commd has no options.
FlashInfer's figure is the better of two, with and without programmatic dependent launch.
"""

import argparse
import ctypes
import dataclasses
import json
import re
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

import torch
import torch.distributed as dist

import commd
import moe_contenders as contenders
import peer_library
from daemon import BIN, Daemon
from moe_contenders import EXPERTS, HIDDEN, MAX_TOKENS, TOP_K
from mps import Mps
from sharing import run_group
from timing import graph_of, line_up, time_replays

FLOOR_BYTES_PER_US = 2.85e6  # A plain copy on an H100.


def total(count):
    tensor = torch.tensor(count)
    dist.all_reduce(tensor)
    return tensor.item()


def measure(case, tokens, contender, library):
    def best(*calls):
        steps = 5 if case.tokens > 128 else 40
        modes = (False, True) if case.contender in contenders.PEERS else (None,)
        return min(time_replays(graph_of(calls, pdl, steps, library)[0], steps) for pdl in modes)

    dispatch, combine = contender.dispatch, contender.combine
    blocks = graph_of([combine], False, 1, library, contender.spinning_kernel)[1]
    can_combine = blocks in (None, case.tokens)
    result = {"dispatch_us": best(dispatch)}
    if can_combine:
        result["both_us"] = best(dispatch, combine)
    # FlashInfer's flags are safe only if a dispatch comes between two combines.
    if blocks is None:
        result["combine_us"] = best(combine)

    if can_combine:
        # On new data, so that nothing left over from the timing can pass.
        tokens.refill()
        for step in (lambda: dispatch(False), contender.run_experts, lambda: combine(False)):
            line_up()
            step()
        line_up()
        if not tokens.is_right():
            raise RuntimeError(f"{case} gave a wrong result")

    rows, sent, crossings = (
        total(tokens.rows()),
        case.ranks * case.tokens,
        total(tokens.crossings()),
    )
    read_bytes = case.fp8_bytes if case.input == "fp8" else 2 * case.hidden
    return (
        dataclasses.asdict(case)
        | result
        | {
            "dispatch_floor_us": (sent * read_bytes + rows * case.fp8_bytes) / FLOOR_BYTES_PER_US,
            "combine_floor_us": (sent + rows) * 2 * case.hidden / FLOOR_BYTES_PER_US,
            "dispatch_mb_out": crossings * case.fp8_bytes / case.ranks / 1e6,
            "combine_mb_in": crossings * 2 * case.hidden / case.ranks / 1e6,
        }
    )


def rank_main(rank, ranks, options):
    library = ctypes.CDLL(str(options.peer_library))
    workspace = contenders.FlashInferWorkspace(library, ranks)
    spec = {"max_tokens": MAX_TOKENS, "hidden": HIDDEN, "num_experts": EXPERTS, "top_k": TOP_K}
    buffers = {
        launch: commd.connect().moe_buffer(
            f"{launch}-{ranks}", rank=rank, world_size=ranks, **spec, launch=launch, timeout=30
        )
        for launch in ("inline", "daemon")
    }

    def run(case):
        torch.cuda.empty_cache()
        tokens = contenders.Tokens(case)
        line_up()
        if case.contender in contenders.PEERS:
            contender = contenders.FlashInfer(workspace, case, tokens)
        elif case.contender not in buffers:
            contender = contenders.LowLatency(case, tokens)
        else:
            contender = contenders.Commd(buffers[case.contender], case, tokens)
        row = measure(case, tokens, contender, library)
        if rank == 0:
            print(table([row])[-1], file=sys.stderr, flush=True)
        return row

    return [run(case) for case in chosen(options) if case.ranks == ranks]


def chosen(options):
    return [case for case in contenders.cases() if re.search(options.only, str(case))]


def table(rows):
    columns = [field.name for field in dataclasses.fields(contenders.Case)]
    columns += ["dispatch_us", "dispatch_floor_us", "combine_us", "combine_floor_us", "both_us"]
    columns += ["dispatch_mb_out", "combine_mb_in"]

    def show(value):
        return f"{value:.1f}" if isinstance(value, float) else str(value)

    lines = [columns, ["---"] * len(columns)]
    lines += [[show(row.get(column, "")) for column in columns] for row in rows]
    return [f"| {' | '.join(line)} |" for line in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=BIN.parent / "bench")
    parser.add_argument("--peer-library", type=Path, help="one that peer_library.py built earlier")
    parser.add_argument("--only", default="", help="a pattern for cases, such as tokens=128")
    parser.add_argument("--timeout", type=float, default=600, help="seconds")
    options = parser.parse_args()
    if not Mps.available():
        sys.exit("this benchmark needs a GPU and MPS")
    options.out.mkdir(parents=True, exist_ok=True)
    with Mps() as mps, Daemon("cuda", mps) as daemon:
        device = daemon.json("devices")["devices"][0]
        if not options.peer_library:
            options.peer_library = BIN.parent / "bench" / "libmoe_peers.so"
            peer_library.build("moe", options.peer_library, device["compute_capability"])
        flags = ["--world-size", 8, "--max-tokens", 128, "--hidden", HIDDEN, "--role", "decode"]
        memory = daemon.json("estimate", *flags, "--num-experts", EXPERTS, "--top-k", TOP_K)[
            "memory"
        ]
        rows = []
        for ranks in sorted({case.ranks for case in chosen(options)}, reverse=True):
            rows += run_group(daemon, rank_main, ranks, options, timeout=options.timeout)
    results = {"device": device["name"], "memory_at_128_tokens": memory, "rows": rows}
    (options.out / "moe.json").write_text(json.dumps(results, indent=1))
    print(device["name"], *table(rows), f"Memory at 128 tokens: {memory}", sep="\n")


if __name__ == "__main__":
    main()
