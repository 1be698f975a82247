"""Other projects' programs, which tests run for real."""

import contextlib
import os
import shutil
import socket
import subprocess

import pytest


def lack(what):
    """CI has everything, so there nothing may be skipped for want of it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            lack(program)


def run(*command, **options):
    """Its output. If it fails, so does the test."""
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@contextlib.contextmanager
def serving(log_path, *command):
    with log_path.open("w") as log:
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(log_path.read_text()[-3000:])
