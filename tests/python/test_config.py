"""The config file."""

import json
import re
import shutil
import signal
import socket
import subprocess

import pytest

import commd
from daemon import BIN, ROOT, scrape, wait_until
from threads import assert_works, join, join_all, on_all

BUFFER = '[[buffer]]\nname = "tp"\nworld_size = 2\nmax_tokens = 8\nhidden = 16\n'


def named(name):
    return BUFFER.replace('"tp"', f'"{name}"')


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
    host.reload(BUFFER + named("other"))
    assert host.describe()["spec"]["all_reduce"]["max_tokens"] == "999"


def test_a_buffer_that_cannot_be_created_stops_the_start(tmp_path):
    text = BUFFER + 'devices = ["GPU-1", "GPU-1"]'
    result = check(tmp_path, text, "--backend=host", "--socket", tmp_path / "s")
    assert (result.returncode, '"GPU-1" is not among host' in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[limits]\nbuffers = 1\n" + BUFFER + named("b"), "2 buffers, but limits.buffers is 1"),
        (BUFFER + "owner_uid = 5\n[[user]]\nuid = 5\ndevices = []", "uid 5 may use no device"),
        ('[limits]\nbytes_per_uid = "1KiB"\n' + BUFFER, "limits.bytes_per_uid is 1.0 KiB"),
        ('[limits]\nbytes_per_device = "1KiB"\n' + BUFFER, "limits.bytes_per_device is 1.0 KiB"),
        (".".join("a" * 200000) + " = 1", "dots"),
        ("a = " + "[" * 100000, "nested"),
        ("".join(named(f"b{number}") for number in range(40000)), "1.0 MiB"),
    ],
    ids=["buffers", "devices", "uid", "device", "dots", "depth", "size"],
)
def test_what_could_not_start_fails_the_check(tmp_path, text, words):
    for flags in ([], ["--backend=host", "--socket", tmp_path / "s"]):
        result = check(tmp_path, text, *flags)
        assert (result.returncode, words in result.stderr) == (1, True), result.stderr


def test_choices_are_taken_in_any_letter_case(host, tmp_path, monkeypatch):
    text = f'backend = "CUDA"\nlog_format = "JSON"\nlog_level = "Info"\n{BUFFER}'
    text += 'dtype = "BFloat16"\nlaunch = "Inline"'
    assert check(tmp_path, text, "--check-config", "--backend=HOST").returncode == 0
    host.restart(config=text)
    assert json.loads(host.log().splitlines()[-1])["level"] == "info"
    host.json("resize", "tp", "--dtype=FP32")
    monkeypatch.setenv("COMMD_LAUNCH", "Daemon")
    monkeypatch.setenv("COMMD_ON_FAULT", "RAISE")
    assert join(host, name="own").launch == "daemon"


@pytest.fixture(params=["restart", "reload"])
def edit(request, host):
    return lambda config: getattr(host, request.param)(config=config)


def hidden_of(host, name="tp"):
    return int(host.describe(name)["spec"]["all_reduce"]["hidden"])


def test_the_file_is_the_truth_for_its_buffers_and_limits(host, edit):
    host.json("create", "own", "--world-size=1", "--max-tokens=8", "--hidden=16")
    edit(BUFFER + named("old"))
    assert host.buffers() == ["old", "own", "tp"]
    edit("[limits]\nbuffers = 2\n" + BUFFER.replace("16", "32"))
    assert (host.buffers(), hidden_of(host)) == (["own", "tp"], 32)
    with pytest.raises(commd.OutOfMemoryError, match=r"limits\.buffers"):
        join(host, name="third")


def test_a_buffer_with_workers_follows_the_file_when_they_leave(host, edit):
    spec = BUFFER + 'dtype = "float32"\n'
    edit(spec + spec.replace('"tp"', '"old"'))
    groups = [join_all(host, 2, name=name) for name in ("tp", "old")]
    edit(spec.replace("16", "32"))
    for group in groups:
        assert_works(group)
    assert (host.buffers(), hidden_of(host)) == (["old", "tp"], 16)
    for group in groups:
        on_all(group, commd.Buffer.close)
    assert (host.buffers(), hidden_of(host)) == (["tp"], 32)


def test_a_bad_file_at_sighup_changes_nothing_and_is_named(host):
    host.reload(BUFFER)
    host.reload("sokcet = 1")
    health = host.ctl("health")
    assert (health.returncode, ":1: sokcet" in health.stderr, host.buffers()) == (0, True, ["tp"])
    host.reload(BUFFER + "\n")
    assert host.ctl("health").stderr == ""


def test_a_restart_adopts_workers_though_a_buffer_of_the_file_does_not_fit(host):
    large = named("pre") + 'arena_bytes = "20MiB"\n'
    host.restart(config=f'[limits]\nbytes_per_device = "64MiB"\n{large}')
    group = join_all(host, 2)
    host.json("destroy", "pre")
    host.json(
        "create", "hog", "--world-size=1", "--max-tokens=1", "--hidden=1", "--arena-bytes=40Mi"
    )
    host.restart()
    assert_works(group)
    assert 'the config\'s buffer "pre"' in host.ctl("health").stderr
    host.json("destroy", "hog")
    wait_until(lambda: host.buffers() == ["pre", "tp"])


def test_a_restart_adopts_workers_though_the_metrics_port_is_taken(host):
    group = join_all(host, 2)
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        host.restart(config=f'metrics_address = "127.0.0.1:{port}"')
        assert_works(group)
        assert str(port) in host.ctl("health").stderr
    wait_until(lambda: not host.ctl("health").stderr)
    assert "commd_" in scrape(port)


def test_memory_moves_between_buffers_in_one_edit(host, edit):
    def config(first, second):
        arenas = {"a": first, "b": second}
        buffers = (f'{named(name)}arena_bytes = "{size}Mi"\n' for name, size in arenas.items())
        return '[limits]\nbytes_per_uid = "150Mi"\n' + "".join(buffers)

    edit(config(1, 50))
    edit(config(50, 1))
    assert host.describe("a")["memory"]["arena_bytes"] == str(50 << 20)
    assert host.ctl("health").stderr == ""


def test_the_first_job_after_a_crash_finds_the_edited_buffer(host, spawn_group):
    spec = BUFFER + 'dtype = "float32"\n'
    host.restart(config=spec)
    group = spawn_group(2)
    host.process.send_signal(signal.SIGSTOP)
    for worker in group:
        worker.kill()
    host.restart(signal.SIGKILL, spec.replace("= 8", "= 64"))
    assert_works(join_all(host, 2, max_tokens=64))


@pytest.mark.parametrize("has_records", [True, False])
@pytest.mark.parametrize("change", ["limit", "ranks", "port"])
def test_no_valid_setting_keeps_a_restart_from_adopting_workers(host, has_records, change):
    spec = BUFFER + 'dtype = "float32"\n'
    host.restart(config=spec)
    group = join_all(host, 2)
    host.stop()
    if not has_records:
        shutil.rmtree(host.socket.with_suffix(".sock.state"))
    with socket.create_server(("127.0.0.1", 0)) as other:
        host.config = {
            "limit": "[limits]\nbuffers = 1\n" + spec + named("z"),
            "ranks": spec.replace("world_size = 2", "world_size = 3"),
            "port": f'metrics_address = "127.0.0.1:{other.getsockname()[1]}"\n{spec}',
        }[change]
        host.start()
        assert_works(group)
    on_all(group, commd.Buffer.close)
    assert host.describe()["spec"]["world_size"] == (3 if change == "ranks" else 2)
