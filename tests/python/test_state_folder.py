"""A full, read-only or emptied folder loses nothing, and is named."""

import json
import shutil
import signal

import pytest

from daemon import ROOT, wait_until
from small_disk import SmallDisk
from threads import assert_works, join, join_all

SPEC = ["--world-size=1", "--max-tokens=8", "--hidden=16", "--dtype=fp32"]


@pytest.fixture
def disk(host):
    if reason := SmallDisk.find_obstacle():
        pytest.skip(reason)
    with SmallDisk(host) as disk:
        yield disk


def warnings_of(daemon):
    health = daemon.ctl("health")
    assert health.returncode == 0
    return health.stderr


@pytest.mark.parametrize(
    ("trouble", "cause"), [("full", "No space left"), ("read_only", "Read-only file system")]
)
@pytest.mark.parametrize("in_use", [False, True])
def test_a_change_that_cannot_be_saved_is_refused(host, disk, trouble, cause, in_use):
    host.json("create", "tp", *SPEC)
    group = join_all(host, 1) if in_use else []
    before = host.describe()
    with getattr(disk, trouble)():
        for change in (["resize", "tp", "--max-tokens=99"], ["suspend", "tp"]):
            assert cause in host.refusal(*change)
        assert cause in host.refusal("create", "other", *SPEC)
        if trouble == "read_only":
            assert cause in host.refusal("destroy", "tp", "--force")
        assert (host.buffers(), host.describe()) == (["tp"], before)
    assert_works(group or join_all(host, 1))


@pytest.mark.parametrize("trouble", ["full", "read_only"])
@pytest.mark.parametrize("mended", [False, True])
def test_workers_go_on_and_are_adopted(host, disk, trouble, mended):
    host.json("create", "tp", "--world-size=2", *SPEC[1:])
    with getattr(disk, trouble)():
        group, own = join_all(host, 2), join_all(host, 2, name="own")
        group[0].resize(max_tokens=99)
        wait_until(lambda: ".state" in warnings_of(host))
        assert ".state" in host.ctl("doctor").stdout
        if not mended:
            host.restart(signal.SIGKILL)
            assert_works(group)
            assert_works(own)
    wait_until(lambda: not warnings_of(host))
    host.restart(signal.SIGKILL)
    assert_works(group)
    assert_works(own)
    assert host.describe()["persistent"]
    assert host.describe()["spec"]["all_reduce"]["max_tokens"] == "99"


@pytest.mark.parametrize("what", ["commd.sock.state", "commd.sock", "commd.sock.fds", "*sock*"])
def test_what_is_deleted_beside_the_socket_is_made_again(host, what):
    host.json("create", "kept", *SPEC)
    group = join_all(host, 2)
    doomed = list(host.socket.parent.glob(what))
    for path in doomed:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    record = host.socket.with_suffix(".sock.state") / "default.d/kept.json"
    wait_until(lambda: all(path.exists() for path in [*doomed, record]))
    wait_until(lambda: "were deleted" in host.log())
    assert_works([join(host, name="new")])
    host.restart(signal.SIGKILL)
    assert_works(group)
    assert "kept" in host.buffers()


def test_a_daemon_whose_path_was_taken_leaves_it_and_its_workers_to_the_other(host):
    group, first = join_all(host, 2), host.process
    first.send_signal(signal.SIGSTOP)
    for path in host.socket.parent.glob("*sock*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    host.start()
    first.send_signal(signal.SIGCONT)
    first.wait(20)
    wait_until(lambda: host.state() == "ready")
    assert_works(group)


def test_records_of_format_1_open_whole(host):
    records = ROOT / "tests/python/records/format-1"
    host.stop()
    shutil.copytree(records, host.socket.with_suffix(".sock.state"), dirs_exist_ok=True)
    host.start()
    for _ in "as released", "as this daemon has written them":
        host.reload("")  # No config file has them, and yet they stay.
        paths = sorted(records.glob("*.d/*.json"))
        assert host.buffers() == [path.stem for path in paths]
        for path in paths:
            record, buffer = json.loads(path.read_text()), host.describe(path.stem)
            for kind, sizes in record["spec"].items():
                got = buffer["spec"][kind]
                assert got == sizes if kind == "world_size" else got.items() >= sizes.items()
            assert buffer["persistent"]
            assert host.state(path.stem) == ("suspended" if record.get("suspended") else "idle")
        host.restart()
    # Its first sizes, too.
    (tp, *_) = join_all(host, 4, name="tp0", max_tokens=64, hidden=2880, dtype="float16")
    assert tp.max_tokens == 256
