import contextlib
import functools
import shutil
import subprocess

import pytest

from daemon import Daemon
from mps import Mps


@functools.cache
def has_gpu():
    tool = shutil.which("nvidia-smi")
    return tool and subprocess.run([tool, "-L"], capture_output=True, check=False).returncode == 0


@contextlib.contextmanager
def start(kind):
    if kind != "host" and not has_gpu():
        pytest.skip("no GPU")
    if kind == "mps" and not Mps.available():
        pytest.skip("no MPS")
    if kind == "cuda" and Mps.inherited():
        pytest.skip("the environment turns MPS on")
    with contextlib.ExitStack() as stack:
        mps = stack.enter_context(Mps()) if kind == "mps" else None
        daemon = stack.enter_context(Daemon("host" if kind == "host" else "cuda", mps))
        yield daemon
        print(daemon.log())


@pytest.fixture(params=["host", "cuda", "mps"])
def node(request):
    """A daemon on each backend; on the GPU, without MPS and with it."""
    with start(request.param) as daemon:
        yield daemon


@pytest.fixture(params=["host", "cuda"])
def plain_node(request):
    """For tests that kill processes, which MPS does not allow."""
    with start(request.param) as daemon:
        yield daemon


@pytest.fixture
def host():
    with start("host") as daemon:
        yield daemon


@pytest.fixture(params=["inline", "daemon"])
def launch(request):
    return request.param
