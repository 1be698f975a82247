"""A daemon and workers on the eight fake GPUs of tests/fake_gpus."""

import collections
import json
import os
import subprocess
import sys

from daemon import BIN, ROOT, Daemon

FOLDER = BIN.parent / "lib/fake_gpus"
NCCL = BIN.parent / "lib/libhost_nccl.so"


class FakeNode(Daemon):
    """Leaving it fails the test if a rule of CUDA was broken, or a context strayed."""

    programs = FOLDER

    def __init__(self, config="", daemon_env=None, nccl=NCCL, **node):
        # Nothing here acts out the kernel that lingers.
        usual = f'grace_seconds = 0\nlinger_microseconds = 0\nnccl_library = "{nccl}"\n'
        super().__init__("cuda", config=usual + config)
        self._events = self.socket.with_name("events")
        self._events.touch()
        self._daemon_env = daemon_env
        self._gpus = {}  # Of each worker's pid.
        self._workers = []
        self.env |= {f"FAKE_GPUS_{name.upper()}": str(value) for name, value in node.items()}
        self.env |= {"FAKE_GPUS_LOG": str(self._events), "LD_LIBRARY_PATH": str(FOLDER)}

    def __enter__(self):
        self.start(self._daemon_env)
        return self

    def __exit__(self, failure, *_):
        try:
            self.release_workers()
        finally:
            status, log = self.stop(), self.log()
        violations, contexts = self.events("violation"), self.contexts()
        self.folder.cleanup()
        if failure is None:
            assert status == 0, log
            assert not violations, dict(violations)
            for pid, gpu in self._gpus.items():
                assert contexts.pop(pid, {gpu}) == {gpu}
            # The rest are the daemon's, its probes' and commctl's.
            assert not self._gpus or set().union(*contexts.values()) <= set(self._gpus.values())

    def events(self, kind):
        found = collections.defaultdict(list)
        for line in self._events.read_text().splitlines():
            pid, event, text = line.split(" ", 2)
            if event == kind:
                found[int(pid)].append(text)
        return found

    def contexts(self):
        return {pid: set(map(int, gpus)) for pid, gpus in self.events("context").items()}

    def daemon_contexts(self):
        return self.contexts().get(self.process.pid, set())

    def count_probes(self):
        return sum("probe_peer" in "".join(names) for names in self.events("launch").values())

    def start_worker(self, scenario, rank, world_size, gpu, env=None, **options):
        """`gpu` is where it must end up."""
        script = ROOT / "tests/fake_gpus/worker.py"
        options = json.dumps({"device": gpu} | options)
        worker = subprocess.Popen(
            [sys.executable, script, str(rank), str(world_size), scenario, options],
            env=os.environ | self.env | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._gpus[worker.pid] = gpu
        self._workers.append(worker)
        return worker

    def start_group(self, scenario, gpus=range(8), sees_own=False, env=None, **options):
        def start(rank, gpu):
            own = {"CUDA_VISIBLE_DEVICES": str(gpu)} if sees_own else {}
            given = {"device": 0} if sees_own else {}
            return self.start_worker(
                scenario, rank, len(gpus), gpu, own | (env or {}), **given | options
            )

        return [start(rank, gpu) for rank, gpu in enumerate(gpus)]

    def run(self, *arguments, **options):
        """What each rank said. They stay attached until `release_workers`."""
        return [outcome(worker) for worker in self.start_group(*arguments, **options)]

    def release_workers(self):
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.stdin.close()
        assert [worker.wait(60) for worker in workers] == [0] * len(workers)


def outcome(worker):
    return json.loads(worker.stdout.readline())
