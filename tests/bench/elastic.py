"""Measures what elastic and balanced MoE cost, and writes elastic.json.

The kernels' figures need a GPU and MPS. Recovery runs on either backend, and without MPS, under
which no client may be killed.
"""

import argparse
import json
import random
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

import torch
import torch.distributed as dist

import commd
import elastic_steps
import moe_contenders as contenders
from daemon import BIN, Daemon
from moe_contenders import EXPERTS, HIDDEN, MAX_TOKENS, RANKS, TOP_K
from mps import Mps
from scripted import Scripted, together
from sharing import run_group
from timing import graph_of, time_replays

SMS = 16
PADDING, SLOTS, EXPERT_VALUES = 128, 4, 2048 * HIDDEN


def timer(steps, *calls):
    graph = graph_of(calls, None, steps, None)[0]
    return lambda: time_replays(graph, steps)


def membership_cost(buffers):
    """The two buffers take turns, so that drift reaches both."""
    for layout, count in (("flat", 4096), ("flat", 128), ("batched", 128), ("batched", 1)):
        case = contenders.Case("inline", layout, count, tensors="arena" if layout == "flat" else "")
        tokens = contenders.Tokens(case)
        pairs = [contenders.Commd(ep, case, tokens) for ep in buffers]
        steps = 5 if count > 128 else 40
        timers = [timer(steps, pair.dispatch, pair.combine) for pair in pairs]
        times = [[time_it() for time_it in timers] for _ in range(3)]
        fixed, elastic = map(statistics.median, zip(*times, strict=True))
        yield {"layout": layout, "tokens": count, "fixed_us": fixed, "elastic_us": elastic}


def over_ranks(value):
    values = [None] * RANKS
    dist.all_gather_object(values, int(value))
    return values


def balance_cost(ep, weights, routing):
    t = contenders.Tokens(contenders.Case("inline", "grouped", MAX_TOKENS, routing=routing))
    if routing == "hot":  # Every token also names expert 0.
        t.ids[:, 0] = torch.where((t.ids == 0).any(1), t.ids[:, 0], 0)
    unbalanced = over_ranks(ep.count_rows(t.ids, layout="grouped").rows)
    options = {"slots": SLOTS, "alignment": PADDING}
    plan = ep.balance(t.ids, **options)
    sent = {"handle": plan, "scales": t.scales, "sm_budget": SMS}
    got = ep.dispatch(t.x, None, t.weights, **sent)
    results = t.out.new_empty(got.x.shape)
    contenders.decode(got.x, got.scales, results)
    ep.combine(results, got.handle, "dispatched", out=t.out, sm_budget=SMS)
    if not t.is_right():
        raise RuntimeError(f"{routing} routing gave a wrong result")
    calls = {
        "plan_us": lambda _: ep.balance(t.ids, **options),
        "dispatch_us": lambda _: ep.dispatch(t.x, None, t.weights, out=got, **sent),
        "prefetch_us": lambda _: ep.prefetch(plan, weights, sm_budget=SMS),
    }
    return {
        "routing": routing,
        "mean_rows": statistics.mean(unbalanced),
        "busiest_unbalanced": max(unbalanced),
        "busiest": max(over_ranks(plan.group_rows.sum())),
        "busiest_padded": max(over_ranks(plan.rows)),
        "experts_copied": sum(over_ranks((plan.slot_experts >= 0).sum())),
    } | {name: timer(5, call)() for name, call in calls.items()}


def rank_main(rank, ranks):
    spec = {"max_tokens": MAX_TOKENS, "hidden": HIDDEN, "num_experts": EXPERTS, "top_k": TOP_K}
    spec |= {"rank": rank, "world_size": ranks, "launch": "inline", "timeout": 30}
    buffers = [
        commd.connect().moe_buffer(f"ep{int(on)}", mask_lost=on, **spec) for on in (False, True)
    ]
    results = {"membership": list(membership_cost(buffers))}
    ep = buffers[0]
    weights = ep.expert_weights([EXPERT_VALUES], "float8_e4m3fn", slots=SLOTS)
    routings = ("uniform", "skewed", "hot")
    results["balanced"] = [balance_cost(ep, weights, routing) for routing in routings]
    return results


def recovery(backend, launch, trials):
    """From SIGKILL until the last survivor has ended a whole step without the dead rank."""
    spec = elastic_steps.spec(3) | {"launch": launch, "mask_lost": True}
    with Daemon(backend) as daemon:
        survivors, victims = ([Scripted(daemon) for _ in range(count)] for count in (2, trials))
        times = []
        for trial, victim in enumerate(victims):
            new = [victim] if trial else [*survivors, victim]
            for rank, worker in enumerate(new, 3 - len(new)):
                worker.begin_join(rank, 3, **spec)
            if trial:
                together(survivors, "tp.change_members(add=[2])")
            for worker in new:
                worker.result()
            together(new, "steps = make_steps()")
            together([*survivors, victim], "steps.checked()")
            for worker in (*survivors, victim):
                worker.begin("steps.run_until_without(2)")
            time.sleep(0.2 + random.random() / 10)
            killed = time.monotonic()
            victim.kill()
            times.append(1e3 * (max(worker.result()[1] for worker in survivors) - killed))
        start = time.monotonic()
        together(survivors, "[steps.checked() for _ in range(10)]")
        step_ms = 1e2 * (time.monotonic() - start)
        for worker in survivors:
            worker.kill()
    summary = {"median_ms": statistics.median(times), "worst_ms": max(times), "step_ms": step_ms}
    return {"backend": backend, "launch": launch} | summary


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=BIN.parent / "bench")
    parser.add_argument("--trials", type=int, default=10, help="kills for each launch mode")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results = {}
    if Mps.available():
        with Mps() as mps, Daemon("cuda", mps) as daemon:
            device = daemon.json("devices")["devices"][0]
            results = run_group(daemon, rank_main, RANKS)
        print(device["name"], json.dumps(results, indent=1), flush=True)
    backend = "cuda" if Mps.available() else "host"
    results["recovery"] = [recovery(backend, mode, options.trials) for mode in ("inline", "daemon")]
    print(json.dumps(results["recovery"], indent=1))
    (options.out / "elastic.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
