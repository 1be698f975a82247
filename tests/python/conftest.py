import contextlib
import signal

import pytest

from cluster import Cluster
from daemon import Daemon, has_gpu
from mps import Mps
from scripted import Scripted


def pytest_addoption(parser):
    parser.addoption("--chaos-events", type=int, default=40, help="for each run of test_chaos.py")
    parser.addoption("--chaos-seed", type=int, default=1)
    parser.addoption("--cycles", type=int, default=300, help="of creating and destroying")


def stop_soundly(daemons):
    print(*(daemon.log() for daemon in daemons), sep="\n")
    for daemon in daemons:
        assert daemon.stop() in (0, -signal.SIGKILL), "the daemon crashed"


def require(kind):
    if kind != "host" and not has_gpu():
        pytest.skip("no GPU")
    if kind == "mps" and not Mps.available():
        pytest.skip("no MPS")
    if kind == "cuda" and Mps.inherited():
        pytest.skip("the environment turns MPS on")


@contextlib.contextmanager
def start(kind):
    require(kind)
    with contextlib.ExitStack() as stack:
        mps = stack.enter_context(Mps()) if kind == "mps" else None
        daemon = stack.enter_context(Daemon("host" if kind == "host" else "cuda", mps))
        yield daemon
        stop_soundly([daemon])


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


@pytest.fixture(params=["host", "mps"])
def fast_node(request):
    """For tests whose many inline calls would crawl on a GPU without MPS."""
    with start(request.param) as daemon:
        yield daemon


@pytest.fixture(params=["mps"])
def mps_node(request):
    with start(request.param) as daemon:
        yield daemon


@pytest.fixture
def host():
    with start("host") as daemon:
        yield daemon


@pytest.fixture
def make_cluster():
    """Starts `count` daemons of a kind, and gives a way to start scripted workers on them."""

    def make(kind, count, config=""):
        require(kind)
        mps = stack.enter_context(Mps()) if kind == "mps" else None
        cluster = stack.enter_context(
            Cluster("host" if kind == "host" else "cuda", count, mps, config)
        )
        stack.callback(stop_soundly, cluster.nodes)

        def spawn_on(node):
            worker = Scripted(cluster.nodes[node])
            stack.callback(worker.kill)
            return worker

        cluster.spawn = spawn_on
        return cluster

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture(params=["inline", "daemon"])
def launch(request):
    return request.param


@pytest.fixture
def spawn(request):
    """Starts scripted workers, and kills them afterwards."""
    daemon = request.getfixturevalue("host" if "host" in request.fixturenames else "plain_node")
    workers = []

    def start_one(prefix=()):
        workers.append(Scripted(daemon, prefix))
        return workers[-1]

    yield start_one
    for worker in workers:
        worker.kill()


@pytest.fixture
def spawn_group(spawn):
    def start_all(world_size, **options):
        group = [spawn().begin_join(rank, world_size, **options) for rank in range(world_size)]
        assert [worker.result() for worker in group] == [None] * world_size
        return group

    return start_all
