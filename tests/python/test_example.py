import os
import subprocess
import sys

import pytest

from daemon import ROOT

pytest.importorskip("transformers")


def test_a_sharded_model_generates_the_same_tokens(node, launch):
    script = ROOT / "client/examples/tensor_parallel.py"
    command = [sys.executable, script, "--seeded", "--new-tokens", "12", "--launch", launch]
    result = subprocess.run(command, env=os.environ | node.env, capture_output=True, text=True, check=False)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert f"3 ranks, {node.backend} backend, {launch} launch" in result.stdout
    assert "all 12 tokens match on every rank" in result.stdout
