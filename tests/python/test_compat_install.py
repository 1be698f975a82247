"""Taking over other libraries' names, and leaving them what commd cannot serve."""

import importlib.util
import itertools
import os
import subprocess
import sys
import textwrap

import pytest

import commd.compat
from daemon import Daemon
from worker import run_group, torch

LAUNCHER = [sys.executable, "-m", "commd.compat"]
ORIGINAL_DEEP_EP = """
class Config: ...
class Buffer:
    def __init__(self, group, *arguments, **options):
        self.given = arguments, options
    @staticmethod
    def get_dispatch_config(ranks):
        return Config()
"""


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
        import commd.compat, inspect
        commd.compat.install()
        import flashinfer.comm as comm, flashinfer.comm.mnnvl as mnnvl
        print(mnnvl.TorchDistBackend.__module__, comm.MoeAlltoAll.__module__)
        from commd.compat._takeover import replaced
        for (_, name), theirs in replaced.items():
            ours = getattr(comm, name)
            assert ours.__module__.startswith("commd")
            theirs, ours = (inspect.signature(f).parameters.values() for f in (theirs, ours))
            assert [p.name for p in ours] == [p.name for p in theirs], name
            assert all(b.default in (b.empty, a.default) for a, b in zip(ours, theirs)), name
        print(len(replaced))
    """
    assert output_of(program)[-3:] == [
        "flashinfer.comm.comm_backend",
        "flashinfer.comm.trtllm_moe_alltoall",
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


def test_a_mistyped_library_is_an_error():
    done = run("print('ran')", prefix=LAUNCHER, COMMD_DISABLE="deepep")
    assert (done.returncode, done.stdout) == (2, "")
    assert "COMMD_DISABLE has 'deepep', not 1 or any of beam, deep_ep" in done.stderr


def test_a_library_that_cannot_be_imported_is_stood_in_for(tmp_path):
    (tmp_path / "deep_ep.py").write_text("import deep_ep_cpp")
    done = run("import deep_ep; print(deep_ep.Config())", prefix=LAUNCHER, path=[tmp_path])
    assert "num_sms=20" in done.stdout
    assert "standing in for deep_ep, which cannot be imported: No module named" in done.stderr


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


def ranks_with_two_daemons(w, folder, other_socket):
    sys.path.insert(0, folder)
    commd.compat.install()
    import deep_ep

    if w.rank == 1:
        os.environ["COMMD_SOCKET"] = other_socket
    assert deep_ep.Buffer(w.group, 128, low_latency_mode=True).given == (
        (128,),
        {"low_latency_mode": True},
    )
    assert type(deep_ep.Buffer.get_dispatch_config(2)) is deep_ep.Config
    with pytest.raises(commd.UnavailableError, match="differ in COMMD_SOCKET"):
        deep_ep.ElasticBuffer(w.group)  # The original has none.
    commd.compat.install(fallback=False)
    with pytest.raises(commd.UnavailableError, match="one commd cannot serve it"):
        deep_ep.Buffer(w.group)

    if w.rank == 1:
        os.environ["COMMD_SOCKET"] = f"{folder}/nothing"
        os.environ["COMMD_JOIN_TIMEOUT"] = "0.2"
    with pytest.raises(commd.UnavailableError, match=r"rank 1: .*nothing.* start"):
        deep_ep.Buffer(w.group)


def test_a_group_that_one_daemon_cannot_serve(host, tmp_path):
    (tmp_path / "deep_ep.py").write_text(ORIGINAL_DEEP_EP)
    with Daemon("host") as other:
        run_group(host, 2, [ranks_with_two_daemons], str(tmp_path), str(other.socket))


def ranks_disagree(w):
    x = torch.ones(1 + w.rank, 8)
    commd.compat.allreduce_residual_rmsnorm(w.group, x, x, x[0])
    w.meet()


def test_a_fault_ends_the_process_and_each_buffer_is_logged(host, capfd):
    with pytest.raises(AssertionError, match="rank 0 exited with 70"):
        run_group(host, 2, [ranks_disagree], launch="", COMMD_ON_FAULT="")
    assert capfd.readouterr().err.count("serves FlashInfer's fused all-reduce") == 2
