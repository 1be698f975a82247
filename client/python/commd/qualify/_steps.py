"""Runs each step on all ranks. One that fails or hangs costs only itself: the ranks start again."""

import contextlib
import multiprocessing
import multiprocessing.connection
import signal
import tempfile
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

CHECKS = {"Checks with default settings": "auto", "Checks under daemon launch": "daemon"}
CONTENDERS = ("commd", "NCCL", "PyTorch symmetric", "FlashInfer", "DeepEP")
# Enough to start PyTorch on every GPU, or for a library to compile its kernels.
_STEP_SECONDS = 100


class Plan(NamedTuple):
    ranks: int
    gpus: int
    """0 on the host backend."""
    check_seconds: float


class NotHereError(Exception):
    """A library is not installed, or is not for this machine. Every rank raises it."""


@dataclass
class Outcome:
    note: str = ""
    failed: bool = False
    times: dict[str, dict[int, float]] = field(default_factory=dict)
    """Microseconds on the slowest rank, by operation and token count."""


def _serve(rank: int, plan: Plan, folder: str, pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    from commd.qualify import _checks, _timing
    from commd.qualify._rank import Rank

    me = None
    while step := pipe.recv():
        try:
            me = me or Rank(rank, plan, folder)
            if step in CHECKS:
                pipe.send(Outcome(_checks.run(me, CHECKS[step], plan.check_seconds)))
            else:
                pipe.send(Outcome(times=_timing.run(me, step)))
        except NotHereError as error:
            pipe.send(Outcome(str(error)))
        except Exception as error:
            pipe.send(Outcome(f"rank {rank}: {type(error).__name__}: {error}", failed=True))


class _Ranks:
    def __init__(self, plan: Plan) -> None:
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory(prefix="commd")
        self._pipes, self._processes = [], []
        for rank in range(plan.ranks):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, plan, self._folder.name, theirs))
            process.daemon = True
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, step: str, seconds: float) -> Outcome:
        deadline, waiting, outcome = time.monotonic() + seconds, list(self._pipes), Outcome()
        try:
            for pipe in waiting:
                pipe.send(step)
            while waiting and not outcome.failed:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                if not ready:
                    return Outcome(f"it did not finish in {seconds:.0f} s", failed=True)
                pipe = next(pipe for pipe in waiting if pipe in ready)
                waiting.remove(pipe)
                outcome = pipe.recv()
        except (EOFError, OSError):
            return Outcome("a rank crashed", failed=True)
        return outcome

    def stop(self, grace_seconds: float) -> None:
        deadline = time.monotonic() + grace_seconds
        for pipe in self._pipes:
            with contextlib.suppress(OSError):  # Its rank has died.
                pipe.send(None)
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
        self._folder.cleanup()


def run_steps(plan: Plan, time_limit: float) -> dict[str, Outcome]:
    deadline = time.monotonic() + time_limit
    outcomes: dict[str, Outcome] = {}
    ranks = None
    try:
        for step in (*CHECKS, *CONTENDERS):
            left = deadline - time.monotonic()
            if left <= 0:
                outcomes[step] = Outcome("there was no time left; raise --time-limit", failed=True)
                continue
            print(f"{step if step in CHECKS else f'Timing {step}'} ...", flush=True)
            ranks = ranks or _Ranks(plan)
            outcomes[step] = ranks.run(step, min(left, _STEP_SECONDS + plan.check_seconds))
            if outcomes[step].failed:
                ranks.stop(2)
                ranks = None
    finally:
        if ranks is not None:
            ranks.stop(10)
    return outcomes
