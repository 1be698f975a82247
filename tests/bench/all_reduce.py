"""Measures commd's fused all-reduce beside its peers, and writes results.json and results.png.

On the GPU, ranks are processes that share one card under a private MPS server.
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

import torch

import gpu_rank
import host_rank
import peer_library
import report
from cell import MAX_HIDDEN, MAX_TOKENS, add_grid_options
from daemon import BIN, Daemon
from mps import Mps
from sharing import run_group


def measure(daemon, options):
    device = daemon.json("devices")["devices"][0]
    if options.backend == "cuda" and not options.peer_library:
        options.peer_library = BIN.parent / "bench" / "libpeers.so"
        peer_library.build("all_reduce", options.peer_library, device["compute_capability"])
    shape = ["--max-tokens", MAX_TOKENS, "--hidden", MAX_HIDDEN]
    results = {
        "backend": options.backend,
        "device": device["name"] if options.backend == "cuda" else host_rank.processor(),
        "torch": torch.__version__,
        "memory_at_8_ranks": daemon.json("estimate", "--world-size", 8, *shape)["memory"],
        "rows": [],
    }
    for ranks in options.ranks or ([2, 4, 8] if options.backend == "cuda" else [2]):
        run = (gpu_rank if options.backend == "cuda" else host_rank).run
        results["rows"] += run_group(daemon, run, ranks, options, timeout=options.timeout)
        (options.out / "results.json").write_text(json.dumps(results, indent=1))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--backend", choices=["cuda", "host"], default="cuda" if Mps.available() else "host"
    )
    parser.add_argument("--ranks", type=int, nargs="+", choices=range(2, 9))
    add_grid_options(parser)
    parser.add_argument("--out", type=Path, default=BIN.parent / "bench")
    parser.add_argument("--peer-library", type=Path, help="one that peer_library.py built earlier")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each rank count")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.backend == "cuda":
        with Mps() as mps, Daemon("cuda", mps) as daemon:
            results = measure(daemon, options)
    else:
        with Daemon("host") as daemon:
            results = measure(daemon, options)
    print(report.tables(results))
    report.plot(results, options.out / "results.png")


if __name__ == "__main__":
    main()
