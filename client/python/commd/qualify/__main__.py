"""Checks commd on this node under load, times it beside the libraries that are installed, and
writes a report. It starts a daemon of its own. Stop other GPU work first."""

import argparse
import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import commd
from commd import _native
from commd.qualify import _report
from commd.qualify._steps import Plan, run_steps

_MPS = "nvidia-cuda-mps-control"


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="commd-qualify", description=__doc__)
    add = parser.add_argument
    add("--ranks", type=int, help="by default one for each GPU, and at least two")
    add("--output", type=Path, default=Path("commd-report.md"), help="default: %(default)s")
    add("--check-seconds", type=float, default=20, help="for each launch mode; default: 20")
    add(
        "--time-limit",
        type=float,
        default=280,
        help="seconds, after which it only reports; default: 280",
    )
    add("--backend", choices=["auto", "cuda", "host"], default="auto")
    options = parser.parse_args()
    if options.ranks is not None and not 2 <= options.ranks <= _native.max_ranks:
        parser.error(f"--ranks {options.ranks} is outside 2 to {_native.max_ranks}")
    if not (options.check_seconds >= 0 and options.time_limit > 0):
        parser.error("--check-seconds must not be negative, and --time-limit must be above 0")
    if importlib.util.find_spec("torch") is None:
        parser.error("it needs PyTorch; run `pip install torch`")
    try:
        options.output.open("a").close()
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    return options


def _count_gpus() -> int:
    import torch

    return int(torch.cuda.device_count())


@contextlib.contextmanager
def _private_mps() -> Iterator[None]:
    """Without MPS, ranks that share a GPU take turns, and each call takes milliseconds."""
    with tempfile.TemporaryDirectory(prefix="mps", ignore_cleanup_errors=True) as folder:
        os.environ.update(CUDA_MPS_PIPE_DIRECTORY=folder, CUDA_MPS_LOG_DIRECTORY=folder)
        subprocess.run([_MPS, "-d"], check=True)
        try:
            yield
        finally:
            subprocess.run([_MPS], input="quit", text=True, check=False)


def _qualify(options: argparse.Namespace, stack: contextlib.ExitStack) -> bool:
    # The other libraries must be themselves, and commd's drop-ins must be commd.
    for name in ("COMMD_ENABLE", "COMMD_LAUNCH", "COMMD_MAX_MIB"):
        os.environ.pop(name, None)
    os.environ.update(COMMD_NO_FALLBACK="1", COMMD_ON_FAULT="raise", COMMD_TIMEOUT="30")
    gpus = 0 if options.backend == "host" else _count_gpus()
    ranks = options.ranks or min(max(gpus, 2), _native.max_ranks)
    if 0 < gpus < ranks and "CUDA_MPS_PIPE_DIRECTORY" not in os.environ and shutil.which(_MPS):
        stack.enter_context(_private_mps())
    # A PyTorch with no CUDA must not quietly qualify a GPU node's CPU.
    daemon = stack.enter_context(commd.start_daemon(backend="cuda" if gpus else options.backend))
    if not gpus and commd.connect().backend == "cuda":
        raise commd.UnavailableError("this node has GPUs, but its PyTorch cannot use them")
    plan = Plan(ranks, gpus, options.check_seconds)
    outcomes = run_steps(plan, options.time_limit)
    summary = _report.summarise(plan, outcomes)
    options.output.write_text(_report.with_details(summary, outcomes, daemon.log()))
    print(f"\n{summary}\nTo report a fault or a result, attach {options.output}")
    return _report.has_passed(outcomes)


def main() -> None:
    options = _parse()
    try:
        with contextlib.ExitStack() as stack:
            passed = _qualify(options, stack)
    except commd.Error as error:
        sys.exit(f"commd-qualify: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
