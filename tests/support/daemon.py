"""A private commd for tests and benchmarks."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("COMMD_BUILD", ROOT / "build")).resolve() / "bin"


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.01)


class Daemon:
    def __init__(self, backend, mps=None):
        self.backend = backend
        self.mps = mps
        self.folder = tempfile.TemporaryDirectory(prefix="commd")
        self.socket = Path(self.folder.name) / "commd.sock"
        self.log_path = self.socket.with_name("log")
        self.env = {"COMMD_SOCKET": str(self.socket)} | (mps.env if mps else {})

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self.folder.cleanup()

    def start(self):
        with self.log_path.open("w") as log:
            command = [BIN / "commd", "--backend", self.backend]
            self.process = subprocess.Popen(command, env=os.environ | self.env, stderr=log)
        wait_until(lambda: "is serving" in self.log() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def log(self):
        return self.log_path.read_text()

    def open_files(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def ctl(self, *args):
        return commctl(*args, env=self.env)

    def json(self, *args):
        result = self.ctl("--json", *args)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def buffers(self):
        return [buffer["key"]["name"] for buffer in self.json("list")["buffers"]]


def commctl(*args, env=None):
    command = [BIN / "commctl", *map(str, args)]
    return subprocess.run(
        command,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
