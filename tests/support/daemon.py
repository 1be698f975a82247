"""A private commd for tests and benchmarks."""

import contextlib
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("COMMD_BUILD", ROOT / "build")).resolve() / "bin"
PAGE_BYTES = 768 << 10  # A buffer's status page, which its size leaves out.


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.01)


def shared_bytes(*pids):
    """The size of all commd's host memory that these processes map or hold open."""
    sizes = {}
    for pid in pids:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if "memfd:commd" in line:
                span, _, _, _, inode = line.split()[:5]
                start, end = (int(address, 16) for address in span.split("-"))
                sizes[int(inode)] = end - start
        for fd in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "memfd:commd" in os.readlink(fd):
                    info = fd.stat()
                    sizes[info.st_ino] = info.st_size
    return sum(sizes.values())


class Usage(NamedTuple):
    resident_bytes: int  # Without files and shared memory.
    peak_bytes: int
    threads: int
    wakes: int  # Of the threads that are there now.


def usage(pid):
    def read(folder, key):
        return int(re.search(rf"(?m)^{key}:\s+(\d+)", (folder / "status").read_text())[1])

    process, wakes = Path(f"/proc/{pid}"), 0
    for thread in (process / "task").iterdir():
        with contextlib.suppress(OSError):
            wakes += read(thread, "voluntary_ctxt_switches")
    kib = [read(process, key) << 10 for key in ("RssAnon", "VmHWM")]
    return Usage(*kib, read(process, "Threads"), wakes)


def is_sanitized():
    """A sanitizer holds on to memory."""
    return bool({"ASAN_OPTIONS", "TSAN_OPTIONS"} & set(os.environ))


@functools.cache
def has_gpu():
    """And a build that can use it."""
    cache, tool = BIN.parent / "CMakeCache.txt", shutil.which("nvidia-smi")
    if not tool or (cache.exists() and "COMMD_CUDA:BOOL=ON" not in cache.read_text()):
        return False
    return subprocess.run([tool, "-L"], capture_output=True, check=False).returncode == 0


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=10) as reply:
        return reply.read().decode()


class Daemon:
    programs = BIN

    def __init__(self, backend, mps=None, config="grace_seconds = 0", preload=None):
        self.preload = preload
        self.backend = backend
        self.mps = mps
        self.prefix = []
        self.config = config
        self.folder = tempfile.TemporaryDirectory(prefix="commd")
        self.socket = Path(self.folder.name) / "commd.sock"
        self.sockets = [self.socket]
        self.log_path = self.socket.with_name("log")
        self.env = {"COMMD_SOCKET": str(self.socket)} | (mps.env if mps else {})

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self.folder.cleanup()

    def start(self, extra_env=None):
        config_path = self.socket.with_name("commd.toml")
        config_path.write_text(self.config)
        with self.log_path.open("w") as log:
            command = [
                *self.prefix,
                self.programs / "commd",
                "--backend",
                self.backend,
                "--config",
                config_path,
            ]
            env = os.environ | self.env | (extra_env or {})
            if self.preload:  # A sanitizer's runtime stays alone, or it would call into this.
                env.setdefault("LD_PRELOAD", self.preload)
            self.process = subprocess.Popen(command, env=env, stderr=log)
        wait_until(lambda: "is serving" in self.log() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(30)

    def restart(self, how=signal.SIGINT, config=None):
        self.process.send_signal(how)
        assert self.process.wait(30) == (-how if how == signal.SIGKILL else 0), self.log()
        self.config = self.config if config is None else config
        self.start()

    def reload(self, config):
        self.config = config
        self.socket.with_name("commd.toml").write_text(config)
        count = self.log().count("SIGHUP")
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self.log().count("SIGHUP") > count)

    def serve_metrics(self, more_config=""):
        """Restarts with that, and returns the port."""
        self.restart(config=f'metrics_address = "127.0.0.1:0"\n{more_config}')
        return re.search(r"metrics are on port (\d+)", self.log())[1]

    def log(self):
        return self.log_path.read_text()

    def open_files(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def restart_with_unknown_files(self):
        """It cannot then foresee running out of descriptors."""
        script = 'for _ in {1..400}; do exec {file}</dev/null; done; exec "$@"'
        self.prefix = ["bash", "-c", script, "bash"]
        self.restart()

    def ctl(self, *args):
        return commctl(*args, env=self.env, programs=self.programs)

    def json(self, *args):
        return commctl_json(*args, env=self.env, programs=self.programs)

    def refusal(self, *args):
        result = self.ctl(*args)
        assert result.returncode != 0, result.stdout
        return result.stderr

    def describe(self, name="tp"):
        return self.json("describe", name)["buffer"]

    def state(self, name="tp"):
        result = self.ctl("--json", "describe", name)
        if result.returncode != 0:
            return None
        return json.loads(result.stdout)["buffer"]["state"].removeprefix("BUFFER_STATE_").lower()

    def buffers(self):
        return [buffer["key"]["name"] for buffer in self.json("list")["buffers"]]


def commctl(*args, env=None, programs=BIN):
    command = [programs / "commctl", *map(str, args)]
    return subprocess.run(
        command,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def commctl_json(*args, **options):
    result = commctl("--json", *args, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
