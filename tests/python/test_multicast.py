"""A buffer that asks for NVLink multicast gives the same bits with it, or says why it has none."""

import re

from daemon import commctl
from pool import run_workers
from worker import SPREAD


def sums_before_and_after_changes(w):
    with w.join(multicast=True) as tp:
        for change in (
            lambda: None,
            lambda: tp.resize(max_tokens=512),
            lambda: (tp.suspend(), tp.resume()),
        ):
            change()
            for tokens in (1, 16, 700):
                case = w.case(tokens, 1024)
                case.check_norm(*case.run(tp, algorithm="two_shot"))
        described = commctl("describe", "tp").stdout
        w.meet()
    return re.search("Multicast: +(.*)", described)[1]


def test_it_is_used_or_all_ranks_fall_back_and_say_why(fast_node, launch, capfd):
    verdict = run_workers(fast_node, launch, 3, [sums_before_and_after_changes])[0]
    if SPREAD and verdict == "on":
        return
    reason = "the host backend has none" if fast_node.backend == "host" else "support it|of its own"
    assert re.search("needs daemon launch" if launch == "inline" else reason, verdict)
    assert f"multicast is {verdict}" in capfd.readouterr().err
