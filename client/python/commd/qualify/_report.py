"""The report, in Markdown that reads as well in a terminal."""

import importlib.metadata
import itertools
import math
import os
import platform
import subprocess
import textwrap
from typing import NamedTuple

from commd.qualify._steps import CHECKS, CONTENDERS, Outcome, Plan

SUM, NORM, MOE = "Sum", "Sum, residual and norm", "MoE round trip"
Outcomes = dict[str, Outcome]

_PACKAGES = ("commd", "torch", "flashinfer-python", "deep_ep", "vllm", "sglang")
_BAR_STEPS = 6  # For each doubling.


class Sizes(NamedTuple):
    hidden: int
    sum_tokens: tuple[int, ...]
    moe_tokens: tuple[int, ...]


def sizes_of(on_gpu: bool) -> Sizes:
    if on_gpu:
        return Sizes(7168, (1, 4, 16, 64, 256, 1024, 4096), (1, 4, 16, 64, 128))
    return Sizes(1024, (1, 16, 256), (1, 16))


def has_passed(outcomes: Outcomes) -> bool:
    """Another library's failure is not commd's."""
    return not any(outcomes[step].failed for step in (*CHECKS, "commd"))


def summarise(plan: Plan, outcomes: Outcomes) -> str:
    place = f"{plan.gpus} GPU{'s' if plan.gpus > 1 else ''}" if plan.gpus else "the host backend"
    result = "passed" if has_passed(outcomes) else "FAILED"
    lines = [f"# commd {result} with {plan.ranks} ranks on {place}", ""]
    if 0 < plan.gpus < plan.ranks:
        lines += [
            "Ranks share a GPU, so the times say nothing of NVLink, and NCCL goes through sockets.",
            "",
        ]
    for step, outcome in outcomes.items():
        if outcome.note:
            status = "FAILED: " if outcome.failed else "" if step in CHECKS else "not timed: "
            lines.append(f"- {step}: {status}{' '.join(outcome.note.split())}")
    for operation in (SUM, NORM, MOE):
        times = {
            name: outcomes[name].times[operation]
            for name in CONTENDERS
            if operation in outcomes[name].times
        }
        if "commd" in times:
            lines += ["", *_compare(operation, times, sizes_of(plan.gpus > 0).hidden)]
    return "\n".join(lines) + "\n"


def _compare(operation: str, times: dict[str, dict[int, float]], hidden: int) -> list[str]:
    others = [row for name, row in times.items() if name != "commd"]
    gains = {
        tokens: min(row[tokens] for row in others) / own
        for tokens, own in times["commd"].items()
        if others
    }
    rows = [
        ["tokens", *times],
        *([str(n), *(f"{row[n]:.1f}" for row in times.values())] for n in times["commd"]),
    ]
    widths = [max(4, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * (width - 1) + ":" for width in widths])
    table = ["| " + " | ".join(map(str.rjust, row, widths)) + " |" for row in rows]
    lines = [f"## {operation}", "", f"Microseconds, for bfloat16 rows of {hidden}.", "", *table, ""]
    if not gains:
        return [*lines, "No other library was timed."]
    return [*lines, "```", *_plot(gains), "```", "", _advise(operation, gains, hidden)]


def _plot(gains: dict[int, float]) -> list[str]:
    """Bars of commd's speed over that of the fastest other, on a logarithmic scale."""
    side = 3 * _BAR_STEPS
    lines = [f"tokens {'commd is slower':>{side}} | commd is faster"]
    for tokens, gain in gains.items():
        bar = "#" * min(round(abs(math.log2(gain)) * _BAR_STEPS), side)
        left, right = (bar, "") if gain < 1 else ("", bar)
        lines.append(f"{tokens:6} {left:>{side}} | {right:<{side}} {gain:.2f}x")
    return lines


def _advise(operation: str, gains: dict[int, float], hidden: int) -> str:
    runs = [list(run) for wins, run in itertools.groupby(gains, lambda n: gains[n] > 1) if wins]
    if not runs:
        return "commd should not take over at any of these sizes."
    spans = (f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
    advice = f"commd should take over at these token counts: {', '.join(spans)}."
    if operation != MOE and runs[0][0] == min(gains):
        mib = math.ceil(runs[0][-1] * hidden * 2 / 2**20 * 1000) / 1000
        advice += f" `COMMD_MAX_MIB={mib:g}` gives it every call of up to {runs[0][-1]}."
    return advice


def with_details(summary: str, outcomes: Outcomes, daemon_log: str) -> str:
    names = ("CUDA_", "NCCL_", "NVSHMEM_")
    details = {
        "Software": "\n".join([platform.platform(), *filter(None, map(_version, _PACKAGES))]),
        "Variables": "\n".join(
            f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(names)
        ),
        "GPUs": _output(
            "nvidia-smi",
            "--query-gpu=name,driver_version,memory.total,compute_mode",
            "--format=csv",
        ),
        "Topology": _output("nvidia-smi", "topo", "--matrix"),
        "Failures": "\n\n".join(f"{step}: {it.note}" for step, it in outcomes.items() if it.failed),
        "The daemon's log": daemon_log,
    }
    sections = (
        f"\n## {title}\n\n{textwrap.indent(text.rstrip(), '    ')}\n"
        for title, text in details.items()
        if text
    )
    return summary + "".join(sections)


def _version(package: str) -> str | None:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return None


def _output(*command: str) -> str:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=10, check=False
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
