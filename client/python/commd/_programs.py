"""The programs that come with the package."""

import os
import signal
import sys
from pathlib import Path


def path_of(program: str) -> Path:
    return Path(__file__).with_name("bin") / program


def _become(program: str) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    os.execv(path_of(program), [program, *sys.argv[1:]])


def run_commd() -> None:
    _become("commd")


def run_commctl() -> None:
    _become("commctl")
