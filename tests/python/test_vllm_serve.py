"""Whole, unedited vLLM engines, with commd and without, judged by Transformers in float32."""

import concurrent.futures
import contextlib
import json
import re
import signal
from typing import NamedTuple

import pytest

from daemon import has_gpu, wait_until
from engine_parts import SITE
from manual import run_shell_in
from programs import free_ports, need
from vllm_engine import NO_FUSION, Engine, install_on_host, prompt
from worker import torch

pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(not SITE.exists(), reason="tests/run fetches vLLM")

FUSED, CUSTOM = "FlashInfer's fused all-reduce", "vLLM's custom all-reduce"
ON = {"COMMD_ENABLE": "1"}
EXPERTS = "--data-parallel-size 2 --api-server-count 1 --enable-expert-parallel --moe-backend"
MOST_RANKS_AT_ONCE = 16


class Setup(NamedTuple):
    model: str
    ranks: int
    flags: str
    env: dict
    owner: str = ""
    """Whose calls commd must be seen to take."""
    most_error: float = 0.05


SETUPS = {
    "host": Setup("tiny", 2, "-tp 2", ON, CUSTOM, 1e-4),
    "stock": Setup("dense", 2, f"-tp 2 {NO_FUSION[0]}", NO_FUSION[1]),
    "tp4-daemon-launch": Setup("dense", 4, "-tp 4", ON | {"COMMD_LAUNCH": "daemon"}, FUSED),
    "tp2-fp8": Setup("dense", 2, "-tp 2 --quantization fp8", ON, FUSED, 0.4),
    "tp4-invariant": Setup(
        "dense", 4, "-tp 4 --enforce-eager", ON | {"VLLM_BATCH_INVARIANT": "1"}, CUSTOM
    ),
    "moe": Setup("moe", 2, f"{EXPERTS} triton", ON, "vLLM's default MoE path"),
    "moe-stock": Setup("moe", 2, f"{EXPERTS} triton", {}),
    "moe-high-throughput": Setup(
        "moe", 2, f"{EXPERTS} triton --all2all-backend deepep_high_throughput", ON, "DeepEP"
    ),
    "moe-one-sided": Setup(
        "moe",
        2,
        f"{EXPERTS} triton --all2all-backend flashinfer_nvlink_one_sided",
        ON,
        "FlashInfer's one-sided",
    ),
    "moe-low-latency": Setup(
        "moe",
        2,
        f"{EXPERTS} batched_triton --all2all-backend deepep_low_latency"
        " --max-num-batched-tokens 256",
        ON,
        "DeepEP",
    ),
    "no-daemon": Setup(
        "dense",
        2,
        f"-tp 2 --enforce-eager {NO_FUSION[0]}",
        ON | NO_FUSION[1] | {"COMMD_SOCKET": "/nonexistent/commd.sock"},
    ),
    "tp4": Setup("dense", 4, "-tp 4", ON, FUSED),
    "tp2": Setup("dense", 2, "-tp 2 --enable-sleep-mode --enable-nccl-comm-suspend", ON, FUSED),
}


class Engines:
    """Starting one takes minutes, so those of the next tests start beside the one in use."""

    def __init__(self, names, folders):
        self._waiting, self._folders = names, folders
        self._models, self._running = {}, {}

    @contextlib.contextmanager
    def use(self, name):
        self._fill()
        engine = self._running[name]
        try:
            engine.wait_until_ready(400)
            yield engine
        finally:
            self._running.pop(name).close()
            print(engine.log())

    def close(self):
        while self._running:
            self._running.popitem()[1].close()

    def _fill(self):
        from cut_down_models import Model

        while self._waiting:
            name = self._waiting[0]
            ranks = sum(SETUPS[each].ranks for each in [*self._running, name])
            if ranks > MOST_RANKS_AT_ONCE:
                return
            setup, gpus = SETUPS[self._waiting.pop(0)], 0 if name == "host" else gpu_count()
            if setup.model not in self._models:
                place = self._folders.mktemp(setup.model), "cuda" if gpus else "cpu"
                self._models[setup.model] = Model(setup.model, *place)
            model, folder = self._models[setup.model], self._folders.mktemp(name)
            self._running[name] = Engine(model, folder, setup.ranks, gpus, setup.flags, setup.env)


def gpu_count():
    return torch.cuda.device_count() if has_gpu() else 0


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    items = (item for item in request.session.items if item.module is request.module)
    names = [item.callspec.params["name"] for item in items if "engine" in item.fixturenames]
    names = [name for name in names if name == "host" or gpu_count()]
    with contextlib.closing(Engines(names, tmp_path_factory)) as started:
        yield started


