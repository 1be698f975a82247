"""One rank of the elastic chaos test: checked steps for ever. It joins again if it is masked.

Usage: elastic_chaos_worker.py RANK WORLD_SIZE FIRST_RANKS LAUNCH COUNTS_FILE
"""

import json
import mmap
import sys

import numpy as np

import commd
from chaos_worker import error_of, persist
from elastic_steps import Steps, spec


def serve(ep, counts):
    steps = Steps(ep)
    while ep.rank in ep.members.ranks:
        try:
            if isinstance(steps.checked(), list):
                counts[ep.rank] += 1
        except commd.Error as error:
            print(f"rank {ep.rank}: {error}", flush=True)
            while ep.rank in ep.members.ranks and error_of(ep.reset):
                pass
            continue
        # A rank whose step was spoiled may not have heard, and the others then give up.
        if steps.agreed:
            error_of(lambda: ep.change_members(add=steps.agreed, timeout=2))


def main(rank, world_size, first_ranks, launch, counts_path):
    with open(counts_path, "r+b") as file:
        counts = np.frombuffer(mmap.mmap(file.fileno(), 0), np.int64)
    options = spec(world_size) | {"rank": rank, "world_size": world_size, "launch": launch}
    options |= {"mask_lost": True, "first_ranks": first_ranks}
    while True:
        with persist(lambda: commd.connect().moe_buffer("tp", **options)) as ep:
            error_of(serve, ep, counts)
        options["first_ranks"] = [(rank + 1) % world_size]


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3]), *sys.argv[4:])
