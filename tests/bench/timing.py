"""Capturing a GPU benchmark's steps in a graph, and timing its replays on all ranks."""

import ctypes
import itertools
import statistics
import types

import torch
import torch.distributed as dist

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


def graph_of(calls, pdl, steps, library, spinning_kernel=None):
    def step():
        for call in calls:
            call(pdl)

    variant = types.SimpleNamespace(
        name="MoE", step=step, spinning_kernel=spinning_kernel, resident_grids=1
    )
    return capture(variant, steps, library)
