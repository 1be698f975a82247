"""What commd leaves to an engine: groups that it cannot serve, and calls for the switch.

The libraries here are doubles, since one GPU has no multicast.
"""

import os
import sys
from unittest import mock

import pytest

import commd.compat
from daemon import Daemon
from pool import run_group
from worker import EPS, torch

DOUBLES = {
    "deep_ep.py": """
class Config: ...
class Buffer:
    def __init__(self, group, *arguments, **options):
        self.given = arguments, options
    @staticmethod
    def get_dispatch_config(ranks):
        return Config()
""",
    "flashinfer/__init__.py": "",
    "flashinfer/comm/mnnvl.py": """
import os
def is_multicast_supported(device):
    return not os.environ.get("NO_MULTICAST")
""",
    "flashinfer/comm/__init__.py": """
class Workspace:
    def __init__(self, backend):
        self.backend, self.events = backend.replace("auto", "mnnvl"), []
        self.mc_ptr = 4096 * (self.backend == "mnnvl")
    def checkpoint_prepare(self):
        self.events.append("prepare")
    def checkpoint_restore(self, comm_backend):
        self.events.append("restore")
    def destroy(self):
        self.events.append("destroy")
def create_allreduce_fusion_workspace(backend, **options):
    return Workspace(backend)
def allreduce_fusion(workspace, **options):
    return f"its own {workspace.backend}"
def trtllm_create_ipc_workspace_for_all_reduce_fusion(**options):
    return "its own"
""",
    "vllm/__init__.py": "",
    "vllm/distributed/device_communicators/custom_all_reduce.py": """
class CustomAllreduce:
    def __init__(self, group, device):
        self.disabled, self.max_size = False, 1024
    def should_custom_ar(self, x):
        return True
    def custom_all_reduce(self, x):
        return "its own"
""",
    "vllm/models/beam/nvidia/allreduce.py": """
class BeamAllReduceWorkspace:
    multicast_ptr = 4096
    @classmethod
    def create(cls, *arguments):
        return cls()
def beam_allreduce_norm_residual_norm(*arguments):
    return "its own"
""",
}


@pytest.fixture
def doubles(tmp_path):
    for name, source in DOUBLES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    return str(tmp_path)


def take_over(w, folder, *_):
    sys.path.insert(0, folder)
    commd.compat.install()


def workspace_of(w, backend):
    from flashinfer.comm import create_allreduce_fusion_workspace

    sizes = {"max_token_num": 8, "hidden_dim": 4096, "dtype": torch.bfloat16}
    return create_allreduce_fusion_workspace(backend, group=w.group, **sizes)


def all_take_their_own_paths(w, folder, trouble, message):
    import deep_ep
    from flashinfer import comm
    from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce
    from vllm.models.beam.nvidia import allreduce as beam

    if w.rank == 1 and trouble.startswith("/"):
        os.environ |= {"COMMD_SOCKET": trouble, "COMMD_JOIN_TIMEOUT": "0.2"}
    device = "cuda:0" if trouble == "gpu" and w.rank == 1 else "cpu"
    if device != "cpu":
        mock.patch.multiple(
            torch.cuda, is_initialized=lambda: True, device=mock.MagicMock()
        ).start()
    if trouble == "no peer access":
        usual = commd._peers.engine_options
        commd._peers.engine_options = lambda *place: usual(*place) | {"peer_access": False}

    x = torch.ones(4, 64)
    assert CustomAllreduce(w.group, device).custom_all_reduce(x) == "its own"
    assert comm.allreduce_fusion(x, workspace_of(w, "trtllm"), 0) == "its own trtllm"
    create = comm.trtllm_create_ipc_workspace_for_all_reduce_fusion
    assert create(w.rank, 2, 8, 64, group=w.group) == "its own"
    workspace = beam.BeamAllReduceWorkspace.create(w.group, 64, 8, torch.bfloat16)
    assert beam.beam_allreduce_norm_residual_norm(x, x, *[None] * 5, workspace) == "its own"
    buffer = deep_ep.Buffer(w.group, 128, low_latency_mode=True)
    assert buffer.given == ((128,), {"low_latency_mode": True})
    assert type(deep_ep.Buffer.get_dispatch_config(2)) is deep_ep.Config

    with pytest.raises(commd.Error, match=message):
        deep_ep.ElasticBuffer(w.group)  # The original has none.
    if w.rank == 0:
        commd.compat.install(fallback=False)
    for make in (lambda: deep_ep.Buffer(w.group), lambda: CustomAllreduce(w.group, device)):
        with pytest.raises(commd.Error, match=message):
            make()


