"""`commctl top`, and what commctl shows only in a terminal."""

import json
import re
import signal
import subprocess

import numpy as np
import pytest

from daemon import BIN, wait_until
from programs import need, run
from threads import assert_works, in_background, join_all


def test_top_counts_what_happened_between_two_looks(host):
    group = join_all(host, 2)
    command = [BIN / "commctl", "--socket", host.socket, "--json", "top", "-d", "0.2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as top:
        looks = (json.loads(line) for line in top.stdout)
        first = next(looks)
        assert first["buffers"][0]["operations_per_second"] == 0
        total = 2 * sum(map(int, host.describe()["memory"].values()))
        assert first["buffers"][0]["memory_bytes"] == first["devices"][0]["used_bytes"] == total

        top.send_signal(signal.SIGSTOP)
        for _ in range(10):
            assert_works(group, tokens=3)
        top.send_signal(signal.SIGCONT)
        buffers = (look["buffers"][0] for look in looks)
        busy = next(buffer for buffer in buffers if buffer["operations_per_second"])
        assert 0 < busy["operations_per_second"] <= 10 / 0.2
        each = busy["input_bytes_per_second"] / busy["operations_per_second"]
        assert each == pytest.approx(2 * 3 * 16 * 4)

        waiting = in_background(assert_works, group[:1])
        stuck = next(buffer for buffer in buffers if buffer["late_ranks"])
        assert (stuck["lag_operations"], stuck["late_ranks"]) == (1, [1])
        assert re.search(r"\ntp +ready +2/2 .* 1 +rank 1\n", host.ctl("top", "-n1", "-d.1").stdout)
        group[1].all_reduce(np.zeros((2, 16), np.float32))
        waiting.result()
        top.kill()


@pytest.fixture
def terminal(host):
    """Types into a shell in an 80 x 24 terminal, and returns a function that reads its screen."""
    need("tmux")
    tmux = ["tmux", "-S", host.socket.with_name("tmux"), "-f", "/dev/null"]
    shell = f"PS1='$ ' PATH='{BIN}':$PATH COMMD_SOCKET={host.socket} sh"
    run(*tmux, "new-session", "-d", "-x", 80, "-y", 24, shell)

    def send(*keys):
        run(*tmux, "send-keys", *keys)
        return lambda: run(*tmux, "capture-pane", "-p")

    yield send
    run(*tmux, "kill-server")


@pytest.mark.parametrize("key", ["q", "C-c"])
def test_top_fits_the_terminal_outlasts_a_restart_and_gives_it_back(host, terminal, key):
    for index in range(30):
        host.json("create", f"tp{index:02}", "--world-size=1", "--max-tokens=1", "--hidden=1")
    screen = terminal("commctl top -d 0.1", "Enter")
    wait_until(lambda: "... and 13 more" in screen())
    assert re.match(r"\d\d:\d\d:\d\d  commd \S+, host backend\n", screen())
    host.stop()
    wait_until(lambda: "no daemon" in screen())
    host.start()
    wait_until(lambda: "tp00" in screen())
    terminal(key)
    wait_until(lambda: screen().rstrip().endswith("$"))
    assert "tp00" not in screen()
    terminal("echo $?", "Enter")
    wait_until(lambda: "$ echo $?\n0\n" in screen())


def test_long_work_shows_progress_and_then_clears_it(host, terminal):
    host.json("create", "tp", "--world-size=1", "--max-tokens=1", "--hidden=1")
    host.process.send_signal(signal.SIGSTOP)
    try:
        screen = terminal("commctl suspend tp", "Enter")
        wait_until(lambda: re.search(r'buffer "tp" to be suspended\.\.\. \d', screen()))
    finally:
        host.process.send_signal(signal.SIGCONT)
    wait_until(lambda: '\nbuffer "tp" suspended: from' in screen())
    assert "Waiting" not in screen()
