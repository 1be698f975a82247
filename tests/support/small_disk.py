"""Puts a daemon's state folder on a file system that a test can fill, or make read-only."""

import contextlib
import subprocess

UNSHARE = ["unshare", "--mount"]


class SmallDisk:
    """It lies in a mount namespace that only the daemon and its successors enter."""

    @staticmethod
    def find_obstacle():
        command = [*UNSHARE, "mount", "-t", "tmpfs", "none", "/mnt"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        return f"cannot mount: {result.stderr}" if result.returncode != 0 else None

    def __init__(self, daemon):
        self.daemon, self.folder = daemon, daemon.socket.with_suffix(".sock.state")

    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.holder = subprocess.Popen([*UNSHARE, "sh", "-c", "echo; exec cat"], **pipes)
        self.holder.stdout.readline()
        self.daemon.prefix = ["nsenter", "--mount", f"--target={self.holder.pid}"]
        self.run("mount", "-t", "tmpfs", "-o", "size=256k,mode=700", "none", self.folder)
        self.daemon.restart()
        return self

    def __exit__(self, *_):
        self.daemon.prefix = []
        self.holder.communicate()

    def run(self, *command, check=True):
        subprocess.run([*self.daemon.prefix, *command], capture_output=True, check=check)

    @contextlib.contextmanager
    def full(self):
        junk = self.folder / "junk"
        self.run("dd", "if=/dev/zero", f"of={junk}", "bs=4k", "count=128", check=False)
        yield
        self.run("rm", junk)

    @contextlib.contextmanager
    def read_only(self):
        self.run("mount", "-o", "remount,ro", self.folder)
        yield
        self.run("mount", "-o", "remount,rw", self.folder)
