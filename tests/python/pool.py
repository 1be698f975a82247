"""Runs scenarios: functions that take a `Worker`, and that every rank runs at once."""

import contextlib
import gc
import multiprocessing
import os
import tempfile

import pytest

import ranks
from backends import EVERY_KIND, start, start_cluster
from worker import Worker, torch

GROUP_ENV = {
    "COMMD_ON_FAULT": "raise",
    "COMMD_TIMEOUT": "30",
    "COMMD_JOIN_TIMEOUT": "30",
    "GLOO_SOCKET_IFNAME": "lo",
}
_worker = None


def _run(rank, scenarios, args, leaves):
    global _worker
    world_size, launch, barrier, sockets, store = ranks.inherited
    if _worker is None:
        os.environ["COMMD_SOCKET"] = str(sockets[rank * len(sockets) // world_size])
        _worker = Worker(rank, world_size, launch, barrier)
        if store:
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=world_size)
            _worker.group = torch.distributed.group.WORLD
    results = [scenario(_worker.with_first_seed(), *args) for scenario in scenarios]
    if leaves and store:
        torch.distributed.destroy_process_group()
        # Gloo's threads end with the last reference. One that needs the GIL at exit aborts.
        _worker.group = None
    if store or not leaves:
        gc.collect()  # Also so that no buffer that was dropped lasts into the next scenario.
    return results[-1] if results else None


class Workers(contextlib.ExitStack):
    """A process for each rank. With `group` they have a gloo group, and their faults raise."""

    def __init__(self, node, launch, world_size, group=False, may_die=(), **env):
        super().__init__()
        store = None
        if group:
            store = f"file://{self.enter_context(tempfile.TemporaryDirectory())}/store"
            env = GROUP_ENV | {"COMMD_LAUNCH": launch} | env
        # A drop-in leaves a process that uses a GPU to its engine, if the daemon has none.
        env = node.env | env | ({"CUDA_VISIBLE_DEVICES": ""} if node.backend == "host" else {})
        barrier = multiprocessing.get_context("spawn").Barrier(world_size)
        self.shared = (world_size, launch, barrier, node.sockets, store)
        self.ranks = ranks.Ranks(world_size, env, node.mps, may_die, self.shared)
        self.enter_context(self.ranks)
        self.timeout = 120 * len(node.sockets)

    def run(self, scenarios, *args, is_last=False):
        """Returns each rank's result of the last scenario."""
        return self.ranks.run(_run, scenarios, args, is_last, timeout=self.timeout, is_last=is_last)


def run_workers(node, launch, world_size, scenarios, *args, **options):
    """In processes of their own, for a test that needs the daemon or the workers to itself."""
    with Workers(node, launch, world_size, **options) as workers:
        return workers.run(scenarios, *args, is_last=True)


def run_group(node, world_size, scenarios, *args, launch="inline", **options):
    return run_workers(node, launch, world_size, scenarios, *args, group=True, **options)


class Pool:
    """Starting workers is slow, so a module's tests share them, and their daemon, for as long as
    they ask for the same and pass."""

    def __init__(self):
        self.stack, self.wanted = contextlib.ExitStack(), None

    def close(self):
        wanted, self.wanted = self.wanted, None
        with self.stack:
            if wanted:
                self.workers.run([], is_last=True)

    def run(self, scenario, kind, launch, world_size, *, nodes=0, set_up=None, **options):
        """`set_up` is a scenario for new workers. With `nodes`, the daemons are a cluster."""
        wanted = (kind, launch, world_size, nodes, set_up, options)
        if wanted != self.wanted:
            self.close()
            self.node = self.stack.enter_context(
                start_cluster(kind, nodes) if nodes else start(kind)
            )
            self.workers = Workers(self.node, launch, world_size, **options)
            self.stack.enter_context(self.workers)
        scenarios = [set_up, scenario] if set_up and wanted != self.wanted else [scenario]
        self.wanted = None
        try:
            results = self.workers.run(scenarios)
        except BaseException:
            self.close()
            raise
        self.wanted = wanted
        return results


def cases(scenarios, kinds=EVERY_KIND):
    """Gives a test each `kind` of daemon, and for each of those, each `scenario`."""

    def decorate(test):
        test = pytest.mark.parametrize("kind", kinds)(test)
        return pytest.mark.parametrize("scenario", scenarios)(test)

    return decorate
