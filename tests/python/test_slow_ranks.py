"""Whom a group waits for: the metric, `top`, `describe` and `trace`."""

import itertools
import json
import re
import time

import pytest

import commd
from daemon import wait_until
from pool import run_workers
from scripted import together
from threads import assert_works, in_background, join_all


def delays(node, name="tp"):
    return [int(rank["delay_ns"]) / 1e9 for rank in node.describe(name)["ranks"]]


def read_trace(node, *arguments):
    """Each rank's slices, in order."""
    result = node.ctl("trace", *arguments)
    assert result.returncode == 0, result.stderr
    events = json.loads(result.stdout)["traceEvents"]
    titles = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert all(title.startswith(f"rank {tid - 1} (pid ") for tid, title in titles.items())
    return [[e for e in events if e["ph"] == "X" and e["tid"] == tid] for tid in sorted(titles)]


def call_late(group, *seconds):
    for worker, late in zip(group, seconds, strict=True):
        worker.begin(f"[time.sleep({late}), total()][1]")
    assert [worker.result() for worker in group] == [len(group)] * len(group)


def test_a_rank_is_charged_only_while_all_others_wait_for_it(plain_node, spawn_group, launch):
    group = spawn_group(3, launch=launch)
    together(group, "total()")
    time.sleep(0.1)
    before = delays(plain_node)
    call_late(group, 0, 1, 2)
    call_late(group, 1, 1, 0)
    time.sleep(0.1)
    added = [now - then for now, then in zip(delays(plain_node), before, strict=True)]
    assert added == pytest.approx([0, 0, 1], abs=0.4)
    shown = plain_node.ctl("describe", "tp").stdout
    assert re.search(rf"(?m)^2 .* {commd.__version__} +#3 +\d+\.\d{{3}} s +attached$", shown)


def test_a_reset_counts_no_wait_twice_and_loses_none(plain_node, spawn_group):
    group = spawn_group(2)
    together(group, "total()")
    for _ in range(2):
        time.sleep(0.1)
        before = delays(plain_node)[1]
        call_late(group, 0, 1)
        together(group, "len(tp.reset())")
        time.sleep(0.3)
        assert delays(plain_node)[1] - before == pytest.approx(1, abs=0.4)


def replay_with_one_rank_late(w):
    with w.join() as tp:
        case = w.case(1, 1024)
        replay = w.replayable(lambda: [tp.all_reduce(case.x) for _ in range(60)])
        w.meet()
        for _ in range(40):  # More operations than a history holds.
            time.sleep(0.05 * (w.rank == 1))
            replay()
            w.sync()


def test_every_wait_counts_under_graph_replay_and_outlasts_the_job(fast_node, launch):
    run_workers(fast_node, launch, 2, [replay_with_one_rank_late])
    (dump,) = fast_node.json("dump", "tp")["dumps"]
    assert int(dump["buffer"]["ranks"][1]["delay_ns"]) > 1.5e9
    assert [len(trail["operations"]) for trail in dump["trails"]] == [16, 16]
    slices = read_trace(fast_node, "tp")[0]
    works = [s["args"]["operation"] for s in slices if s["cat"] == "work"]
    assert works == list(range(2400 - 1023, 2401))
    # Within a replay, either rank may be late by the scheduler's choice.
    firsts = [s["name"] for s in slices if s["args"]["operation"] % 60 == 1]
    assert firsts.count("waiting for rank 1") > len(works) // 60 // 2


def work_between_a_send_and_its_hook(w):
    from exact_tokens import Tokens

    with w.join_moe(hidden=512, num_experts=12, top_k=4) as ep:
        t = Tokens(w, 4)
        for seconds in (0, 1):
            w.meet()
            got = ep.dispatch(t.x, t.ids, hook=True)
            w.sync()
            time.sleep(seconds)
            got.hook()
            w.sync()


def test_work_between_a_send_and_its_hook_is_no_wait(fast_node, launch):
    run_workers(fast_node, launch, 2, [work_between_a_send_and_its_hook])
    for trail in fast_node.json("dump", "ep")["dumps"][0]["trails"]:
        assert int(trail["operations"][-1]["duration_ns"]) < 0.5e9


def test_top_names_the_slowest_rank(host, spawn_group):
    group = spawn_group(2)
    for rank, worker in enumerate(group):
        worker.begin(f"[(time.sleep({0.05 * rank}), total()) for _ in range(10**6)]")
    wait_until(lambda: delays(host)[1] > 0)
    assert re.search(r"(?m)^tp .* rank 1 \(\d+%\) ", host.ctl("top", "-n", 1).stdout)
    first, late = host.json("top", "-n", 1)["buffers"][0]["delay_by_rank"]
    assert 1 >= late > 2 * first


def test_a_trace_has_work_and_waiting_apart_and_shows_a_death(plain_node, spawn_group, launch):
    node, group = plain_node, spawn_group(3, launch=launch)
    together(group, "total()")
    call_late(group, 0, 0, 1)
    for worker in group[:2]:
        worker.begin("[total(), 0]")
    wait_until(lambda: [r["operation"] for r in node.describe()["ranks"]] == ["3", "3", "2"])
    group[2].kill()
    assert all("AbortedError" in worker.result() for worker in group[:2])
    for worker in group[:2]:
        worker.kill()
    wait_until(lambda: node.buffers() == [])

    rows = read_trace(node, "tp")
    for row in rows:
        for one, following in itertools.pairwise(row):
            assert 0 <= one["ts"] <= one["ts"] + one["dur"] <= following["ts"] + 1e-3
    for row in rows[:2]:
        wait, work, last = row[-3:]
        assert (wait["name"], wait["cat"]) == ("waiting for rank 2", "wait")
        assert wait["dur"] == pytest.approx(1e6, abs=4e5)
        assert (work["name"], work["cat"]) == ("all_reduce of 2 x 16 float32", "work")
        assert work["ts"] == pytest.approx(rows[2][-1]["ts"], abs=2e5)
        assert (last["name"], last["args"]["operation"]) == ("unfinished, without rank 2", 3)
    assert [s["cat"] for s in rows[2] if s["args"]["operation"] == 2] == ["work"]


def test_a_trace_can_go_back_and_old_ones_are_cut_short(host):
    group = join_all(host, 2)
    assert read_trace(host, "tp") == [[], []]
    for _ in range(17):
        for _ in range(20):
            assert_works(group)
        for reset in [in_background(tp.reset) for tp in group]:
            reset.result()

    def count_works(back):
        return sum(s["cat"] == "work" for s in read_trace(host, "tp", "--back", back)[0])

    assert [count_works(back) for back in (0, 1, 16, 17)] == [0, 20, 20, 16]
    assert "remembers 18 generation(s)" in host.refusal("trace", "tp", "--back", 18)
    assert "has had no workers" in host.refusal("trace", "other")
