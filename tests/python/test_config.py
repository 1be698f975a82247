"""The config file."""

import re
import subprocess

import pytest

from daemon import BIN, ROOT

BUFFER = '[[buffer]]\nname = "tp"\nworld_size = 2\nmax_tokens = 8\nhidden = 16\n'


def check(tmp_path, content, *flags):
    path = tmp_path / "commd.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    command = [BIN / "commd", "--config", path, *(flags or ["--check-config"])]
    return subprocess.run(command, capture_output=True, text=True, timeout=20, check=False)


def test_the_example_is_valid_with_everything_turned_on(tmp_path):
    example = (ROOT / "deploy/commd.toml").read_text()
    everything = re.sub(r"(?m)^# (?=\w+ =|\[\[)", "", example).replace('"commd"', "0")
    assert "\nowner_uid" in everything
    for text in (example, everything):
        assert check(tmp_path, text).stdout.endswith("is valid\n")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\nsokcet = 1", ":2: sokcet: there is no such key; here there are socket, "),
        ("[limits]\n\nbufers = 1", ":3: limits.bufers: there is no such key"),
        ("[limit]\nbuffers = 1", ":1: limit: there is no such key"),
        ("limits = 3", ":1: limits: it must be a table"),
        ('[limits]\nbuffers = "9"', ":2: limits.buffers: it must be a whole number from 1"),
        ('[limits]\nbytes_per_uid = "2 Gigs"', ':2: limits.bytes_per_uid: "2 Gigs" is not a size'),
        ("[limits]\nbytes_per_uid = -1", ":2: limits.bytes_per_uid: it must be a count of bytes"),
        ("[limits]\nbytes_per_uid = 2GB", ":2: "),
        ("socket_mode = 660", ':1: socket_mode: it must be octal digits in quotes, such as "0660"'),
        ('socket_group = "no-such-group"', ':1: socket_group: there is no group "no-such-group"'),
        ('backend = "gpu"', ":1: backend: it must be one of auto, cuda, host, not 'gpu'"),
        ('metrics_address = "9464"', ':1: metrics_address: "9464" is not HOST:PORT'),
        ("grace_seconds = nan", ":1: grace_seconds: it must be a number from 0"),
        ("linger_microseconds = 2001", ":1: linger_microseconds: it must be a whole number from 0"),
        ("admin_uids = 0", ":1: admin_uids: it must be a list"),
        ("[user]\nuid = 1", ":1: user: it must be a list of tables"),
        ("[[user]]\nuid = 1\n[[user]]\nuid = 1", ":3: user: uid 1 comes twice"),
        ("\n" + BUFFER.replace("hidden = 16", ""), ":2: buffer.hidden: it is missing"),
        (BUFFER + 'dtype = "int8"', ':6: buffer.dtype: dtype "int8" is not'),
        (BUFFER.replace('"tp"', '"a b"'), ':2: buffer.name: buffer name "a b" must be'),
        (BUFFER + 'devices = ["host"]', ":1: buffer: 1 devices were named for 2 ranks"),
        (BUFFER + "elastic = 1", ":6: buffer.elastic: it must be true or false"),
        (BUFFER + "mask_lost = true", "only an MoE buffer"),
        (BUFFER * 2, ':6: buffer: buffer "tp" comes twice'),
        ("backend = 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_error_names_its_line_and_key(tmp_path, text, words):
    result = check(tmp_path, text)
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr
    assert "commd.toml:" in result.stderr


def test_a_missing_file_is_named(tmp_path):
    command = [BIN / "commd", "--config", tmp_path / "none.toml"]
    assert b"none.toml" in subprocess.run(command, capture_output=True, check=False).stderr


@pytest.mark.parametrize("dress", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_settings_take_effect_however_the_file_is_saved(host, dress):
    text = (
        f'socket_mode = "0600"\n[limits]\nbytes_per_device = "2 GB"\n{BUFFER}arena_bytes = "3Mi"\n'
    )
    host.restart(config=dress(text))
    assert host.socket.stat().st_mode & 0o777 == 0o600
    assert host.json("devices")["uses"][0]["limit_bytes"] == "2000000000"
    assert host.describe()["memory"]["arena_bytes"] == str(3 << 20)


def test_a_buffer_of_the_config_keeps_its_resize_across_restarts(host):
    host.restart(config=BUFFER)
    host.json("resize", "tp", "--max-tokens=999")
    host.restart()
    assert "error" not in host.log()
    host.restart(config=BUFFER.replace("16", "32"))
    assert "the one from before the restart stays" in host.log()
    assert host.describe()["spec"]["all_reduce"]["max_tokens"] == "999"


def test_a_buffer_that_cannot_be_created_stops_the_start(tmp_path):
    text = BUFFER + 'devices = ["GPU-1", "GPU-1"]'
    result = check(tmp_path, text, "--backend=host", "--socket", tmp_path / "s")
    assert (result.returncode, '"GPU-1" is not among host' in result.stderr) == (1, True)
