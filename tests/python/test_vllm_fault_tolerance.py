"""vLLM's own fault tolerance, on the DeepEP drop-in. Each rank is a server, as vLLM requires."""

import concurrent.futures
import contextlib
import json
import os
import signal
import time

import pytest

from backends import start
from daemon import wait_until
from engine_parts import SITE
from programs import free_ports
from vllm_engine import Engine, prompt
from worker import torch

pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(not SITE.exists(), reason="tests/run fetches vLLM")

FLAGS = "--data-parallel-size 2 --enable-expert-parallel --moe-backend batched_triton"
FLAGS += " --all2all-backend deepep_low_latency --max-num-batched-tokens 64"
FLAGS += " --cudagraph-capture-sizes 1 8 --cpu-distributed-timeout-seconds 20"
FLAGS += ' --enable-fault-tolerance --fault-tolerance-config {"request_failure_policy":"recompute"}'
# vLLM goes on without a rank only if the others have room for its experts.
SPARE = {"num_redundant_experts": 32, "use_async": False, "communicator": "torch_gloo"}
SPARE_FLAGS = f"--enable-eplb --eplb-config {json.dumps(SPARE, separators=(',', ':'))}"
MOST_ERROR = 0.05


@contextlib.contextmanager
def serve(folders, flags, env):
    from cut_down_models import Model

    with start("cuda") as daemon, contextlib.ExitStack() as stack:
        model, gpus = Model("moe", folders.mktemp("moe"), "cuda"), torch.cuda.device_count()
        flags = f"{FLAGS} {flags} --data-parallel-rpc-port {free_ports(1)[0]}"
        engines = []
        for rank in range(2):
            own = f"{flags} --data-parallel-rank {rank} --device-ids {rank % gpus}"
            place = model, folders.mktemp("rank"), 2, gpus
            engine = Engine(*place, own, env | {"COMMD_ENABLE": "1"}, daemon)
            stack.callback(lambda engine=engine: print(engine.log()))
            engines.append(stack.enter_context(engine))
        for engine in engines:
            engine.wait_until_ready(400)
        check_answers(engines)
        yield engines


def check_answers(engines):
    for engine in engines:
        answers = engine.answer([prompt(5), prompt(100, 1)], 8)
        assert engine.model.mean_error(answers) < MOST_ERROR


def status_of(engine):
    return engine.ask("/v1/fault_tolerance/status")["engines"][0]


def await_status(engines, wanted):
    wait_until(lambda: all(status_of(engine)["status"] == wanted for engine in engines), 90)


def recover(engines, instruction, **params):
    await_status(engines, "unhealthy")
    assert status_of(engines[0])["mask"] == [0, 1]
    for engine in engines:
        order = {"instruction": instruction, "params": params, "request_id": "first"}
        engine.ask("/v1/fault_tolerance/apply", order)
    await_status(engines, "healthy")


@contextlib.contextmanager
def request_that_loses_rank_1(engines, signal_name):
    """Gives the lost worker's pid, once commd has masked it. The request must end well."""
    (pid,) = engines[1].call_workers("probe_signal_in_step", signal_name, 4)
    pool, began = concurrent.futures.ThreadPoolExecutor(), time.monotonic()
    request = pool.submit(engines[0].answer, [prompt(20, 2)], 12)
    pool.shutdown(wait=False)
    wait_until(lambda: "rank 0 goes on without rank 1" in engines[0].log(), 60)
    masked = time.monotonic()
    yield int(pid)
    assert engines[0].model.mean_error(request.result(60)) < MOST_ERROR
    print(f"masked after {masked - began:.1f} s; answered after {time.monotonic() - began:.1f} s")


def test_both_ranks_serve_again_after_one_has_stalled(tmp_path_factory):
    with serve(tmp_path_factory, "", {"COMMD_TIMEOUT": "15"}) as engines:
        with request_that_loses_rank_1(engines, "SIGSTOP") as pid:
            os.kill(pid, signal.SIGCONT)
            recover(engines, "retry")
        check_answers(engines)


def test_one_rank_serves_on_after_the_other_is_killed(tmp_path_factory):
    with serve(tmp_path_factory, SPARE_FLAGS, {}) as engines:
        with request_that_loses_rank_1(engines, "SIGKILL"):
            recover(engines[:1], "scale_down", removed_dp_ranks=[1])
        check_answers(engines[:1])