def check_fallback(node, folder, capfd, trouble, message):
    run_group(node, 2, [take_over, all_take_their_own_paths], folder, trouble, message)
    lines = [line for line in capfd.readouterr().err.splitlines() if line.startswith("commd: rank")]
    assert len(lines) == 2 * 5
    assert all("takes its own path, since" in line and message in line for line in lines)


def test_one_rank_has_no_daemon(host, doubles, capfd):
    check_fallback(host, doubles, capfd, f"{doubles}/nothing", "nothing")


def test_ranks_have_different_daemons(host, doubles, capfd):
    with Daemon("host") as other:
        check_fallback(host, doubles, capfd, str(other.socket), "differ in COMMD_SOCKET")


def test_the_quota_is_full(host, doubles, capfd):
    host.restart(config='[limits]\nbytes_per_device = "1KiB"')
    check_fallback(host, doubles, capfd, "quota", "bytes_per_device")


def test_the_daemon_has_no_gpu_and_a_worker_has(host, doubles, capfd):
    check_fallback(host, doubles, capfd, "gpu", "the daemon runs the host backend")


def test_the_gpus_have_no_peer_access(make_cluster, doubles, capfd):
    check_fallback(make_cluster("host", 1), doubles, capfd, "no peer access", "peer access")


def flashinfers_workspace_is_shared(w, folder):
    from flashinfer import comm

    small, large = w.case(512, 4096), w.case(513, 4096)
    for backend in ("mnnvl", "auto"):
        workspace = workspace_of(w, backend)
        assert isinstance(workspace, comm.Workspace)
        assert (workspace.backend, workspace.mc_ptr) == ("mnnvl", 4096)
        workspace.checkpoint_prepare()
        with pytest.raises(commd.ConflictError, match="checkpoint_restore"):
            comm.allreduce_fusion(small.x, workspace, 0)
        workspace.checkpoint_restore(None)
        small.check_sum(comm.allreduce_fusion(small.x, workspace, 0))
        for x, pattern in [(large.x, 0), (small.x, 13), (small.x, 2)]:
            assert comm.allreduce_fusion(x, workspace, pattern) == "its own mnnvl"
        workspace.destroy()
        assert workspace.events == ["prepare", "restore", "destroy"]
    with mock.patch.dict(os.environ, COMMD_MAX_MIB="5"):
        large.check_sum(comm.allreduce_fusion(large.x, workspace_of(w, "mnnvl"), 0))

    workspace = workspace_of(w, "trtllm")
    large.check_sum(comm.allreduce_fusion(large.x, workspace, 0))
    assert comm.allreduce_fusion(small.x, workspace, 13) == "its own trtllm"
    with mock.patch.dict(os.environ, NO_MULTICAST="1" * w.rank):
        workspace = workspace_of(w, "mnnvl")
    assert (workspace.backend, workspace.mc_ptr) == ("mnnvl", 0)
    large.check_sum(comm.allreduce_fusion(large.x, workspace, 0))


def beams_workspace_is_shared(w, folder):
    from vllm.models.beam.nvidia import allreduce as beam

    def call(case):
        norms = None, None, case.weight, EPS, None
        return beam.beam_allreduce_norm_residual_norm(case.x, case.residual, *norms, workspace)

    workspace = beam.BeamAllReduceWorkspace.create(w.group, 4096, 600, torch.bfloat16)
    assert workspace.multicast_ptr == 4096
    small = w.case(512, 4096)
    small.check_norm(*reversed(call(small)))
    assert call(w.case(513, 4096)) == "its own"


def test_large_calls_stay_with_the_switch(host, doubles, capfd):
    scenarios = [take_over, flashinfers_workspace_is_shared, beams_workspace_is_shared]
    run_group(host, 2, scenarios, doubles)
    log = capfd.readouterr().err
    assert log.count("calls of up to 4 MiB; larger ones stay with the switch") == 2 * 3
