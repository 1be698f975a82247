"""Starts daemons of each kind: on the host, and on the GPU without MPS and with it."""

import contextlib
import signal

import pytest

from cluster import Cluster
from daemon import Daemon, has_gpu
from mps import Mps

EVERY_KIND = ["host", "cuda", "mps"]
PLAIN_KINDS = ["host", "cuda"]  # For tests that kill processes, which MPS does not allow.
FAST_KINDS = ["host", "mps"]  # For tests whose many inline calls would crawl without MPS.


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


@contextlib.contextmanager
def start_cluster(kind, count, config="", switch=None):
    require(kind)
    with contextlib.ExitStack() as stack:
        mps = stack.enter_context(Mps()) if kind == "mps" else None
        backend = "host" if kind == "host" else "cuda"
        cluster = stack.enter_context(Cluster(backend, count, mps, config, switch))
        yield cluster
        stop_soundly(cluster.nodes)
