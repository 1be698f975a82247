"""Metrics, logs and `watch`."""

import json
import os
import re
import subprocess

import numpy as np
import pytest

import commd
from daemon import BIN, scrape, wait_until
from scripted import together
from threads import assert_works, in_background, join, join_all, on_all


def serve_metrics(host):
    """Returns a function that scrapes the one sample with a name and labels."""
    parser = pytest.importorskip("prometheus_client.parser")
    assert "metrics" not in host.log()
    port = host.serve_metrics()

    def value(name, **labels):
        families = list(parser.text_string_to_metric_families(scrape(port)))
        samples = [sample for family in families for sample in family.samples]
        (found,) = [s for s in samples if s.name == name and labels.items() <= s.labels.items()]
        return found.value

    return value


def test_metrics_count_what_happened(host, launch):
    value = serve_metrics(host)
    group = join_all(host, 2, launch=launch)
    for _ in range(5):
        assert_works(group, tokens=3)
    assert value("commd_operations_total", buffer="tp", buffer_namespace="default", rank="1") == 5
    assert value("commd_input_bytes_total", rank="0") == 5 * 3 * 16 * 4
    assert value("commd_operation_seconds_count") == 10
    assert value("commd_operation_seconds_bucket", le="+Inf") == 10
    assert value("commd_operation_seconds_sum") > 0
    total = 2 * sum(map(int, host.describe()["memory"].values()))
    assert value("commd_buffer_bytes") == value("commd_device_used_bytes", device="host") == total
    assert value("commd_user_used_bytes", uid=str(os.getuid())) == total

    waiting = in_background(group[0].all_reduce, np.ones((1, 16), np.float32))
    wait_until(lambda: value("commd_rank_late", rank="1") == 1)
    assert [value("commd_rank_lag_operations", rank=rank) for rank in "01"] == [0, 1]
    assert value("commd_faults_total", cause="timeout") == 0
    group[0].set_timeout(0.1)
    assert isinstance(waiting.exception(), commd.DeadlineError)
    wait_until(lambda: value("commd_faults_total", cause="timeout") == 1)
    assert value("commd_buffer_state", state="failed") == 1


def test_members_and_the_tokens_of_each_expert_show(plain_node, spawn_group, launch):
    node, value = plain_node, serve_metrics(plain_node)
    group = spawn_group(3, num_experts=3, top_k=3, elastic=True, launch=launch)
    assert together(group, "round_trip(tokens=2)") == [3] * 3
    assert node.ctl("mask", "tp", 1).returncode == 0
    rest = [group[0], group[2]]
    assert all("SpoiledError" in told for told in together(rest, "tp.check()"))
    wait_until(lambda: together(rest, "round_trip(tokens=5)") == [2] * 2)

    wait_until(lambda: [value("commd_expert_tokens_total", expert=e) for e in "02"] == [16, 16])
    assert [value("commd_rank_member", rank=rank) for rank in "012"] == [1, 0, 1]
    assert value("commd_members_version") == 2
    assert value("commd_dropped_choices_total", rank="2") == 5
    shown = node.ctl("describe", "tp").stdout
    assert re.search(r"Members: +ranks 0, 2 \(version 2\)", shown)
    assert re.search(r"(?m)^2 +2-2 +16 +5 +2: 16$", shown)


def test_json_logs_say_who_changed_what_and_stay_plain(host):
    host.restart(config='log_format = "json"')
    tp = join(host)
    tp.resize(max_tokens=99)
    host.refusal(
        "create", "x", "--world-size=1", "--max-tokens=1", "--hidden=1", '--devices=\x1b"\n'
    )
    with pytest.raises(commd.InvalidArgumentError):
        join(host, name='x"y')
    host.json("destroy", "tp", "--force")
    messages = [json.loads(line)["message"] for line in host.log().splitlines()]
    who = f"uid {os.getuid()} (pid {os.getpid()})"
    assert any(f'"tp": {who} asked to resize to at least max_tokens 99' in m for m in messages)
    assert re.search(rf'"tp": destroyed by uid {os.getuid()} \(pid \d+\), by force', messages[-1])
    assert all(message.isprintable() for message in messages)


def start_watch(host, *args):
    command = [BIN / "commctl", *args]
    return subprocess.Popen(
        command,
        env=os.environ | host.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_watch_streams_each_change(host):
    host.json("create", "old", "--world-size=1", "--max-tokens=1", "--hidden=1")
    with start_watch(host, "--json", "watch") as events, start_watch(host, "watch", "tp") as table:
        assert json.loads(events.stdout.readline())["buffer"]["key"]["name"] == "old"
        assert table.stdout.readline().startswith("TIME")
        join(host, name="elsewhere", namespace="other").close()
        group = join_all(host, 2)
        assert_works(group)
        group[0].resize(max_tokens=99)
        on_all(group, commd.AllReduceBuffer.suspend)
        for tp in group:
            tp.close()

        seen = []
        while not (event := json.loads(events.stdout.readline()))["removed"]:
            buffer = event["buffer"]
            assert buffer["key"]["name"] == "tp"
            seen.append((buffer["state"][13:], buffer["spec"]["all_reduce"]["max_tokens"]))
        assert list(dict.fromkeys(seen)) == [
            ("JOINING", "8"),
            ("READY", "8"),
            ("READY", "99"),
            ("SUSPENDED", "99"),
            ("CLOSING", "99"),
        ]
        host.stop()
        assert re.search(r"  tp +suspended +daemon +2/2", table.stdout.read())
        assert (events.wait(), table.wait()) == (5, 5)
