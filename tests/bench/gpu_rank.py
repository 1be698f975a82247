"""What one rank's process does in the GPU benchmark."""

import ctypes
import dataclasses
import itertools
import statistics
import sys

import torch
import torch.distributed as dist

import commd
from cell import MAX_HIDDEN, MAX_TOKENS, Problem, grid
from gpu_contenders import Commd, FlashInfer, Floor, StagingFloor, TorchSymmetric

REPLAYS = 11


def capture(variant, steps, library):
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(steps):
            variant.step()
        graph.capture_end()
    blocks = None
    if variant.spinning_kernel:
        handle = ctypes.c_void_p(graph.raw_cuda_graph())
        grids = dist.get_world_size() * variant.resident_grids
        blocks = library.fit_graph(handle, variant.spinning_kernel.encode(), grids)
        if blocks == 0:
            raise RuntimeError(f"{variant.name}: cannot fit every rank's grid on the GPU")
    graph.instantiate()
    return graph, blocks


def line_up():
    """No rank may spin in a collective while another still needs the GPU for something else."""
    torch.cuda.synchronize()
    dist.barrier()


def time_replays(graph, steps, replays=REPLAYS, warm_ups=3):
    """The median over replays of microseconds a step, on the slowest rank."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    line_up()
    for _ in range(warm_ups):
        graph.replay()
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))
    slowest = torch.tensor(milliseconds * 1000 / steps)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def steps_for(cell):
    return 100 if cell.tokens <= 16 else max(5, 4096 // cell.tokens)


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
        "commd inline": Commd(inline, use_arena=False),
        "commd daemon": Commd(daemon, use_arena=True),
        "commd daemon, staged": Commd(daemon, use_arena=False),
        "FlashInfer": FlashInfer(library),
        "PyTorch symmetric": TorchSymmetric(),
    }
    rows = []
    for cell in grid(ranks):
        problems = [Problem(cell, rank, "cuda", seed) for seed in (1, 2)]
        for name, contender in contenders.items():
            tried = [measure(v, cell, problems, library) for v in contender.variants(cell)]
            best = min(tried, key=lambda result: result["us"])
            rows.append({**dataclasses.asdict(cell), "contender": name, **best, "tried": tried})
        if rank == 0:
            print(cell, *(f"{row['us']:.1f}" for row in rows[-len(contenders) :]), file=sys.stderr)
    return rows
