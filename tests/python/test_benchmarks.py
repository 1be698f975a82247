"""Most benchmarks need a GPU, so a change that breaks one would otherwise go unseen."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

FOLDER = Path(__file__).parents[1] / "bench"


def test_every_benchmark_imports():
    modules = ", ".join(path.stem for path in FOLDER.glob("*.py"))
    program = f"import sys; sys.path += ['{FOLDER}', '{FOLDER.parent}/support']; import {modules}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
