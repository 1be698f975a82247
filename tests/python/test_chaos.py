"""Seeded kills, stops, changes and restarts under checked traffic: no wrong result and no hang."""

import collections
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from daemon import BIN, ROOT, wait_until

WORLD_SIZE = 3


class Chaos:
    def __init__(self, node, kind, launch, folder, seed):
        self.node, self.kind, self.launch = node, kind, launch
        self.random = random.Random(seed)
        self.counts = np.memmap(folder / "counts", np.int64, "w+", shape=WORLD_SIZE)
        self.workers = [self.start(rank) for rank in range(WORLD_SIZE)]
        self.requests = []
        self.granted = collections.Counter()

    def start(self, rank):
        arguments = [rank, WORLD_SIZE, self.kind, self.launch, self.counts.filename]
        command = [sys.executable, ROOT / "tests/support/chaos_worker.py", *map(str, arguments)]
        return subprocess.Popen(command, env=os.environ | self.node.env)

    def request(self, verb, *flags):
        """In the background, so that the next event may fall in the middle of it."""
        command = [BIN / "commctl", verb, "tp", *flags]
        process = subprocess.Popen(
            command, env=os.environ | self.node.env, stdout=subprocess.DEVNULL
        )
        self.requests.append((" ".join([verb, *flags[1:]]), process))

    def kill(self):
        rank = self.random.randrange(WORLD_SIZE)
        assert self.workers[rank].poll() is None
        self.workers[rank].kill()
        self.workers[rank].wait()
        self.workers[rank] = self.start(rank)

    def stop(self):
        worker = self.random.choice(self.workers)
        worker.send_signal(signal.SIGSTOP)
        self.random.choice([self.resize, self.restart, lambda: None])()
        time.sleep(self.random.random() * 0.1)
        worker.send_signal(signal.SIGCONT)

    def resize(self):
        flags = ["--force"] if self.random.random() < 0.8 else []
        self.request(
            "resize", f"--max-tokens={self.random.choice([8, 64, 200, 500, 2000])}", *flags
        )

    def suspend(self):
        self.request("suspend", "--force")

    def restart(self):
        self.node.restart(self.random.choice([signal.SIGINT, signal.SIGKILL]))

    def require_progress(self):
        for name, process in self.requests:
            self.granted[name] += process.wait(120) == 0
        self.requests.clear()
        goal = self.counts + 10

        def has_progressed():
            assert [worker.poll() for worker in self.workers] == [None] * WORLD_SIZE
            self.node.ctl("resume", "tp")
            return (self.counts >= goal).all()

        try:
            wait_until(has_progressed, 90)
        except TimeoutError:
            pytest.fail(f"the traffic hangs:\n{self.node.ctl('dump', 'tp').stdout}")


@pytest.mark.timeout(0)
@pytest.mark.parametrize("kind", ["all_reduce", "moe"])
def test_chaos(plain_node, kind, launch, tmp_path, request):
    chaos = Chaos(plain_node, kind, launch, tmp_path, request.config.getoption("--chaos-seed"))
    events = [chaos.kill, chaos.stop, chaos.resize, chaos.resize, chaos.suspend, chaos.restart]
    try:
        chaos.require_progress()
        for undisturbed in (["suspend", "--force"], ["resize", "--max-tokens=8", "--force"]):
            chaos.request(*undisturbed)
            chaos.require_progress()
        for _ in range(request.config.getoption("--chaos-events")):
            chaos.random.choice(events)()
            time.sleep(chaos.random.random() * 0.03)
            if chaos.random.random() < 0.5:
                chaos.require_progress()
        chaos.require_progress()
    finally:
        for worker in chaos.workers:
            worker.kill()
            worker.wait()
    print(f"checked calls {chaos.counts}, granted requests {dict(chaos.granted)}")
    assert chaos.granted["suspend"] > 0
    assert chaos.granted["resize --force"] > 0
