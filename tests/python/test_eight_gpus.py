"""A GPU for each rank, on a stand-in driver that keeps CUDA's rules but computes nothing."""

import json
import os
import subprocess
import sys

import pytest

from daemon import ROOT, wait_until
from fake_node import FOLDER, FakeNode, outcome

pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="this build has no CUDA code")

UPPER = range(4, 8)


def uuid(gpu):
    return f"GPU-00000000-0000-0000-0000-00000000000{gpu}"


def launched(launch, gpus=range(8)):
    return [{"launch": launch, "device": gpu} for gpu in gpus]


def assert_all_fail(outcomes, *words):
    assert all(word in said.get("error", "") for said in outcomes for word in words), outcomes


def test_the_stand_in_finds_a_stray_context():
    program = "import ctypes; ctypes.CDLL('libcuda.so.1').cudaStreamQuery(None)"
    with pytest.raises(AssertionError), FakeNode() as node:  # noqa: PT012
        subprocess.run([sys.executable, "-c", program], env=node.env, check=True)
        found = list(node.events("violation").values())
    assert found == [["cudaStreamQuery was called with no context"]]


@pytest.mark.parametrize("scenario", ["life_cycle", "moe"])
@pytest.mark.parametrize("launch", ["inline", "daemon"])
@pytest.mark.parametrize("mps", [0, 1])
def test_each_process_keeps_to_its_own_gpus(scenario, launch, mps):
    with FakeNode(mps=mps) as node:
        assert node.run(scenario, launch=launch) == launched(launch)
        assert node.daemon_contexts() == (set(range(8)) if launch == "daemon" else set())


def test_a_graph_finds_memory_at_its_addresses_all_through_a_checkpoint(capfd):
    with FakeNode() as node:
        assert node.run("checkpoint", UPPER) == launched("inline", UPPER)
    assert capfd.readouterr().err.count("a graph was replayed before it was restored") == 4


@pytest.mark.parametrize("launch", ["inline", "daemon"])
def test_a_full_first_gpu_harms_no_job_on_the_others(launch):
    with FakeNode(full=0) as node:
        assert node.run("life_cycle", UPPER, launch=launch) == launched(launch, UPPER)


@pytest.mark.parametrize("mps", [0, 1])
def test_auto_is_inline_and_ranks_that_name_no_gpu_each_get_their_own(mps):
    with FakeNode(mps=mps) as node:
        assert node.run("two_buffers", device=None) == launched("inline")
        assert node.daemon_contexts() == set()


@pytest.mark.parametrize("peers", ["pairs", "none"])
def test_without_peer_access_nccl_carries_the_traffic(peers):
    with FakeNode(peers=peers) as node:
        assert node.run("life_cycle", UPPER) == launched("daemon", UPPER)
        assert "they have no peer access" in node.describe()["relay"]["reason"]
        assert node.count_probes() == 0
        node.release_workers()
        wait_until(lambda: node.buffers() == [])
        assert node.daemon_contexts() == set(UPPER)


def test_partial_peer_access_serves_the_pairs_that_have_it():
    with FakeNode(peers="pairs") as node:
        assert node.run("life_cycle", [6, 7]) == launched("inline", [6, 7])


def test_a_pair_whose_stores_vanish_is_named_and_goes_over_nccl(capfd):
    with FakeNode(lost="6,5") as node:
        assert node.run("all_reduce", UPPER) == launched("daemon", UPPER)
        pair = f"rank 2 ({uuid(6)}) cannot reach the GPU of rank 1 ({uuid(5)})"
        for text in (node.describe()["relay"]["reason"], capfd.readouterr().err):
            assert pair in text
            assert "ACS, or an IOMMU" in text
        node.release_workers()
        assert node.run("all_reduce", [4, 5, 7]) == launched("inline", [4, 5, 7])
        assert node.count_probes() == 1


def test_an_operators_buffer_goes_over_nccl_only_while_its_workers_need_that():
    with FakeNode() as node:
        node.json("create", "tp", "--world-size=2", "--max-tokens=16", "--hidden=1024")
        assert node.run("all_reduce", [0, 1], env={"NCCL_P2P_DISABLE": "1"}) == launched(
            "daemon", [0, 1]
        )
        node.release_workers()
        assert node.run("all_reduce", [0, 1]) == launched("inline", [0, 1])


