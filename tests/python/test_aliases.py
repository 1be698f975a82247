"""A drop-in's buffer says what it serves, under an alias that outlasts the job."""

import pytest

import commd
from daemon import scrape, wait_until

PURPOSE = {"engine": "vllm", "engine_version": "0.35.0", "group": "tp-0", "drop_in": "sums"}
ALIAS = "vllm:tp-0:sums"
SIZES = ["--max-tokens=2", "--hidden=16"]


def join(node, name, **changes):
    sizes = {"max_tokens": 2, "hidden": 16, "dtype": "float32"}
    return commd.connect(node.socket).all_reduce_buffer(
        name, rank=0, world_size=1, _purpose=PURPOSE | changes, **sizes
    )


def list_series(port):
    return {line.rpartition(" ")[0] for line in scrape(port).splitlines() if "buffer=" in line}


def test_a_job_that_starts_again_keeps_its_series(host):
    port = host.serve_metrics()
    with join(host, "first-run"):
        series = list_series(port)
    wait_until(lambda: host.buffers() == [])
    with join(host, "second-run"):
        assert list_series(port) == series
    assert all(f'buffer="{ALIAS}"' in line for line in series)
    (info,) = [line for line in series if line.startswith("commd_buffer_info")]
    assert all(f'{label}="{value}"' in info for label, value in PURPOSE.items())


def test_it_takes_the_alias_and_the_room_of_its_dead_predecessor(host, spawn):
    host.restart(config="grace_seconds = 600")
    worker = spawn()
    worker.begin_join(0, 1, _purpose=PURPOSE)
    assert worker.result() is None
    worker.kill()
    wait_until(lambda: host.state(ALIAS) == "idle")
    with join(host, "second-run"):
        assert host.buffers() == ["second-run"]
        assert host.describe(ALIAS)["key"]["name"] == "second-run"


def test_commands_take_it_for_the_name_and_two_jobs_differ(host):
    with join(host, "one"), join(host, "two") as second:
        assert host.describe(ALIAS)["key"]["name"] == "one"
        assert "vllm 0.35.0, group tp-0, through sums" in host.ctl("describe", "two").stdout
        rows = host.ctl("list").stdout.splitlines()[1:]
        assert [row.split()[0] for row in rows] == [ALIAS, f"{ALIAS}:2"]
        host.json("resize", f"{ALIAS}:2", "--max-tokens", 64)
        wait_until(lambda: second.max_tokens == 64)
        assert f'"{ALIAS}:3" does not exist' in host.refusal("describe", f"{ALIAS}:3")
        assert "vllm:a b" in host.refusal("describe", "vllm:a b")
        assert "letters" in host.refusal("create", ALIAS, "--world-size=1", *SIZES)
    wait_until(lambda: host.buffers() == [])
    assert host.json("dump", f"{ALIAS}:2")["dumps"][0]["buffer"]["key"]["name"] == "two"


def test_it_outlasts_the_daemon(host):
    with join(host, "one"), join(host, "two"):
        host.restart()
        wait_until(lambda: [host.state(name) for name in ("one", "two")] == ["ready"] * 2)
        assert [host.describe(name)["alias"] for name in ("one", "two")] == [ALIAS, f"{ALIAS}:2"]


@pytest.mark.parametrize("group", ["", "a:b", 'a"b', "x" * 33])
def test_a_purpose_that_is_no_name_is_refused(host, group):
    with pytest.raises(commd.InvalidArgumentError, match="the engine's group"):
        join(host, "tp", group=group)
    wait_until(lambda: host.buffers() == [])