@pytest.fixture
def engine(engines, name):
    if name != "host" and not gpu_count():
        pytest.skip("no GPU")
    with engines.use(name) as ready:
        yield ready


def check_answers(engine, name, counts=True):
    """Prompts of several sizes, alone and then in a batch."""
    setup = SETUPS[name]
    lengths, tokens, batch = ((5, 40), 3, 2) if name == "host" else ((5, 200, 1500), 32, 24)
    before = engine.operations(setup.owner) if counts else 0
    answers = [engine.answer([prompt(length)], tokens)[0] for length in lengths]
    answers += engine.answer([prompt(10 + 13 * seed, seed) for seed in range(batch)], tokens)
    error = engine.model.mean_error(answers)
    made = engine.operations(setup.owner) - before if counts else None
    print(f"{name}: the logprobs are {error:.4f} from float32's; commd's operations: {made}")
    assert error < setup.most_error
    if counts and setup.owner:  # At least two for each of two layers, at each step.
        assert made >= 4 * tokens * (len(lengths) + 1)
    elif counts:
        assert not engine.daemon.json("list").get("buffers")


def check_a_restart(engine, name):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        before = engine.operations(SETUPS[name].owner)
        request = pool.submit(engine.answer, [prompt(5)], 12 if name == "host" else 4000)
        wait_until(lambda: engine.operations(SETUPS[name].owner) > before, 60)
        engine.daemon.process.send_signal(signal.SIGKILL)
        assert not request.done()
        check_answers(engine, name, counts=False)
        engine.daemon.restart(signal.SIGKILL)
        assert engine.model.mean_error(request.result()) < SETUPS[name].most_error
    wait_until(lambda: engine.operations(SETUPS[name].owner) > before)
    check_answers(engine, name)


def test_the_tutorial_runs_as_written(tmp_path):
    from cut_down_models import Model

    need("curl")
    env = install_on_host(tmp_path) | {"no_proxy": "localhost", "PORT": str(*free_ports(1))}
    env["MODEL"] = str(Model("tiny", tmp_path / "model", "cpu").folder)
    output = run_shell_in("docs/tutorial-engine.md", tmp_path, env)
    assert len(re.findall(rf'commd: rank . of 2: buffer "\S+" serves {CUSTOM}', output)) >= 2
    assert re.search(r"(?m)^vllm:tp\S+ +ready ", output)
    assert "all_reduce of 1 x 256 float32" in output
    replies = [json.loads(line) for line in output.splitlines() if line.startswith('{"id"')]
    before, after = (reply["choices"][0]["text"] for reply in replies)
    assert before == after != ""


@pytest.mark.parametrize("name", ["host"])
def test_it_serves_through_a_restart_of_the_daemon(engine, name):
    check_a_restart(engine, name)


@pytest.mark.parametrize("name", ["stock", "tp4-daemon-launch", "tp2-fp8", "tp4"])
def test_a_dense_model(engine, name):
    check_answers(engine, name)


@pytest.mark.parametrize("name", ["tp4-invariant"])
def test_logprobs_do_not_depend_on_the_size_of_the_step(engine, name):
    def first_logprobs(length):
        (said,) = engine.complete([prompt(1500)[:length]], 1, prompt_logprobs=0)
        return [each["logprob"] for top in said["prompt_logprobs"][1:200] for each in top.values()]

    check_answers(engine, name)
    for length in (600, 1024, 1500):
        assert first_logprobs(length) == first_logprobs(200)


@pytest.mark.parametrize("name", [name for name in SETUPS if name.startswith("moe")])
def test_an_moe_model(engine, name):
    check_answers(engine, name)


@pytest.mark.parametrize("name", ["no-daemon"])
def test_it_serves_without_a_daemon(engine, name):
    check_answers(engine, name)
    assert engine.log().count(f"{CUSTOM} takes its own path, since") >= 2


# Last, since vLLM's sleep asserts that the GPU's free memory grows.
@pytest.mark.parametrize("name", ["tp2"])
def test_it_serves_through_a_restart_a_sleep_and_a_checkpoint(engine, name):
    check_answers(engine, name)
    check_a_restart(engine, name)
    engine.ask("/sleep?level=1", {})
    wait_until(lambda: engine.daemon.buffers() == [])
    engine.ask("/wake_up", {})
    check_answers(engine, name)
    engine.ask("/checkpoint/prepare", {})
    wait_until(lambda: "prepared" in str(engine.ask("/checkpoint/status")).lower(), 60)
    wait_until(lambda: engine.daemon.buffers() == [])
    engine.ask("/checkpoint/restore", {})
    check_answers(engine, name)
