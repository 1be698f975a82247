import fcntl
import os
import re
import shutil
import sys

import pytest

from daemon import BIN, ROOT
from programs import need, run


@pytest.fixture(scope="session", autouse=True)
def _usual_build():
    if BIN != ROOT / "build/bin" or not (ROOT / "build/CMakeCache.txt").exists():
        pytest.skip("needs the build folder")


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A git repository of the working tree."""
    need("git")
    copy = tmp_path_factory.mktemp("checkout") / "commd"
    litter = shutil.ignore_patterns(".git", "dist", "__pycache__", ".*_cache")

    def ignore(folder, names):
        builds = [name for name in names if folder == str(ROOT) and name.startswith("build")]
        return {*builds, *litter(folder, names)}

    shutil.copytree(ROOT, copy, ignore=ignore)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "init")
    run(*git, "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--message", "Test")
    return copy


@pytest.fixture(scope="session")
def clean_env():
    """With no way to the checkout, and the build's options so that ccache has its objects."""
    cache = (ROOT / "build/CMakeCache.txt").read_text()
    options = re.findall(r"^(COMMD_WERROR|COMMD_CUDA):BOOL=(.*)", cache, re.MULTILINE)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["CXX"] = re.search(r"^CMAKE_CXX_COMPILER:\w+=(.*)", cache, re.MULTILINE)[1]
    return env | {"SKBUILD_CMAKE_DEFINE": ";".join(map("=".join, options))}


@pytest.fixture(scope="session")
def wheel(checkout, clean_env, tmp_path_factory, worker_id):
    """It takes minutes to build, so the workers of a parallel run share one."""
    own = tmp_path_factory.getbasetemp()
    dist = (own if worker_id == "master" else own.parent) / "dist"
    with dist.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not dist.exists():
            run(checkout / "deploy/wheel", sys.executable, env=clean_env)
            shutil.rmtree(checkout / "build-wheel")
            (checkout / "dist").rename(dist)
    (made,) = dist.iterdir()
    return made
