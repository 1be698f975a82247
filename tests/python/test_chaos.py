"""Seeded mishaps under checked traffic: no wrong result and no hang."""

import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import chaos_worker
import commd
from daemon import BIN, ROOT, wait_until
from threads import in_background

WORLD_SIZE = 3


class Chaos:
    script = "chaos_worker.py"

    def __init__(self, node, kind, launch, folder, seed):
        self.node, self.kind, self.launch = node, kind, launch
        self.random = random.Random(seed)
        self.counts = np.memmap(folder / "counts", np.int64, "w+", shape=WORLD_SIZE)
        self.workers = [self.start(rank) for rank in range(WORLD_SIZE)]
        self.requests = []
        self.strangers = []
        self.granted = collections.Counter()

    def start(self, rank):
        arguments = [rank, WORLD_SIZE, self.kind, self.launch, self.counts.filename]
        command = [sys.executable, ROOT / "tests/support" / self.script, *map(str, arguments)]
        return subprocess.Popen(command, env=os.environ | self.node.env)

    def request(self, verb, *flags):
        """In the background, so that the next event may fall in the middle of it."""
        command = [BIN / "commctl", verb, "tp", *flags]
        process = subprocess.Popen(
            command, env=os.environ | self.node.env, stdout=subprocess.DEVNULL
        )
        self.requests.append((" ".join([verb, *flags[1:]]), process))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()
            worker.wait()
        print(f"checked calls {self.counts}, granted requests {dict(self.granted)}")

    def run(self, events, count):
        for _ in range(count):
            self.random.choice(events)()
            time.sleep(self.random.random() * 0.03)
            if self.random.random() < 0.5:
                self.require_progress()
        self.require_progress()

    def victim(self):
        return self.random.randrange(WORLD_SIZE)

    def kill(self, rank=None):
        rank = self.victim() if rank is None else rank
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

    def reset(self):
        """Half of the time, while a rank that is stopped misses the fault."""
        if self.random.random() < 0.5:
            return self.request("reset", "--force")
        sleeper = self.random.randrange(WORLD_SIZE)
        self.workers[sleeper].send_signal(signal.SIGSTOP)
        self.workers[sleeper - 1].send_signal(signal.SIGURG)
        self.request("reset", "--force")
        time.sleep(self.random.random() * 0.2)
        self.workers[sleeper].send_signal(signal.SIGCONT)

    def refuse_call(self):
        self.random.choice(self.workers).send_signal(signal.SIGWINCH)

    def interrupt(self):
        """Its peers are often waiting, for one that is stopped."""
        late, waiting = self.random.sample(self.workers, 2)
        late.send_signal(self.random.choice([signal.SIGSTOP, signal.SIGCONT]))
        time.sleep(self.random.random() * 0.02)
        waiting.send_signal(signal.SIGURG)
        time.sleep(self.random.random() * 0.1)
        late.send_signal(signal.SIGCONT)

    def start_second_job(self):
        """One of its ranks, and often just as that rank is vacant."""
        rank = self.victim()
        options = {"launch": self.launch, "job": "other", "join_timeout": 0.3}
        client = commd.connect(self.node.socket)
        joining = in_background(chaos_worker.join, client, rank, WORLD_SIZE, self.kind, **options)
        self.strangers.append(joining)
        if self.random.random() < 0.5:
            self.kill(rank)

    def fill_or_clear_disk(self):
        draft = self.node.socket.with_suffix(".sock.state") / "draft"  # Of each record.
        with contextlib.suppress(FileExistsError):
            draft.unlink() if draft.is_symlink() else draft.symlink_to("/dev/full")

    def restart(self):
        self.node.restart(self.random.choice([signal.SIGINT, signal.SIGKILL]))

    def require_progress(self):
        for name, process in self.requests:
            self.granted[name] += process.wait(120) == 0
        self.requests.clear()
        while self.strangers:
            assert isinstance(self.strangers.pop().exception(120), commd.Error)
        goal = self.counts + 10

        def has_progressed():
            assert [worker.poll() for worker in self.workers] == [None] * WORLD_SIZE
            self.node.ctl("resume", "tp")
            return (self.counts >= goal).all()

        try:
            wait_until(has_progressed, 90)
        except TimeoutError:
            pytest.fail(f"the traffic hangs:\n{self.node.ctl('dump', 'tp').stdout}")


class ElasticChaos(Chaos):
    """Its `kind` is the first ranks. One rank, a different one each time, keeps the group alive."""

    script = "elastic_chaos_worker.py"

    def __init__(self, node, launch, folder, seed):
        super().__init__(node, [0, 1], launch, folder, seed)
        self.spared = 0

    def victim(self):
        return self.random.choice([rank for rank in range(WORLD_SIZE) if rank != self.spared])

    def kill(self):
        self.kind = [self.spared]
        super().kill()

    def mask(self):
        self.request("mask", str(self.victim()))

    def mask_stopped(self):
        rank = self.victim()
        self.workers[rank].send_signal(signal.SIGSTOP)
        self.granted["mask"] += self.node.ctl("mask", "tp", rank).returncode == 0
        time.sleep(self.random.random() * 0.1)
        self.workers[rank].send_signal(signal.SIGCONT)

    def resize(self):
        self.request("resize", f"--max-tokens={self.random.randrange(8, 4000)}")

    def require_progress(self):
        super().require_progress()
        self.spared = self.random.randrange(WORLD_SIZE)


@pytest.mark.timeout(0)
def test_elastic_chaos(plain_node, launch, tmp_path, request):
    chaos = ElasticChaos(plain_node, launch, tmp_path, request.config.getoption("--chaos-seed"))
    events = [chaos.kill, chaos.mask, chaos.mask_stopped, chaos.stop, chaos.resize, chaos.restart]
    with chaos:
        chaos.require_progress()
        chaos.mask_stopped()
        chaos.run(events, request.config.getoption("--chaos-events"))
    assert chaos.granted["mask"] > 0


@pytest.mark.timeout(0)
@pytest.mark.parametrize("kind", ["all_reduce", "moe"])
def test_chaos(plain_node, kind, launch, tmp_path, request):
    chaos = Chaos(plain_node, kind, launch, tmp_path, request.config.getoption("--chaos-seed"))
    events = [chaos.kill, chaos.stop, chaos.resize, chaos.resize, chaos.suspend, chaos.restart]
    events += [chaos.reset, chaos.refuse_call, chaos.interrupt, chaos.start_second_job]
    events += [chaos.fill_or_clear_disk]
    with chaos:
        chaos.require_progress()
        for undisturbed in (["suspend", "--force"], ["resize", "--max-tokens=8", "--force"]):
            chaos.request(*undisturbed)
            chaos.require_progress()
        chaos.run(events, request.config.getoption("--chaos-events"))
    assert chaos.granted["suspend"] > 0
    assert chaos.granted["resize --force"] > 0
