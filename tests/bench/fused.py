"""Measures the other all-reduce patterns beside their peers, and writes fused.json.

Ranks are processes that share one card under a private MPS server.
commd runs inline, with no options.
"""

import argparse
import collections
import ctypes
import dataclasses
import json
import statistics
import sys
import types
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))


import commd
import peer_library
from cell import MAX_HIDDEN, MAX_TOKENS, Problem, add_grid_options, grid
from daemon import BIN, Daemon
from fused_patterns import PATTERNS, Sglang, Vllm
from gpu_contenders import FlashInfer
from mps import Mps
from nccl_symmetric import Nccl
from report import markdown
from sharing import run_group
from timing import capture, line_up, steps_for, time_replays


def measure(pattern, variants, cell, problems, library):
    """A few replays pick the fastest variant, which is then timed in full and checked."""
    steps = steps_for(cell)
    pattern.load(problems[0])
    graphs = [(variant, capture(variant, steps, library)[0]) for variant in variants]
    best, graph = min(graphs, key=lambda pair: time_replays(pair[1], steps, replays=2, warm_ups=1))
    result = {"variant": best.name, "us": time_replays(graph, steps)}
    single, _ = capture(best, 1, library)
    line_up()
    pattern.load(problems[1])
    line_up()
    single.replay()
    line_up()
    return result | {"error": pattern.error(problems[1])}


def rank_main(rank, ranks, options):
    library = ctypes.CDLL(str(options.peer_library))
    spec = {"rank": rank, "world_size": ranks, "max_tokens": MAX_TOKENS, "hidden": MAX_HIDDEN}
    tp = commd.connect().all_reduce_buffer(f"tp{ranks}", **spec, launch="inline", timeout=10)
    peers = types.SimpleNamespace(
        library=library, tp=tp, flashinfer=FlashInfer(library), vllm=Vllm(library)
    )
    peers.sglang = Sglang(library, peers.vllm)
    peers.nccl = options.nccl_library and Nccl(options.nccl_library)
    peers.runs_flashinfer_finalize = options.flashinfer_finalize
    rows = []
    cells = {
        cell: [Problem(cell, rank, "cuda", seed) for seed in (1, 2)]
        for cell in grid(ranks, options)
    }
    for name in options.patterns:
        for cell, problems in cells.items():
            pattern = PATTERNS[name](cell, peers)
            for contender, variants in pattern.contenders().items():
                pattern.prepare(contender)
                result = measure(pattern, variants, cell, problems, library)
                rows.append(
                    {**dataclasses.asdict(cell), "pattern": name, "contender": contender, **result}
                )
                if rank == 0:
                    print(json.dumps(rows[-1]), file=sys.stderr, flush=True)
            tp.check()
    return rows


def table(rows):
    """Each other contender's time over commd's, whose input lies in its arena if the other's lies
    in registered memory. The richer epilogues are also compared with the plain norm."""
    times = {
        (row["pattern"], row["contender"], (row["ranks"], row["hidden"], row["tokens"])): row["us"]
        for row in rows
    }
    ratios = collections.defaultdict(dict)
    for (pattern, contender, cell), us in times.items():
        if contender != "commd":
            own = "commd, arena" if contender in ("vLLM", "SGLang", "NCCL") else "commd"
            ratios[pattern, contender][cell] = us / times[pattern, own, cell]
        elif pattern.startswith(("sandwich", "fp8")) and ("norm", "commd", cell) in times:
            ratios[pattern, "commd's plain norm"][cell] = times["norm", "commd", cell] / us
    lines = []
    for pair, cells in ratios.items():
        worst = min(cells, key=cells.get)
        mean = statistics.geometric_mean(cells.values())
        slower = f"{sum(ratio < 1 for ratio in cells.values())} of {len(cells)}"
        lines.append([*pair, f"{mean:.2f}", slower, f"{cells[worst]:.2f} at {worst}"])
    header = ["pattern", "against", "speed-up", "slower cells", "worst (ranks, hidden, tokens)"]
    return markdown(header, lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", choices=[2, 4, 8], default=[2, 4, 8])
    add_grid_options(parser)
    parser.add_argument("--patterns", nargs="+", choices=PATTERNS, default=list(PATTERNS))
    parser.add_argument("--out", type=Path, default=BIN.parent / "bench")
    parser.add_argument("--peer-library", type=Path, help="one that peer_library.py built earlier")
    parser.add_argument("--nccl-library", type=Path, help="NCCL 2.30 or later, as a peer in sums")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each rank count")
    parser.add_argument(
        "--flashinfer-finalize",
        action="store_true",
        help="add FlashInfer's finalize, which can hang: ranks clear slots that others poll",
    )
    options = parser.parse_args()
    if not Mps.available():
        sys.exit("This benchmark needs a GPU with MPS")
    options.out.mkdir(parents=True, exist_ok=True)
    with Mps() as mps, Daemon("cuda", mps) as daemon:
        device = daemon.json("devices")["devices"][0]
        if not options.peer_library:
            options.peer_library = BIN.parent / "bench" / "libfused_peers.so"
            peer_library.build("fused", options.peer_library, device["compute_capability"])
        results = {"device": device["name"], "rows": []}
        for ranks in options.ranks:
            results["rows"] += run_group(daemon, rank_main, ranks, options, timeout=options.timeout)
            (options.out / "fused.json").write_text(json.dumps(results, indent=1))
    print(f"{results['device']}; speed-up is the geometric mean.\n\n{table(results['rows'])}")


if __name__ == "__main__":
    main()
