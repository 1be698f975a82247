"""The alert rules and the dashboard, against a real Prometheus."""

import json
import re
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np

import commd
from daemon import ROOT, wait_until
from programs import free_ports, need, run, serving
from threads import in_background, join_all

MONITORING = ROOT / "deploy/monitoring"
LIMITS = '[limits]\nbytes_per_device = "{0}"\nbytes_per_uid = "{0}"'


def test_promtool_passes_the_rules():
    need("promtool")
    run("promtool", "test", "rules", Path(__file__).with_name("alerts_test.yml"))


def dashboard_queries():
    text = (MONITORING / "dashboard.json").read_text()
    text = re.sub(r"\$(instance|buffer)", ".*", text).replace("$__rate_interval", "1m")
    return [target["expr"] for panel in json.loads(text)["panels"] for target in panel["targets"]]


def test_a_real_scrape_feeds_every_panel_and_every_alert(host, tmp_path):
    need("prometheus")
    spec = ["--world-size=2", "--max-tokens=8", "--hidden=16", "--dtype=fp32"]
    limits = LIMITS.format(2 * int(host.json("estimate", *spec)["total_bytes"]))
    target = f"127.0.0.1:{host.serve_metrics(limits)}"
    config = {
        "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
        "rule_files": [str(tmp_path / "alerts.yml")],
        "scrape_configs": [{"job_name": "commd", "static_configs": [{"targets": [target]}]}],
    }
    (tmp_path / "config.yml").write_text(json.dumps(config))
    rules = (MONITORING / "alerts.yml").read_text()
    (tmp_path / "alerts.yml").write_text(rules.replace("[2m]", "[1s]").replace("[5m]", "[1s]"))
    (port,) = free_ports(1)

    def query(expression):
        url = f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(expression)}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
                return json.load(reply)["data"]["result"]
        except OSError:
            return []

    def alerts():
        return {series["metric"]["alertname"] for series in query("ALERTS")}

    group = join_all(host, 2)
    with serving(
        tmp_path / "log",
        "prometheus",
        f"--config.file={tmp_path}/config.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    ):
        wait_until(lambda: query("count_over_time(commd_buffer_bytes[1m]) > 2"), 60)
        assert alerts() == set()
        ones = np.ones((1, 16), np.float32)
        waiting = in_background(group[0].all_reduce, ones)
        wait_until(lambda: alerts() == {"CommdRankStuck"})
        group[1].all_reduce(ones)
        waiting.result()
        wait_until(lambda: query('max_over_time(ALERTS{alertname="CommdRankSlow",rank="1"}[1m])'))
        waiting = in_background(group[0].all_reduce, ones)
        group[0].set_timeout(0.1)
        assert isinstance(waiting.exception(), commd.DeadlineError)
        others = join_all(host, 2, name="other")
        host.json("destroy", "other", "--force")
        wait_until(lambda: "CommdMemoryPinned" in alerts())
        for tp in others:
            tp.close()
        wait_until(lambda: host.json("devices")["uses"][0]["pinned_bytes"] == "0")
        host.json("create", "filler", *spec)
        wanted = {"CommdFaults", "CommdBufferFailed", "CommdDeviceQuota", "CommdUserQuota"}
        wait_until(lambda: wanted <= alerts())
        assert len(wanted) + 3 == rules.count("- alert:")
        assert [expression for expression in dashboard_queries() if not query(expression)] == []