@pytest.mark.parametrize(
    ("node", "options", "words"),
    [
        ({}, {"launch": "inline"}, "ask for auto or daemon launch"),
        ({"nccl": "/no/nccl.so"}, {}, "cannot load NCCL"),
    ],
)
def test_if_nccl_cannot_step_in_the_error_has_both_causes(node, options, words):
    with FakeNode(lost="0,1", **node) as node:
        assert_all_fail(node.run("all_reduce", [0, 1], **options), "Unavailable", "ACS", words)


@pytest.mark.parametrize(
    ("node", "env", "reason"),
    [
        ({"peers": "none"}, {}, "they have no peer access"),
        ({"lost": "7,0"}, {}, "ACS, or an IOMMU"),
        ({"config": 'peer_access = "off"'}, {}, "turned off by the daemon's config"),
        ({"daemon_env": {"NCCL_P2P_DISABLE": "1"}}, {}, "in the daemon's environment"),
        ({}, {"NCCL_P2P_DISABLE": "1"}, "in a worker's environment"),
        ({}, {"NCCL_P2P_LEVEL": "LOC"}, "in a worker's environment"),
    ],
)
def test_without_peer_access_a_drop_in_leaves_the_engine_its_own_path(node, env, reason, capfd):
    with FakeNode(**node) as node:
        assert node.run("drop_in", env=env) == [None] * 8
        assert capfd.readouterr().err.count(reason) == 8
        assert node.daemon_contexts() == set()


def test_a_drop_in_is_served_where_there_is_peer_access():
    with FakeNode() as node:
        assert node.run("drop_in") == launched("inline")


def test_ranks_on_one_gpu_need_no_peer_access():
    with FakeNode(peers="none", mps=1) as node:
        said = node.run("all_reduce", [3, 3], env={"NCCL_P2P_DISABLE": "1"})
        assert said == launched("inline", [3, 3])


def test_a_trusted_driver_is_not_tried():
    with FakeNode('peer_access = "trust"', lost="0,1") as node:
        assert node.run("all_reduce", [0, 1]) == launched("inline", [0, 1])
        assert node.count_probes() == 0


def test_a_failed_pair_is_not_written_into_an_operators_buffer():
    with FakeNode(lost="0,1") as node:
        assert node.run("drop_in", [0, 1]) == [None] * 2
        made = node.json("create", "tp", "--world-size=2", "--max-tokens=16", "--hidden=1024")
        assert not made["buffer"]["spec"].get("no_peer_access")


def test_a_probe_that_fails_for_another_reason_does_not_blame_the_machine():
    with FakeNode(daemon_env={"FAKE_GPUS_NO_ROOM_TO_MAP": "1"}) as node:
        assert node.run("all_reduce", [0, 1]) == launched("inline", [0, 1])
        assert "so the driver is trusted: CUDA could not give a GPU access" in node.log()


def test_newcomers_are_tried_against_each_other():
    with FakeNode(lost="2,3", daemon_env={"FAKE_GPUS_LOAD_MS": "500"}) as node:
        options = {"first_ranks": [0, 1], "join_timeout": 8}
        founders = [node.start_worker("elastic", r, 4, r, **options) for r in (0, 1)]
        assert [outcome(worker) for worker in founders] == launched("inline", [0, 1])
        newcomers = [node.start_worker("elastic", r, 4, r, **options) for r in (2, 3)]
        assert any("ACS" in outcome(worker)["error"] for worker in newcomers)


def test_a_newcomer_whose_gpu_is_out_of_reach_is_refused():
    with FakeNode(lost="0,2") as node:
        founders = [node.start_worker("elastic", r, 3, r, first_ranks=[0, 1]) for r in (0, 1)]
        assert [outcome(worker) for worker in founders] == launched("inline", [0, 1])
        newcomer = node.start_worker("elastic", 2, 3, 2, first_ranks=[0, 1])
        assert_all_fail([outcome(newcomer)], "cannot reach the GPU of rank 2", "ACS")


