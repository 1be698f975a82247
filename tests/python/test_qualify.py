import os
import re
import subprocess
import sys

import pytest

from commd.qualify import _report
from commd.qualify._steps import CHECKS, CONTENDERS, Outcome, Plan

pytest.importorskip("torch")

# Packages of these names, which make the libraries' calls on commd's drop-ins.
LIBRARIES = {
    "flashinfer/__init__.py": "",
    "flashinfer/comm/__init__.py": "from commd.compat.flashinfer_comm import *",
    "flashinfer/comm/mnnvl.py": "def TorchDistBackend(group): return None",
    "deep_ep.py": "from commd.compat.deep_ep import Buffer",
}
WRONG_SUM = """
import commd
right = commd.AllReduceBuffer.reduce_scatter
def wrong(self, *arguments):
    return right(self, *arguments) + (self.rank == 1 and self.launch == "daemon")
commd.AllReduceBuffer.reduce_scatter = wrong
"""


def qualify(folder, files, *arguments):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    env = os.environ | {"PYTHONPATH": f"{folder}:{os.environ.get('PYTHONPATH', '')}"}
    command = [
        sys.executable,
        "-m",
        "commd.qualify",
        "--backend=host",
        "--check-seconds=1",
        *arguments,
    ]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)


def test_it_checks_times_and_reports(tmp_path):
    result = qualify(tmp_path, LIBRARIES)
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "commd-report.md").read_text()
    for text in (result.stdout, report):
        assert "# commd passed with 2 ranks on the host backend" in text
        assert text.count("match the reference") == 2
        assert "NCCL: not timed: it needs a GPU" in text
        assert len(re.findall(r"\| +commd \| +(FlashInfer|DeepEP) \|", text)) == 3
        assert text.count("commd is slower | commd is faster") == 3
    assert "joined, of uid" in report


def test_a_wrong_number_fails_it_and_a_library_that_crashes_costs_only_its_own_times(tmp_path):
    crashes = {"flashinfer/comm/__init__.py": "import os; os._exit(9)"}
    result = qualify(tmp_path, LIBRARIES | crashes | {"sitecustomize.py": WRONG_SUM}, "--output=r")
    assert result.returncode == 1, result.stdout + result.stderr
    report = (tmp_path / "r").read_text()
    assert report.startswith("# commd FAILED")
    assert re.search(r"daemon launch: FAILED: rank .*a (scatter|gather) is wrong in", report)
    assert "FlashInfer: FAILED: a rank crashed" in report
    assert re.search(r"\| +commd \| +DeepEP \|", report)


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--ranks=17", "outside 2 to 16"),
        ("--output=no/such", "cannot write"),
        ("--time-limit=nan", "above 0"),
    ],
)
def test_bad_arguments_are_refused_at_once(tmp_path, argument, words):
    result = qualify(tmp_path, {}, argument)
    assert result.returncode == 2
    assert words in result.stderr


def test_the_advice_is_where_commd_beats_every_other():
    outcomes = {step: Outcome() for step in (*CHECKS, *CONTENDERS)}
    tokens = [1, 4, 16, 64, 256]
    for name, times in {
        "commd": [1, 2, 4, 9, 9],
        "NCCL": [8, 8, 8, 8, 18],
        "FlashInfer": [2, 3, 5, 20, 20],
    }.items():
        outcomes[name].times[_report.SUM] = dict(zip(tokens, times, strict=True))
    text = _report.summarise(Plan(8, 8, 0), outcomes)
    assert "token counts: 1 to 16, 256. `COMMD_MAX_MIB=0.219`" in text  # 16 x 7168 x 2 bytes.
    assert re.search(r"\n +1 +\| #{6} +2.00x\n", text)
    assert re.search(r"\n +64 +# \| +0.89x\n", text)
