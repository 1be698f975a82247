"""`cmake --install`, the wheel and the systemd unit, used from outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from daemon import ROOT
from programs import need, run

pytestmark = pytest.mark.timeout(3600)  # Without ccache, a wheel is a whole build.

NOTEBOOK = """
from concurrent.futures import ThreadPoolExecutor
import commd, commd.compat, commd.moe, numpy as np, ssl

def worker(rank):
    spec = {"world_size": 2, "max_tokens": 4, "hidden": 8, "dtype": "float32"}
    with commd.connect().all_reduce_buffer("tp", rank=rank, **spec) as tp:
        x = np.full((4, 8), rank + 1, "float32")
        normed, residual = tp.all_reduce_rmsnorm(x, np.ones_like(x), np.full(8, 5, "float32"), 0)
        return float(normed.max()), float(residual.min())

with commd.start_daemon(backend="host"):
    print(list(ThreadPoolExecutor(2).map(worker, range(2))))
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", ROOT / "build", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_a_separate_project_builds_against_find_package(prefix, host, tmp_path):
    source, build = shutil.copytree(ROOT / "client/examples", tmp_path / "src"), tmp_path / "build"
    run("cmake", "-S", source, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    assert f"libcommd.so.0.2 => {prefix}/lib/" in run("ldd", build / "all_reduce_example")
    command = "./all_reduce_example 0 2 >/dev/null & ./all_reduce_example 1 2 && wait"
    output = run("sh", "-c", command, cwd=build, env=os.environ | host.env)
    assert output == "rank 1: residual 13, normed 2\n"
    for header in (prefix / "include").rglob("*.h"):
        assert not re.search(r"#include.*(grpc|proto|cuda|fmt)", header.read_text())


def test_systemd_accepts_the_unit(prefix, tmp_path):
    need("systemd-analyze")
    unit = (prefix / "share/commd/commd.service").read_text().replace("/usr/local", str(prefix))
    path = tmp_path / "commd.service"

    def complaints(text):
        path.write_text(text)
        done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, check=False)
        return [line for line in done.stderr.decode().splitlines() if "commd" in line]

    assert complaints(unit) == []
    assert complaints(unit.replace("RestartKillSignal", "RestartSignal")) != []
    run(prefix / "bin/commd", "--check-config", "--config", prefix / "share/commd/commd.toml")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_installs_all_that_the_fused_all_reduce_needs(source, request, clean_env, tmp_path):
    if source == "wheel":
        package = request.getfixturevalue("wheel")
    else:
        package = f"git+file://{request.getfixturevalue('checkout')}"
    venv = tmp_path / "venv"
    options = {"env": clean_env, "cwd": tmp_path}
    run(sys.executable, "-m", "venv", venv, **options)
    run(venv / "bin/pip", "install", "--quiet", package, "numpy", **options)

    assert run(venv / "bin/python", "-c", NOTEBOOK, **options) == "[(5.0, 4.0), (5.0, 4.0)]\n"
    with_ctl = "import commd, os\nwith commd.start_daemon(): os.system('venv/bin/commctl doctor')"
    assert run(venv / "bin/python", "-c", with_ctl, **options).count("match the reference") == 2
    assert run(venv / "bin/commd", "--version") == run(venv / "bin/commctl", "--version")

    (package,) = venv.glob("lib/*/site-packages/commd")
    binaries = [*package.glob("bin/*"), *package.glob("*.so")]
    assert len(binaries) == 4
    loaded = [Path(path) for path in re.findall(r"=> (\S+)", run("ldd", *binaries))]
    from_system = {path.name.split(".")[0] for path in loaded if not path.is_relative_to(venv)}
    assert from_system <= {"libc", "libm", "libgcc_s", "libstdc++", "libz"}
    assert any("libgrpc" in path.name for path in loaded)


def test_a_missing_package_is_named_with_the_command_that_installs_it(tmp_path):
    need("dpkg-query")
    status = Path("/var/lib/dpkg/status").read_text()
    (tmp_path / "status").write_text(status.replace("Package: libfmt-dev", "Package: libfmt-xyz"))
    done = subprocess.run(
        [ROOT / "deploy/install-deps", "--check", "build"],
        env=os.environ | {"DPKG_ADMINDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr.partition("run: ")[2]) == (
        1,
        "apt-get install libfmt-dev\n",
    )
