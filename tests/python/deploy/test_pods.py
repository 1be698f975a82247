"""The manifests' pods, run from the wheel on the host backend, with a stand-in for the engine."""

import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from daemon import wait_until
from pod import OVERLAYS, Pod
from programs import need, run

pytestmark = pytest.mark.timeout(300, func_only=True)  # Its fixtures may build a wheel.

# It sums a value on two ranks for each line that it reads, and once more when told to stop.
ENGINE = """#!/usr/bin/env python3
import os, select, signal, sys
from concurrent.futures import ThreadPoolExecutor
sys.path.append("/site")
import commd, deep_ep, numpy as np

assert sys.argv[1] == "serve" and sys.argv[3:] == ["--tensor-parallel-size", "2"], sys.argv
assert deep_ep.Buffer.__module__.startswith("commd.")
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
spec = {"world_size": 2, "max_tokens": 1, "hidden": 8, "dtype": "float32", "timeout": 30}
ranks = ThreadPoolExecutor(2)
join = lambda rank: commd.connect().all_reduce_buffer("tp", rank=rank, **spec)
group = list(ranks.map(join, range(2)))

def step(value):
    totals = ranks.map(lambda tp: tp.all_reduce(np.full((1, 8), value, "float32")), group)
    print(os.getuid(), *{int(total.max()) for total in totals}, flush=True)
try:
    while True:
        # Python would leave a signal unhandled if it came just before a blocking read.
        if select.select([sys.stdin], [], [], 0.1)[0]:
            step(int(input()))
finally:
    step(50)
"""


@pytest.fixture(scope="module")
def images(request, tmp_path_factory):
    need("bwrap", "setpriv", "kubectl")
    probe = ["bwrap", "--unshare-pid", "--unshare-net", "--bind", "/", "/", "true"]
    if os.getuid() != 0 or subprocess.run(probe, capture_output=True, check=False).returncode:
        pytest.skip("needs root, and namespaces")
    folder = tmp_path_factory.mktemp("images")
    with zipfile.ZipFile(request.getfixturevalue("wheel")) as wheel:
        wheel.extractall(folder / "commd")
    (folder / "bin").mkdir()
    (folder / "bin/vllm").write_text(ENGINE)
    (folder / "bin/python3").symlink_to(Path(sys.executable).resolve())
    for program in [*folder.glob("commd/commd/bin/*"), folder / "bin/vllm"]:
        program.chmod(0o755)

    system = {path: path for path in ("/usr", "/bin", "/lib", "/lib64")}
    site = Path(np.__file__).parents[1]
    python = {f"/site/{name}": site / name for name in ("numpy", "numpy.libs")}
    python |= {sys.base_prefix: sys.base_prefix, "/engine": folder / "bin"}
    return {
        "commd": {
            "mounts": system | {"/opt/commd": folder / "commd"},
            "env": {"PATH": "/opt/commd/commd/bin:/usr/bin"},
            "entrypoint": ["commd"],
        },
        "vllm/vllm-openai": {
            "mounts": system | python,
            "env": {"PATH": "/engine:/usr/bin"},
            "entrypoint": ["false"],
        },
    }


@pytest.fixture
def start(images, tmp_path):
    pods = []

    def start_one(overlay):
        pods.append(Pod(overlay, images, tmp_path))
        return pods[-1].start()

    yield start_one
    for pod in pods:
        pod.kill()


def step(pod, value):
    engine = pod.running["engine"]
    print(value, file=engine.stdin, flush=True)
    return engine.stdout.readline()


def buffers(pod, *flags):
    return json.loads(run(*pod.command("commd", ["commctl", "--json", "list", *flags])))["buffers"]


@pytest.mark.parametrize("overlay", [name for name in OVERLAYS if "node" not in name])
def test_a_pod_serves_and_drains(start, overlay):
    pod = start(overlay)
    assert step(pod, 3) == "1000 6\n"
    if "commd" in pod.running:
        (buffer,) = buffers(pod)
        assert (buffer["key"]["namespace"], buffer["owner_uid"]) == (pod.uid, 1000)
        # In the worst order, as when a node shuts down.
        pod.send("commd")
        wait_until(lambda: pod.probe("commd") == 11)
    else:
        assert pod.probe("engine") == 0
    pod.send("engine")
    assert pod.running["engine"].stdout.readline() == "1000 100\n"
    assert {process.wait(20) for process in pod.running.values()} == {0}


def test_pods_wait_for_their_nodes_daemon_keep_apart_and_outlive_it(start):
    engines = [start("node-engine"), start("node-engine")]
    node = start("node")
    assert [step(pod, index + 1) for index, pod in enumerate(engines)] == ["1000 2\n", "1000 4\n"]
    namespaces = {buffer["key"]["namespace"] for buffer in buffers(node, "-A")}
    assert namespaces == {pod.uid for pod in engines}

    node.send("commd", signal.SIGKILL)
    node.running["commd"].wait()
    start("node")
    assert [step(pod, 7) for pod in engines] == ["1000 14\n"] * 2
