"""What one rank's process does in the GPU benchmark."""

import ctypes
import dataclasses
import sys

import commd
from cell import MAX_HIDDEN, MAX_TOKENS, Problem, grid
from gpu_contenders import (
    OPERANDS,
    PEER_RANKS,
    Commd,
    FlashInfer,
    Floor,
    StagingFloor,
    TorchSymmetric,
)
from timing import capture, line_up, steps_for, time_replays


def measure(variant, cell, problems, library):
    steps = steps_for(cell)
    graph, blocks = capture(variant, steps, library)
    problems[0].load(variant.operands)
    result = {"variant": variant.name, "us": time_replays(graph, steps), "blocks": blocks}
    if variant.computes_result:
        # On new data, so that nothing left over from the timing can pass.
        single, _ = capture(variant, 1, library)
        problems[1].load(variant.operands)
        line_up()
        single.replay()
        line_up()
        result["error"] = problems[1].error(variant.operands)
    return result


def run(rank, ranks, options):
    library = ctypes.CDLL(str(options.peer_library))
    client = commd.connect()
    spec = {"rank": rank, "world_size": ranks, "max_tokens": MAX_TOKENS, "hidden": MAX_HIDDEN}
    inline, daemon = (
        client.all_reduce_buffer(f"{launch}{ranks}", **spec, launch=launch, timeout=30)
        for launch in ("inline", "daemon")
    )
    contenders = {
        "floor": Floor(library),
        "floor, staging": StagingFloor(library),
        "commd inline": Commd(inline),
        "commd inline, arena": Commd(inline, ["input"]),
        "commd daemon": Commd(daemon, OPERANDS),
        "commd daemon, staged": Commd(daemon),
        "PyTorch symmetric": TorchSymmetric(),
    }
    if ranks in PEER_RANKS:
        contenders["FlashInfer"] = FlashInfer(library)
    rows = []
    for cell in grid(ranks, options):
        problems = [Problem(cell, rank, "cuda", seed) for seed in (1, 2)]
        for name, contender in contenders.items():
            tried = [measure(v, cell, problems, library) for v in contender.variants(cell)]
            best = min(tried, key=lambda result: result["us"])
            rows.append({**dataclasses.asdict(cell), "contender": name, **best, "tried": tried})
        if rank == 0:
            print(cell, *(f"{row['us']:.1f}" for row in rows[-len(contenders) :]), file=sys.stderr)
    return rows
