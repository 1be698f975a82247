"""worker.py RANK WORLD_SIZE SCENARIO OPTIONS: a rank on the fake GPUs. It prints how it fared."""

import ctypes
import itertools
import json
import os
import pickle
import sys
import time
from pathlib import Path

import commd
from commd import _frameworks, _native
from commd._groups import Members
from commd.compat._fallback import Offer

RANK, WORLD_SIZE, SCENARIO, OPTIONS = int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
OPTIONS = {"rank": RANK, "world_size": WORLD_SIZE, "join_timeout": 60} | json.loads(OPTIONS)
SIZES = {"max_tokens": 16, "hidden": 1024}


def empty(buffer, shape, dtype="bfloat16"):
    """No framework runs on these GPUs, so this is a bare DLPack object."""
    tensor = buffer._native.empty(shape, dtype)
    _frameworks._BY_TYPE[type(tensor)] = _frameworks._NumPy(None)
    return tensor


def add(tp, times=3):
    x = empty(tp, [16, 1024])
    for _ in range(times):
        tp.all_reduce(x, out=x, pdl=True)
    tp._native.synchronize(0)


def all_reduce():
    tp = commd.connect().all_reduce_buffer("tp", **SIZES, **OPTIONS)
    add(tp)
    return tp


def life_cycle():
    tp = all_reduce()
    tp.resize(max_tokens=4096)
    add(tp)
    tp.suspend()
    tp.resume()
    add(tp)
    tp.reset()
    add(tp)
    tp.checkpoint_prepare()
    tp.checkpoint_restore()
    add(tp)
    return tp


def checkpoint():
    """A graph is replayed before, during and after. The stand-in sees any address that is gone."""
    tp, cuda = all_reduce(), ctypes.CDLL("libcuda.so.1")
    x, graph, instance = empty(tp, [16, 1024]), ctypes.c_void_p(), ctypes.c_void_p()
    cuda.cudaSetDevice(tp.device)
    cuda.cudaStreamBeginCapture(None, 0)
    tp.all_reduce(x, out=x)
    assert cuda.cudaStreamEndCapture(None, ctypes.byref(graph)) == 0
    cuda.cudaGraphInstantiate(ctypes.byref(instance), graph, 0)
    for step in (tp.checkpoint_prepare, tp.checkpoint_restore, tp.check):
        cuda.cudaGraphLaunch(instance, None)
        cuda.cudaStreamSynchronize(None)
        step()
    add(tp)
    return tp


def moe():
    ep = commd.connect().moe_buffer("ep", **SIZES, num_experts=16, top_k=2, **OPTIONS)
    call = _native.DispatchCall(
        *(empty(ep, [16, 1024]), empty(ep, [16, 2], "int32"), None, None, None, None),
        *(_native.Arrangement("flat", None, 1, None), "none", None, None, False, []),
    )
    shape = call.shape(ep._native)
    rows, words = empty(ep, [16 * WORLD_SIZE, 1024]), empty(ep, [shape.handle_words], "int32")
    options = _native.MoeOptions(0, 0, False, False)
    call.run(ep._native, rows, None, words, None, None, None, [], options)
    ep._native.synchronize(0)
    return ep


def two_buffers():
    """The second has another rank, as an engine's groups do."""
    first = all_reduce()
    second = commd.connect().all_reduce_buffer(f"own{RANK}", rank=0, world_size=1, **SIZES)
    assert second.device == first.device
    return first


def elastic():
    return commd.connect().moe_buffer("ep", **SIZES, num_experts=16, top_k=2, **OPTIONS)


def drop_in():
    """Returns None if the engine keeps its own path. Files stand in for a process group."""
    folder, rounds = Path(os.environ["COMMD_SOCKET"]).parent, itertools.count()

    def gather(value):
        number = next(rounds)
        paths = [folder / f"gather-{number}-{rank}" for rank in range(WORLD_SIZE)]
        paths[RANK].with_suffix(".new").write_bytes(pickle.dumps(value))
        paths[RANK].with_suffix(".new").rename(paths[RANK])
        while not all(path.exists() for path in paths):
            time.sleep(0.01)
        return [pickle.loads(path.read_bytes()) for path in paths]

    def serve(offer):
        join = offer.peers.client().all_reduce_buffer
        return offer.join(join, "tp", **SIZES, device=OPTIONS["device"])

    return Offer(Members(RANK, WORLD_SIZE, gather, "numpy"), "an engine", lambda: True).take(serve)


try:
    buffer = globals()[SCENARIO]()
    if buffer is not None:
        buffer.check()
    print(json.dumps(buffer and {"launch": buffer.launch, "device": buffer.device}), flush=True)
except commd.Error as error:
    print(json.dumps({"error": f"{type(error).__name__}: {error}"}), flush=True)
sys.stdin.read()
