"""Running the code in a page of the manual, as it is written."""

import contextlib
import os
import re
import signal
import subprocess
import sys

from daemon import BIN, ROOT


def code_in(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def run_shell_in(page, folder, env):
    """Its output. Programs in `folder` come first, and none that it starts outlives it."""
    path = [folder, BIN, os.path.dirname(sys.executable), os.environ["PATH"]]
    log = folder / "shell.log"
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-ec", code_in(page, "bash")],
            env=os.environ | env | {"PATH": os.pathsep.join(map(str, path))},
            cwd=folder,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        assert shell.wait() == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        for each in folder.glob("*.log"):
            print(f"{each.name}:\n{each.read_text(errors='replace')[-5000:]}")
    return log.read_text()
