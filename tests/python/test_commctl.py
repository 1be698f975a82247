import json
import os
import re
import socket
import subprocess

import commd
from daemon import BIN, PAGE_BYTES, commctl, shared_bytes
from threads import join

SPEC = ["--world-size", 8, "--max-tokens", 2048, "--hidden", 7168]


def test_create_takes_what_estimate_says_and_destroy_is_repeatable(node):
    estimate = node.json("estimate", *SPEC)
    created = node.json("create", "tp0", *SPEC)
    assert created["buffer"]["memory"] == estimate["memory"]
    assert int(estimate["total_bytes"]) == 8 * sum(map(int, estimate["memory"].values()))
    assert int(estimate["memory"]["protocol_bytes"]) <= 64 << 20
    assert node.json("create", "tp0", *SPEC) == created == node.json("describe", "tp0")
    assert [node.json("destroy", "tp0")["existed"] for _ in range(2)] == [True, False]
    assert node.buffers() == []


def test_the_estimate_is_what_the_daemon_holds(host):
    total = int(host.json("estimate", *SPEC)["total_bytes"])
    host.json("create", "tp0", *SPEC)
    assert shared_bytes(host.process.pid) == total + PAGE_BYTES


def test_tables_show_the_buffer_and_its_workers(host):
    with join(host):
        assert re.search(
            r"default +tp +ready +daemon +1/1 .* 1 rank, 8 x 16 float32",
            host.ctl("list", "-A").stdout,
        )
        description = host.ctl("describe", "tp").stdout
    assert "daemon, because the hand-off is cheap on the host backend" in description
    worker = f"{socket.gethostname()} +{os.getpid()} +{commd.__version__}"
    assert re.search(rf"0 +host +{worker} +#0 +0.000 s +attached", description)
    assert "shared memory" in host.ctl("devices").stdout


def test_each_kind_of_failure_has_its_exit_code(host):
    host.json("create", "tp0", *SPEC)
    cases = [
        (["frobnicate"], 2, "subcommand"),
        (["estimate", *SPEC, "--dtype", "int8"], 2, '"int8" is not'),
        (["estimate", *SPEC[:-1], "9" * 30], 2, "too large"),
        (["estimate", *SPEC[:-1], "4k"], 2, "not a whole number"),
        (["create", "x", *SPEC, "--devices", "host"], 2, "1 devices were named for 8 ranks"),
        (["bench", "--hidden", 0], 2, "hidden 0 is outside"),
        (["resize", "tp0"], 2, "give --max-tokens"),
        (["resize", "tp0", "--hidden", 0], 2, "hidden 0 is outside"),
        (["resize", "tp0", "--arena-bytes", "lots"], 2, '"lots" is not a size'),
        (["top", "--interval", "nan"], 2, "not a number of seconds"),
        (["health", "--wait", "-1"], 2, "not a number of seconds"),
        (["health", "--socket", host.socket.with_name("none")], 5, "start commd"),
        (["suspend", "nope"], 3, '"nope" does not exist'),
        (["dump", "tp0"], 3, "has had no workers"),
        (["describe", "nope"], 3, '"nope" does not exist'),
        (
            ["create", "x", *SPEC, "--devices", ",".join(["GPU-1"] * 8)],
            3,
            '"GPU-1" is not among host',
        ),
        (["list", "--socket", host.socket.with_name("none")], 5, "start commd"),
        (["create", "tp0", *SPEC[:-1], 64], 8, "2048 x 7168 bfloat16, but"),
    ]
    for args, code, words in cases:
        result = host.ctl(*args)
        assert (result.returncode, words in result.stderr) == (code, True), (args, result.stderr)
        reply = json.loads(host.ctl(*args, "--json").stderr)
        assert (reply["exit_code"], words in reply["error"]) == (code, True), args


def test_each_command_has_an_example_that_parses(tmp_path):
    overview = commctl("--help").stdout
    commands = re.findall(r"^  ([a-z]+)  ", overview.partition("Subcommands:")[2], re.MULTILINE)
    assert len(commands) == 20
    for command in commands:
        shown = commctl(command, "--help").stdout
        example = re.search(r"Example: commctl ([^>\n]*)", shown)[1].split()
        assert example[0] == command
        # A path that is too long is refused after parsing, and with no wait.
        result = commctl(*example, "--socket", tmp_path / ("x" * 200))
        assert "socket path" in result.stdout + result.stderr, example


def test_doctor_passes_a_healthy_node_with_real_transfers(node):
    checks = {check["check"]: check for check in node.json("doctor")["checks"]}
    for name in ("daemon", "limits", "inline launch", "daemon launch"):
        assert checks[name]["result"] == "ok"
    assert "match the reference" in checks["daemon launch"]["detail"]
    if node.backend == "cuda":
        assert checks["mps"]["detail"].startswith("on," if node.mps else "off,")
    assert node.buffers() == []


def test_doctor_says_what_to_do_without_a_daemon(tmp_path):
    result = commctl("doctor", "--socket", tmp_path / "none")
    assert result.returncode == 11
    assert re.search(r"daemon +fail .*start commd", result.stdout)


def test_bench_checks_and_times_both_modes(host):
    results = host.json("bench", "--world-size=3", "--tokens=0,5", "--hidden=1001", "--dtype=fp16")[
        "results"
    ]
    assert [(row["launch"], row["tokens"]) for row in results] == [
        ("inline", 0),
        ("inline", 5),
        ("daemon", 0),
        ("daemon", 5),
    ]
    assert all(row["latency_us"] > 0 for row in results)


def test_output_that_cannot_be_written_is_a_failure(host):
    host.json("create", "tp", *SPEC)
    for command in (["list"], ["--json", "describe", "tp"], ["health"], ["watch"]):
        with open("/dev/full", "w") as full:
            result = subprocess.run(
                [BIN / "commctl", *command],
                env=os.environ | host.env,
                stdout=full,
                stderr=subprocess.PIPE,
                timeout=20,
                check=False,
            )
        assert (result.returncode, b"No space left" in result.stderr) == (6, True), command
