"""Measures changes to a buffer, the noticing of faults, and the daemon's own costs."""

import argparse
import os
import signal
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

from daemon import Daemon, wait_until
from scripted import Scripted, together

RANKS = 8
SPEC = {"max_tokens": 2048, "hidden": 7168, "dtype": "float16"}


def show(what, seconds):
    median, worst = statistics.median(seconds) * 1e3, max(seconds) * 1e3
    print(f"| {what} | {median:.2f} | {worst:.2f} |", flush=True)


def timed(workers, expression):
    """From when the last worker begins until the last has finished."""
    spans = together(workers, f"[time.monotonic(), {expression}, time.monotonic()]")
    return max(span[2] for span in spans) - max(span[0] for span in spans)


def measure_changes(group, launch, repeats):
    steps = {
        "grow to 4096 tokens": (group[:1], "tp.resize(max_tokens=4096)"),
        "shrink to 1024 tokens": (group, "tp.resize(max_tokens=1024)"),
        "suspend": (group, "tp.suspend()"),
        "resume": (group, "tp.resume()"),
    }
    times = {name: [] for name in steps}
    for _ in range(repeats):
        for name, step in steps.items():
            times[name].append(timed(*step))
            if name != "suspend":
                assert together(group, "total()") == [RANKS] * RANKS
    for name, seconds in times.items():
        show(f"`{launch}`: {name}", seconds)


def measure_kills(group, spares, launch):
    times = []
    for spare in spares:
        for survivor in group[1:]:
            survivor.begin("total()")
        time.sleep(0.1)
        start = time.monotonic()
        group[0].process.kill()
        assert all("went away" in survivor.result() for survivor in group[1:])
        times.append(time.monotonic() - start)
        group[0].kill()
        group[0] = spare.begin_join(0, RANKS, **SPEC)
        assert [*together(group[1:], "tp.reset() and None"), group[0].result()] == [None] * RANKS
    show(f"`{launch}`: from a kill until every survivor has its error", times)


def measure_restarts(daemon, group, launch, repeats):
    times = []
    for _ in range(repeats):
        daemon.restart(signal.SIGKILL)
        start = time.monotonic()
        wait_until(lambda: daemon.state() == "ready")
        times.append(time.monotonic() - start)
        assert together(group, "total()") == [RANKS] * RANKS
    show(f"`{launch}`: from a new daemon's start until all ranks are back", times)


def idle_share(daemon):
    def ticks():
        fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    time.sleep(1)
    before, seconds = ticks(), 10
    time.sleep(seconds)
    return (ticks() - before) / os.sysconf("SC_CLK_TCK") / seconds


def measure_scale(daemon, repeats):
    """Through commctl, less the time that it takes to do nothing."""

    def run(*args):
        start = time.monotonic()
        assert daemon.ctl(*args).returncode == 0
        return time.monotonic() - start

    spec = ["--world-size=1", "--max-tokens=1", "--hidden=1"]
    empty = statistics.median(run("list") for _ in range(repeats))
    for count in range(100, 1001, 100):
        creates = [run("create", f"b{count}-{index}", *spec) for index in range(100)]
        if count in (100, 1000):
            show(f"`commctl create`, up to buffer {count}", creates)
            show(
                f"`commctl list`, for each 100 of {count} buffers",
                [(run("list") - empty) * 100 / count for _ in range(repeats)],
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cuda", "host"], default="host")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--no-overheads", action="store_true", help="skip idling and 1000 buffers")
    options = parser.parse_args()
    backend, repeats = options.backend, options.repeats
    print("| milliseconds | median | worst |\n| :--- | ---: | ---: |")
    idle = {}
    for launch in ("inline", "daemon"):
        with Daemon(backend) as daemon:
            group = [
                Scripted(daemon).begin_join(rank, RANKS, launch=launch, **SPEC)
                for rank in range(RANKS)
            ]
            spares = [Scripted(daemon) for _ in range(repeats)]
            try:
                assert [worker.result() for worker in group] == [None] * RANKS
                together(spares, "'has started'")
                measure_changes(group, launch, repeats)
                measure_kills(group, spares, launch)
                measure_restarts(daemon, group, launch, repeats)
                if not options.no_overheads:
                    idle[f"one `{launch}` buffer"] = idle_share(daemon)
            finally:
                for worker in group + spares:
                    worker.kill()
    if options.no_overheads:
        return
    with Daemon(backend) as daemon:
        measure_scale(daemon, repeats)
        idle["1000 buffers with no workers"] = idle_share(daemon)
    print(
        "\nIdle, of a core:", "; ".join(f"{share:.1%} with {what}" for what, share in idle.items())
    )


if __name__ == "__main__":
    main()
