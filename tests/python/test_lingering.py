"""Under MPS, the daemon's kernel for a small all-reduce can stay to run the next ones."""

import re
import time

import pytest

import commd
from daemon import scrape
from pool import run_workers
from worker import EPS, torch

HIDDEN = 2048


def lingered(port):
    sample = r'^commd_lingered_operations_total\{.*"tp".*\} (\d+)'
    return int(re.search(sample, scrape(port), re.MULTILINE)[1])


def chain(w, tp, in_arena, tokens=(2,), between=lambda: None):
    """Returns a function that replays 24 calls, each on the last one's result, and checks them."""

    def place(tensor):
        return tp.empty(tensor.shape).copy_(tensor) if in_arena else tensor.clone()

    cases = [w.case(tokens[i % len(tokens)], HIDDEN) for i in range(24)]
    weights, outs, hiddens = (
        [place(getattr(case, name)) for case in cases] for name in ("weight", "x", "residual")
    )

    def step():
        for i, case in enumerate(cases):
            # The same memory is rewritten between calls, as a matmul's output is.
            x, residual = outs[0][: len(case.x)], hiddens[i].copy_(case.residual)
            tp.all_reduce_rmsnorm(
                x.copy_(case.x),
                residual if i % 5 else None,
                weights[i],
                EPS,
                out=outs[i],
                residual_out=residual,
            )
            between()

    replay = w.replayable(step)

    def check(replays=20):
        for _ in range(replays):
            replay()
        for i, case in list(enumerate(cases))[1:]:
            case.check_norm(outs[i], hiddens[i], with_residual=i % 5 != 0)
        tp.check()

    check.step = step  # A graph does not keep the tensors that it reads.
    return check


def calls_give_what_a_launch_gives(w, port):
    with w.join(hidden=HIDDEN, arena_bytes=8 << 20) as tp, w.join("other") as other:
        for in_arena in (True, False):
            check = chain(w, tp, in_arena)
            before = lingered(port)
            check()
            w.meet()
            time.sleep(0.1)
            assert lingered(port) > before
        for rank in range(w.world_size):
            time.sleep(0.05 * (rank == w.rank))
            check(2)
        chain(w, tp, True, tokens=(3, 3, 3, 1))()
        case = w.case(1, 1024)
        total = torch.empty_like(case.x)
        chain(w, tp, False, between=lambda: other.all_reduce(case.x, out=total))()
        case.check_sum(total)


def growth_does_not_stop_traffic(w, _port):
    with w.join(hidden=HIDDEN) as tp:
        case = w.case(1, HIDDEN)
        totals = torch.empty(200, 1, HIDDEN, dtype=case.x.dtype, device=w.device)
        replay = w.replayable(lambda: [tp.all_reduce(case.x, out=total) for total in totals])
        for step in range(1, 5):
            totals.zero_()
            for _ in range(30):
                replay()
            tp.resize(max_tokens=400 * step)
            for total in totals.cpu():
                case.check_sum(total)


def a_mismatch_is_named_with_its_number(w, _port):
    with w.join(hidden=HIDDEN) as tp:
        case = w.case(2, HIDDEN)
        total = torch.empty_like(case.x)
        last = total[: 1 + (w.rank > 0)]
        w.replayable(
            lambda: [
                *(tp.all_reduce(case.x, out=total) for _ in range(50)),
                tp.all_reduce(case.x[: len(last)], out=last),
            ]
        )()
        assert last.isnan().all()
        with pytest.raises(commd.MismatchError, match="#51"):
            tp.check()
        tp.reset()
        for _ in range(20):
            tp.all_reduce(case.x, out=total)
        case.check_sum(total)


@pytest.mark.parametrize(
    "scenario",
    [
        calls_give_what_a_launch_gives,
        growth_does_not_stop_traffic,
        a_mismatch_is_named_with_its_number,
    ],
)
def test_kernels_that_linger(mps_node, scenario):
    port = mps_node.serve_metrics("grace_seconds = 0\nlinger_microseconds = 2000")
    run_workers(mps_node, "daemon", 3, [scenario], port)


def nothing_lingers(w, port):
    with w.join(hidden=HIDDEN) as tp:
        chain(w, tp, False)()
        assert lingered(port) == 0


def test_it_can_be_turned_off(mps_node):
    port = mps_node.serve_metrics("grace_seconds = 0\nlinger_microseconds = 0")
    run_workers(mps_node, "daemon", 2, [nothing_lingers], port)
