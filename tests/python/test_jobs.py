"""Jobs that use one buffer name never form one group, and a job inherits nothing from the last."""

import time

import pytest

import commd
from daemon import wait_until
from scripted import together
from threads import assert_works, in_background, join

LAUNCHERS = {
    "commd": lambda job: {"COMMD_JOB": f"job{job}"},
    "torchrun": lambda job: {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": f"2950{job}"},
    "kubeflow": lambda job: {"MASTER_ADDR": f"master-{job}", "MASTER_PORT": "29500"},
    "paddle": lambda job: {"PADDLE_MASTER": f"10.0.0.1:600{job}"},
    "mpirun": lambda job: {"PMIX_NAMESPACE": f"prterun-{job}"},
    "ray": lambda job: {"RAY_JOB_ID": f"0{job}000000"},
    "srun": lambda job: {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": str(job)},
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_rank_of_another_job_is_refused_and_disturbs_nobody(host, launcher, monkeypatch):
    def launch(job):
        for variable, value in LAUNCHERS[launcher](job).items():
            monkeypatch.setenv(variable, value)

    launch(1)
    first = in_background(join, host, 0, 2)
    wait_until(lambda: host.buffers() == ["tp"])
    launch(2)
    with pytest.raises(commd.ConflictError, match=r"the job .* has it, and this worker is of"):
        join(host, 1, 2)
    launch(1)
    second = join(host, 1, 2)
    assert_works([first.result(), second])


def test_process_groups_are_told_apart_with_no_launcher(host, spawn, tmp_path):
    pytest.importorskip("torch")
    workers = {(job, rank): spawn() for job in "ab" for rank in (0, 1)}
    for (job, rank), worker in workers.items():
        worker.begin("os.environ.update(GLOO_SOCKET_IFNAME='lo'); import torch.distributed as dist")
        store = f"file://{tmp_path}/{job}"
        worker.begin(f"dist.init_process_group('gloo', {store!r}, rank={rank}, world_size=2)")
    assert [(worker.result(), worker.result()) for worker in workers.values()] == [(None, None)] * 4

    # Each finds its place, and then the test says when it joins.
    find = "place = commd._nodes.place_in(commd.connect()._native, dist.group.WORLD)"
    together(workers.values(), f"0; {find}; commd._nodes.place_of = lambda *_: place")
    workers["a", 0].begin_join(0, 2)
    wait_until(lambda: host.buffers() == ["tp"])
    assert "another process group has it" in workers["b", 1].begin_join(1, 2).result()
    assert "another process group has it" in spawn().begin_join(1, 2).result()
    assert (workers["a", 1].begin_join(1, 2).result(), workers["a", 0].result()) == (None, None)
    assert together([workers["a", 0], workers["a", 1]], "total()") == [2, 2]


def test_only_its_own_job_replaces_a_lost_rank(host, spawn, spawn_group):
    survivor, victim = spawn_group(2, job="a")
    victim.kill()
    host.restart()
    survivor.begin("tp.reset()")
    for job in ({"job": "b"}, {}):
        stranger = spawn().begin_join(1, 2, join_timeout=1, **job).result()
        assert 'the job "a" has it' in stranger
    replacement = spawn().begin_join(1, 2, job="a")
    assert (survivor.result(), replacement.result()) == ([[0, 0, None]], None)
    assert together([survivor, replacement], "total()") == [2, 2]


def test_a_replacement_is_refused_while_it_may_be_another_nameless_jobs(host, spawn, spawn_group):
    survivor, victim = spawn_group(2)
    victim.kill()
    wait_until(lambda: host.state() == "failed")
    others = [spawn().begin_join(rank, 2) for rank in (0, 1)]
    wait_until(lambda: host.describe()["ranks"][1]["awaiting_reset"])
    time.sleep(1)
    assert "the new workers may be another job's" in survivor.do("tp.reset()")
    survivor.do("tp.close()")
    assert [worker.result() for worker in others] == [None, None]
    assert together(others, "total()") == [2, 2]


def test_a_job_that_starts_again_gets_what_it_asks_for(host, spawn_group):
    host.restart(config="grace_seconds = 60")
    (worker,) = spawn_group(1)
    worker.do("[tp.resize(max_tokens=9000, dtype='float16'), tp.suspend()]")
    worker.kill()
    wait_until(lambda: host.state() == "idle")
    (worker,) = spawn_group(1)
    assert worker.do("[tp.max_tokens, tp.dtype, total()]") == [8, "float32", 1]


@pytest.mark.parametrize("restarts", [False, True])
def test_workers_leave_an_operators_buffer_as_the_operator_had_it(host, restarts):
    host.json("create", "tp", "--world-size=1", "--max-tokens=8", "--hidden=16", "--dtype=fp32")
    with join(host) as tp:
        tp.resize(dtype="float16", hidden=32)
        host.json("resize", "tp", "--max-tokens=99")
        tp.suspend()
        if restarts:
            host.restart()
            wait_until(lambda: host.state() == "suspended")
    with join(host) as tp:
        assert (tp.max_tokens, tp.hidden, tp.dtype) == (99, 16, "float32")
        assert_works([tp])


def test_a_job_that_starts_again_inherits_no_refusal(host, spawn):
    assert "InvalidArgumentError" in spawn().begin_join(0, 3, hidden=99999).result()
    time.sleep(0.05)  # A process's age is known to a tick of 10 ms.
    early = spawn().begin_join(1, 2)
    time.sleep(6)  # A refusal would have ended its wait after 5 s.
    assert (spawn().begin_join(0, 2).result(), early.result()) == (None, None)


def test_a_jobs_name_stays_text(host, monkeypatch):
    monkeypatch.setenv("COMMD_JOB", "a\n\x1b[2J{}\udcff")
    first = in_background(join, host, 0, 2)
    wait_until(lambda: host.buffers() == ["tp"])
    with pytest.raises(commd.ConflictError) as refusal:
        join(host, 1, 2, job="b")
    assert "\x1b" not in str(refusal.value) + host.log()
    assert_works([join(host, 1, 2), first.result()])
    with pytest.raises(commd.InvalidArgumentError, match="the job's name 5000 is outside"):
        join(host, name="other", job="x" * 5000)
