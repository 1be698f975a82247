"""Fails if a source file includes a later folder than its own, or if a folder grows too large."""

import collections
import re
import subprocess
import sys
from pathlib import Path

SHARED = """
    kernels/base kernels/core kernels/quant kernels/all_reduce kernels/moe kernels/router
    kernels/relay proto proto/platform proto/ipc
""".split()  # noqa: SIM905
DAEMON = """
    daemon/spec daemon/config daemon/auth daemon/memory daemon/executor daemon/relay daemon/group
    daemon/buffer daemon/registry daemon/server daemon
""".split()  # noqa: SIM905
CLIENT = """
    client/include client/process client/ops client/memory client/handoff client/launch
    client/control client/api client/cli client/python client/examples
""".split()  # noqa: SIM905
MOST_FILES = 40


def layer_of(path: Path) -> str:
    """A folder below the second level belongs to its parent."""
    return "/".join(path.parent.parts[:2])


def find_problems(sources: list[Path]) -> list[str]:
    problems = []
    for path in sources:
        order = SHARED + (CLIENT if path.parts[0] == "client" else DAEMON)
        if layer_of(path) not in order:
            problems.append(f"{path}: its folder is not listed in {__file__}")
            continue
        allowed = order[: order.index(layer_of(path)) + 1]
        for header in re.findall(r'#include "((?!commd/).+)"', path.read_text()):
            if Path(header).exists() and layer_of(Path(header)) not in allowed:
                problems.append(f"{path} may not include {header}")
    for folder, count in collections.Counter(path.parent for path in sources).items():
        if count > MOST_FILES:
            problems.append(f"{folder} has {count} source files; split it")
    return problems


if __name__ == "__main__":
    patterns = ["*.h", "*.cc", "*.cu", "*.cuh", ":!tests"]
    listed = subprocess.check_output(["git", "ls-files", *patterns], text=True)
    sys.exit("\n".join(find_problems([Path(line) for line in listed.splitlines()])) or None)
