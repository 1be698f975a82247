"""A daemon for one notebook or test."""

import atexit
import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Literal

from commd import _arguments, _programs
from commd.errors import UnavailableError

_START_SECONDS = 120
_STOP_SECONDS = 30
# Its input ends when this process and its forks have, however they ended.
_REAPER = 'read -r line; kill -INT "$1"; rm -rf "$2"'


class PrivateDaemon:
    """Made by `start_daemon`."""

    def __init__(self, arguments: list[str]) -> None:
        # TMPDIR can be too long for a socket's path.
        self._folder = Path(tempfile.mkdtemp(prefix="commd.", dir="/tmp"))
        self.socket = str(self._folder / "commd.sock")
        self._owner = os.getpid()
        self._last_log = ""
        self._cleanup = contextlib.ExitStack()
        try:
            self._start(arguments)
        except BaseException:
            self._cleanup.close()
            raise

    def _start(self, arguments: list[str]) -> None:
        self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
        # Not through gRPC, after which this process could not fork its workers.
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as news,
            (self._folder / "log").open("w") as log,
        ):
            news.bind(str(self._folder / "notify"))
            # In their own sessions, so that Ctrl-C in a notebook or a prompt leaves them running.
            self._process = subprocess.Popen(
                [_programs.path_of("commd"), "--socket", self.socket, *arguments],
                env=os.environ | {"NOTIFY_SOCKET": news.getsockname()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            self._cleanup.callback(self._end_process)
            reaper = subprocess.Popen(
                ["/bin/sh", "-c", _REAPER, "commd-reaper", str(self.pid), self._folder],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            self._cleanup.enter_context(reaper)
            self._cleanup.callback(reaper.kill)
            self._await_ready(news)

        self._cleanup.callback(self._restore_socket, os.environ.get("COMMD_SOCKET"))
        os.environ["COMMD_SOCKET"] = self.socket
        atexit.register(self.stop)
        self._cleanup.callback(atexit.unregister, self.stop)

    def _await_ready(self, news: "socket.socket") -> None:
        deadline = time.monotonic() + _START_SECONDS
        watcher = select.poll()
        watcher.register(news, select.POLLIN)
        while not watcher.poll(20):
            if self._process.poll() is not None or time.monotonic() > deadline:
                reason = self.log().strip() or "it logged nothing"
                raise UnavailableError(f"the private daemon did not start: {reason}")

    def _end_process(self) -> None:
        self._process.send_signal(signal.SIGINT)
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self.log()

    def _restore_socket(self, before: str | None) -> None:
        if os.environ.get("COMMD_SOCKET") != self.socket:
            return
        if before is None:
            del os.environ["COMMD_SOCKET"]
        else:
            os.environ["COMMD_SOCKET"] = before

    @property
    def pid(self) -> int:
        return self._process.pid

    def log(self) -> str:
        """What the daemon has logged, also after it has stopped."""
        with contextlib.suppress(FileNotFoundError):
            self._last_log = (self._folder / "log").read_text()
        return self._last_log

    def stop(self) -> None:
        """Stops it at once and removes its files. It does nothing again, or in a forked child."""
        if os.getpid() == self._owner:
            self._cleanup.close()

    def __enter__(self) -> "PrivateDaemon":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def start_daemon(
    *,
    backend: Literal["auto", "cuda", "host"] | None = None,
    config: str | os.PathLike[str] | None = None,
) -> PrivateDaemon:
    """Starts a daemon for a notebook or a test.

    It lasts until `stop()`, the end of its `with`, or that of this process. Meanwhile COMMD_SOCKET
    names it, so `connect()` finds it here and in new child processes.

    Args:
        backend: "cuda", "host" or "auto". It wins over the config file.
        config: The path of a config file.

    Raises:
        UnavailableError: The daemon did not start. The message has its log.
    """
    arguments = []
    if backend is not None:
        _arguments.choice("backend", backend, ("auto", "cuda", "host"))
        arguments += ["--backend", backend]
    if config is not None:
        path = os.fspath(config) if isinstance(config, os.PathLike) else config
        arguments += ["--config", _arguments.text("config", path)]
    return PrivateDaemon(arguments)
