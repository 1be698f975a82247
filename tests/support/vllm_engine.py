"""A whole `vllm serve`, with a daemon of its own and, on a shared GPU, an MPS server."""

import contextlib
import json
import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import tomllib

import commd
from daemon import ROOT, Daemon, wait_until
from engine_parts import SITE
from mps import Mps

COMMAND = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
FLAGS = "--host 127.0.0.1 --served-model-name model --disable-uvicorn-access-log"
FLAGS += " --distributed-executor-backend mp --no-enable-prefix-caching"
FLAGS += " --worker-extension-cls probe.Probe"
# So that several fit on a GPU, and none compiles kernels with nvcc.
FLAGS += " --attention-backend TRITON_ATTN --no-enable-flashinfer-autotune"
GPU_FLAGS = "--max-model-len 4096 --max-num-seqs 64 --max-num-batched-tokens 2048"
GPU_FLAGS += " --kv-cache-memory-bytes 500000000 --gpu-memory-utilization 0.02"
HOST_FLAGS = "--max-model-len 128 --max-num-seqs 4 --max-num-batched-tokens 128 --enforce-eager"
HOST_FLAGS += ' --kv-cache-memory-bytes 20000000 --dtype float32 -cc.custom_ops=["none"]'

ENV = dict.fromkeys(["HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "FLASHINFER_NO_DOWNLOAD"], "1")
ENV |= dict.fromkeys(["OMP_NUM_THREADS", "VLLM_SERVER_DEV_MODE", "PYTHONUNBUFFERED"], "1")
ENV |= dict.fromkeys(["VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_DEEP_GEMM"], "0")
ENV |= {"VLLM_HOST_IP": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
# These need the PyTorch that vLLM pins.
ENV |= dict.fromkeys(["VLLM_USE_MEGA_AOT_ARTIFACT", "VLLM_USE_AOT_COMPILE"], "0")
ENV |= {"VLLM_USE_LAYERNAME": "0"}
ONE_GPU_ENV = {"COMMD_TESTS_ONE_GPU": "1", "NCCL_IB_DISABLE": "1"}
ONE_GPU_ENV |= {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}  # It needs a multicast address.
HOST_ENV = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
HOST_ENV |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
# On a shared GPU, FlashInfer's own kernel hangs.
NO_FUSION = "-cc.pass_config.fuse_allreduce_rms=false", {"VLLM_ALLREDUCE_USE_FLASHINFER": "0"}

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 2048), k=length)


def declare_plugins(folder):
    """As installing them would. A build tree has no record of commd's own."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    general = project["entry-points"]["vllm.general_plugins"] | {"adapt": "adapt_vllm:adapt"}
    lines = ["[vllm.general_plugins]", *(f"{name} = {what}" for name, what in general.items())]
    lines += ["[vllm.platform_plugins]", "host = adapt_vllm:choose_platform"]
    record = folder / "plugins-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: plugins\nVersion: 0\n")
    (record / "entry_points.txt").write_text("\n".join(lines))


def find_vllm(folder):
    """The variables with which COMMAND finds vLLM and commd, and keeps its caches in `folder`."""
    declare_plugins(folder)
    paths = [folder, ROOT / "tests/engines/plugins", SITE, Path(commd.__file__).parents[1]]
    env = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "VLLM_CACHE_ROOT": str(folder)}
    return env | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}


def install_on_host(folder):
    """Puts a `vllm` command for the host backend in `folder`, and returns its variables."""
    flags = shlex.join(f"{FLAGS} {HOST_FLAGS}".split())
    (folder / "vllm").write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@" {flags}\n')
    (folder / "vllm").chmod(0o755)
    return ENV | HOST_ENV | find_vllm(folder)


class Engine(contextlib.ExitStack):
    """`gpus` is how many the machine has. Ranks share the first if that is too few. With a
    `daemon`, this is one of several servers, and `flags` name its GPU."""

    def __init__(self, model, folder, ranks, gpus, flags, env, daemon=None):
        super().__init__()
        self.model, self._log = model, folder / "log"
        shares = 0 < gpus < ranks
        self._mps = self.enter_context(Mps()) if shares and not daemon else None
        backend = "cuda" if gpus else "host"
        self.daemon = daemon or self.enter_context(Daemon(backend, self._mps, config=""))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        flags = f"{FLAGS} {GPU_FLAGS if gpus else HOST_FLAGS} {flags} --port {self._port}"
        env = ENV | self.daemon.env | ({} if gpus else HOST_ENV) | env
        env = (ONE_GPU_ENV if shares else {}) | env
        if self._mps:
            flags += f" --device-ids {','.join('0' * ranks)}"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*COMMAND, "serve", model.folder, *flags.split()],
                env=os.environ | env | find_vllm(folder),
                cwd=folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(self._stop)

    def wait_until_ready(self, seconds):
        def has_started():
            return "startup complete" in self.log() or self._process.poll() is not None

        wait_until(has_started, seconds)
        assert self._process.poll() is None, "the engine has ended"

    def log(self):
        return self._log.read_text(errors="replace")

    def ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        url, headers = f"http://127.0.0.1:{self._port}{path}", {"Content-Type": "application/json"}
        with _opener.open(urllib.request.Request(url, data, headers), timeout=300) as reply:
            return json.loads(reply.read() or "null")

    def call_workers(self, method, *arguments):
        """A method of probe.Probe."""
        body = {"method": method, "args": list(map(str, arguments))}
        return self.ask("/collective_rpc", body)["results"]

    def complete(self, prompts, tokens, **options):
        body = {"model": "model", "prompt": prompts, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "logprobs": 0}
        return self.ask("/v1/completions", body | options)["choices"]

    def answer(self, prompts, tokens):
        """Each prompt, the tokens that follow it, and their logprobs."""
        pairs = zip(prompts, self.complete(prompts, tokens), strict=True)
        return [(p, said["token_ids"], said["logprobs"]["token_logprobs"]) for p, said in pairs]

    def operations(self, owner):
        """How many the slowest rank has begun, on the buffers that serve `owner`."""
        named = set(re.findall(rf'buffer "([^"]+)" serves {owner}', self.log()))
        listed = (buffer["key"]["name"] for buffer in self.daemon.json("list").get("buffers", []))
        ranks = (self.daemon.describe(name)["ranks"] for name in named.intersection(listed))
        return sum(min(int(rank.get("operation", 0)) for rank in each) for each in ranks)

    def _stop(self):
        self._process.terminate()
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: self._process.poll() is not None and not self._family(), 30)
        for pid in self._family():
            if self._mps:
                self._mps.release(pid)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._process.wait()

    def _family(self):
        alive = []
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _, _, session = path.read_text().rpartition(")")[2].split()[:4]
                if int(session) == self._process.pid and state != "Z":
                    alive.append(int(path.parent.name))
        return alive
