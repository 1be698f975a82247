import json
import os
import re
import subprocess
import sys

import pytest

from daemon import BIN, ROOT
from manual import code_in, run_shell_in
from programs import run


def test_the_cpp_example_runs_on_libcommd(host, launch):
    env = os.environ | host.env | {"COMMD_LAUNCH": launch}
    ranks = [
        subprocess.Popen(
            [BIN / "all_reduce_example", rank, "3"], env=env, stdout=subprocess.PIPE, text=True
        )
        for rank in "012"
    ]
    for rank, process in enumerate(ranks):
        assert process.communicate(timeout=60)[0] == f"rank {rank}: residual 16, normed 2\n"


def run_python_in(page, folder):
    pytest.importorskip("torch")
    (folder / "example.py").write_text(code_in(page, "python"))
    return run(sys.executable, folder / "example.py")


def test_the_readmes_example_runs(tmp_path):
    output = run_python_in("README.md", tmp_path)
    assert sorted(re.findall(r"rank (\d): 3\.0", output)) == ["0", "1"]


def test_the_tutorials_model_matches_and_outlives_a_mistake(tmp_path):
    output = run_python_in("docs/tutorial-api.md", tmp_path)
    assert output.count("matches the whole model") == 6
    assert output.count("ranks disagree") == 2
    assert output.count("after the reset, 1 + 1 = 2") == 2


def test_a_sharded_moe_block_matches_the_whole_one(node, launch):
    pytest.importorskip("transformers")
    command = [sys.executable, ROOT / "client/examples/expert_parallel.py", "--launch", launch]
    output = run(*command, env=os.environ | node.env)
    assert f"3 ranks, {node.backend} backend, {launch} launch" in output
    assert "prefill and decode match on every rank" in output


def test_a_sharded_model_generates_the_same_tokens(node, launch):
    pytest.importorskip("transformers")
    script = ROOT / "client/examples/tensor_parallel.py"
    command = [sys.executable, script, "--seeded", "--new-tokens", "12", "--launch", launch]
    output = run(*command, env=os.environ | node.env)
    assert f"3 ranks, {node.backend} backend, {launch} launch" in output
    assert "all 12 tokens match on every rank" in output


@pytest.mark.timeout(600)
def test_the_tutorial_finds_a_slow_rank_and_the_text_outlives_it(plain_node, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "client").symlink_to(ROOT / "client")
    output = run_shell_in("docs/tutorial-slow-rank.md", tmp_path, plain_node.env)
    assert re.search(r"(?m)^tp0 +ready +3/3 .* rank 1 \(\d+%\)", output)
    assert "rank 1 was killed" in output
    assert "all 40 tokens match on every rank" in output

    def slices(file):
        events = json.loads((tmp_path / file).read_text())["traceEvents"]
        return [event for event in events if event["ph"] == "X"]

    long = [s["name"] for s in slices("trace.json") if s["cat"] == "wait" and s["dur"] > 400_000]
    assert long.count("waiting for rank 1") >= 10
    assert {s["tid"] for s in slices("death.json")} == {1, 2, 3}
