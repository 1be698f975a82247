"""Taking over other libraries' names, and leaving them what commd cannot serve."""

import importlib.util
import itertools
import os
import subprocess
import sys
import textwrap
import time

import pytest

import commd.compat
from pool import run_group
from worker import torch

LAUNCHER = [sys.executable, "-m", "commd.compat"]


def run(program, *, prefix=(), path=(), **env):
    env = os.environ | env | {"PYTHONPATH": os.pathsep.join([*map(str, path), *sys.path])}
    command = [*prefix, sys.executable, "-c", textwrap.dedent(program)]
    return subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=120, check=False
    )


def output_of(program, **options):
    done = run(program, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_launcher_reaches_children_and_keeps_another_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    program = """
        import subprocess, sys
        child = "import importlib.util as u; assert u.find_spec('deep_ep'); "
        child += "from deep_ep.utils import EventOverlap; print(EventOverlap.__module__)"
        sys.stdout.flush()
        subprocess.run([sys.executable, "-c", child], check=True)
    """
    words = output_of(program, prefix=LAUNCHER, path=[tmp_path])
    assert words[-3:] == ["theirs", "theirs", "commd.compat.deep_ep._events"]
    missing = run("", prefix=[*LAUNCHER, "no-such-engine"])
    assert missing.returncode == 127
    assert "cannot run no-such-engine" in missing.stderr


def test_install_reaches_spawned_workers():
    program = """
        import multiprocessing, commd.compat
        commd.compat.install()
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(eval, ["__import__('flashinfer.comm').comm.dispose.__module__"]))
    """
    assert output_of(program)[-1] == "commd.compat._custom_ar"


@pytest.mark.skipif(not importlib.util.find_spec("flashinfer"), reason="no FlashInfer")
@pytest.mark.parametrize("first", ["", "import flashinfer.comm"])
def test_the_rest_of_flashinfer_stays(first):
    program = f"""
        {first}
        import commd.compat, sys
        commd.compat.install()
        import flashinfer.comm as comm, flashinfer.comm.mnnvl as mnnvl
        print(mnnvl.TorchDistBackend.__module__, comm.Mapping.__module__)
        from commd.compat._takeover import replaced
        for (_, name), theirs in replaced.items():
            assert getattr(comm, name).__module__.startswith("commd")
            assert getattr(sys.modules[theirs.__module__], theirs.__name__) is not theirs
        print(len(replaced))
    """
    assert output_of(program)[-3:] == [
        "flashinfer.comm.comm_backend",
        "flashinfer.comm.mapping",
        "16",
    ]


@pytest.mark.parametrize(
    ("value", "found"), [("1", "False"), ("beam, deep_ep", "False"), ("vllm", "True")]
)
def test_libraries_can_be_left_alone(value, found):
    program = "import importlib.util; print(bool(importlib.util.find_spec('deep_ep')))"
    assert output_of(program, prefix=LAUNCHER, COMMD_DISABLE=value) == [found]


def test_vllm_is_not_shown_a_flashinfer_that_is_not_there(tmp_path):
    (tmp_path / "vllm.py").touch()
    (tmp_path / "flashinfer.py").write_text("import its_kernels")
    assert (
        "No module named 'its_kernels'"
        in run("import flashinfer", prefix=LAUNCHER, path=[tmp_path]).stderr
    )


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("COMMD_DISABLE", "deepep", "COMMD_DISABLE has 'deepep', not 1 or any of beam, deep_ep"),
        ("COMMD_MAX_MIB", "8MB", "COMMD_MAX_MIB is '8MB', not a number of MiB"),
        ("COMMD_MAX_MIB", "nan", "COMMD_MAX_MIB is 'nan', not a number of MiB"),
        ("COMMD_NO_FALLBACK", "maybe", "COMMD_NO_FALLBACK is 'maybe', which is neither 1 nor 0"),
    ],
)
def test_a_mistyped_variable_is_an_error(variable, value, message):
    done = run("print('ran')", prefix=LAUNCHER, **{variable: value})
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_the_plugin_does_nothing_until_it_is_turned_on(tmp_path):
    (tmp_path / "deep_ep.py").write_text("class Buffer: ...")
    (tmp_path / "vllm.py").write_text("from deep_ep import Buffer")
    program = """
        import os, sys, vllm, commd_plugin
        commd_plugin.activate()
        print("commd" in sys.modules, vllm.Buffer.__module__.partition(".")[0])
        print(os.environ["VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"])
    """
    options = {"path": [tmp_path], "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY": "MY_"}
    assert output_of(program, **options) == ["False", "deep_ep", "MY_"]
    assert output_of(program, **options, COMMD_ENABLE="True ") == ["True", "commd", "MY_,COMMD_"]


@pytest.mark.parametrize(
    ("source", "why"), [("import deep_ep_cpp", "No module named"), ("assert 0, 'no NIC'", "no NIC")]
)
def test_a_library_that_cannot_be_imported_is_stood_in_for(tmp_path, source, why):
    (tmp_path / "deep_ep.py").write_text(source)
    done = run("import deep_ep; print(deep_ep.Config())", prefix=LAUNCHER, path=[tmp_path])
    assert "num_sms=20" in done.stdout
    assert f"standing in for deep_ep, which cannot be imported: {why}" in done.stderr


@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="no Paddle")
@pytest.mark.parametrize("order", list(itertools.permutations(["grpc", "torch", "paddle"]))[::2])
def test_it_loads_beside_grpc_torch_and_paddle(host, order):
    place = ["grpc", "torch", "paddle"].index(order[0]) * 3 // 2  # First, second or last.
    program = f"""
        import {", ".join([*order[:place], "commd.compat", *order[place:]])}
        sizes = dict(rank=0, world_size=1, max_tokens=1, hidden=8, dtype="float32")
        with commd.connect().all_reduce_buffer("tp", **sizes) as tp:
            print(*(int(tp.all_reduce(x).sum()) for x in (torch.ones(8), paddle.ones([8]))))
        grpc.channel_ready_future(grpc.insecure_channel("unix:{host.socket}")).result(20)
    """
    assert output_of(program, **host.env)[-2:] == ["8", "8"]


def ranks_disagree(w):
    x = torch.ones(1 + w.rank, 8)
    commd.compat.allreduce_residual_rmsnorm(w.group, x, x, x[0])
    w.meet()


def test_a_fault_ends_the_process_and_each_buffer_is_logged(host, capfd):
    with pytest.raises(AssertionError, match="rank 0 exited with 70"):
        run_group(host, 2, [ranks_disagree], launch="", COMMD_ON_FAULT="")
    assert capfd.readouterr().err.count("serves FlashInfer's fused all-reduce") == 2


def one_rank_leaves_early(w):
    x = torch.ones(2, 8)
    commd.compat.allreduce_residual_rmsnorm(w.group, x, x, x[0])
    if w.rank == 1:
        os._exit(0)
    time.sleep(2)
    return "went on"


def test_a_rank_that_has_finished_does_not_end_its_idle_peers(host):
    results = run_group(host, 2, [one_rank_leaves_early], may_die=[1], COMMD_ON_FAULT="")
    assert results == ["went on", None]