@pytest.mark.parametrize("scenario", ["life_cycle", "moe", "drop_in"])
def test_workers_that_see_only_their_own_gpu_launch_inline(scenario):
    with FakeNode() as node:
        assert node.run(scenario, sees_own=True) == launched("inline", [0] * 8)


def test_if_they_cannot_import_each_others_memory_the_daemon_launches():
    with FakeNode(no_import=1) as node:
        assert node.run("life_cycle", sees_own=True) == launched("daemon", [0] * 8)
        assert "would not map that GPU's memory" in node.describe()["launch_reason"]
        node.release_workers()
        assert_all_fail(node.run("moe", sees_own=True, launch="inline"), "use daemon launch")
        assert node.run("drop_in", sees_own=True) == [None] * 8


def test_multicast_is_bound_and_released_on_the_ranks_gpus():
    with FakeNode(multicast=1, mps=1) as node:
        said = node.run("life_cycle", UPPER, launch="daemon", multicast=True)
        assert said == launched("daemon", UPPER)
        assert not node.describe().get("multicast_obstacle")


def test_the_daemon_answers_and_serves_others_while_it_loads_kernels():
    with FakeNode('peer_access = "trust"', daemon_env={"FAKE_GPUS_LOAD_MS": "4000"}) as node:
        assert node.run("moe", [0], launch="daemon") == launched("daemon", [0])
        (earlier,) = node._workers
        loading = node.start_group("all_reduce", [1, 2], launch="daemon")
        wait_until(lambda: "1" in node.events("loading")[node.process.pid])
        # Freeing that buffer pauses the executor, under the registry's lock.
        earlier.stdin.close()
        wait_until(lambda: node.buffers() == ["tp"])
        assert node.ctl("health").returncode == 0
        assert node.state() != "ready"
        assert [outcome(worker) for worker in loading] == launched("daemon", [1, 2])


@pytest.mark.parametrize("launch", ["inline", "daemon"])
@pytest.mark.parametrize(
    ("error", "words"), [(222, "the driver is too old for its PTX"), (209, "is for other GPUs")]
)
def test_a_build_that_the_gpu_cannot_run_says_why(launch, error, words):
    with FakeNode(load_error=error) as node:
        assert_all_fail(node.run("all_reduce", [0, 1], launch=launch), "Unavailable", words)
        assert "peer access could not be tried" in node.log()


def test_the_doctor_names_a_bad_pair_and_measures_shared_memory():
    with FakeNode(lost="1,0", daemon_env={"CUDA_VISIBLE_DEVICES": "0,1"}) as node:
        rows = json.loads(node.ctl("--json", "doctor").stdout)["checks"]
    checks = {row["check"]: row for row in rows}
    assert checks["inline launch"]["result"] == "fail"
    assert f"({uuid(1)}) cannot reach" in checks["inline launch"]["detail"]
    assert "free in /dev/shm" in checks["shared memory"]["detail"]


@pytest.mark.parametrize(
    ("present", "toolkit", "options", "expected"),
    [
        ("9.0 9.0", "80 90 100 120", [], "90-real"),
        ("8.9 12.0 7.5", "75 80 89 90 120", [], "89-real;120-real"),
        ("10.0", "80 90", [], "90-virtual"),
        ("", "80 90", [], "90-virtual;80-real;90-real"),
        (
            "9.0",
            "80 90 100 120",
            ["-DCOMMD_ALL_GPUS=ON"],
            "90-virtual;80-real;90-real;100-real;120-real",
        ),
    ],
)
def test_a_build_has_machine_code_for_the_gpus_present(
    tmp_path, present, toolkit, options, expected
):
    for name, line in {"nvidia-smi": f"'%s\\n' {present}", "nvcc": f"'sm_%s\\n' {toolkit}"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf {line}")
        (tmp_path / name).chmod(0o755)
    script = tmp_path / "show.cmake"
    script.write_text(
        f'include({ROOT}/cmake/architectures.cmake)\nmessage(STATUS "${{architectures}}")'
    )
    command = ["cmake", "-DCMAKE_CUDA_COMPILER=nvcc", *options, "-P", script]
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output(command, env=env, text=True) == f"-- {expected}\n"
