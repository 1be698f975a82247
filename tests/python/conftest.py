import contextlib

import pytest

from backends import EVERY_KIND, FAST_KINDS, PLAIN_KINDS, start, start_cluster
from scripted import Scripted


def pytest_addoption(parser):
    parser.addoption("--chaos-events", type=int, default=40, help="for each run of test_chaos.py")
    parser.addoption("--chaos-seed", type=int, default=1)
    parser.addoption("--cycles", type=int, default=300, help="of creating and destroying")


@pytest.fixture(params=EVERY_KIND)
def node(request):
    with start(request.param) as daemon:
        yield daemon


@pytest.fixture(params=PLAIN_KINDS)
def plain_node(request):
    with start(request.param) as daemon:
        yield daemon


@pytest.fixture(params=FAST_KINDS)
def fast_node(request):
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

    def make(kind, count, config="", switch=None):
        cluster = stack.enter_context(start_cluster(kind, count, config, switch))

        def spawn_on(node):
            worker = Scripted(cluster.nodes[node])
            stack.callback(worker.kill)
            return worker

        cluster.spawn = spawn_on
        return cluster

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture(scope="module")
def pool():
    from pool import Pool  # It needs PyTorch.

    with contextlib.closing(Pool()) as shared:
        yield shared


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
