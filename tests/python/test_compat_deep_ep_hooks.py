"""The hooks of DeepEP's low-latency calls."""

import contextlib
import types
import weakref

from backends import FAST_KINDS
from commd.compat import deep_ep
from commd.compat.deep_ep._events import Overlap
from exact_tokens import EXPERTS, Tokens, check_batched
from moe_reference import assert_same
from pool import cases
from worker import torch


def a_hook_reads_no_input_and_only_it_writes_out(w):
    """With these sizes, rank 0 learns in its hook that it must send another way. And the combine
    is larger than a slot."""
    buffer, t = deep_ep.Buffer(w.group), Tokens(w, [2, 0, 900], 8192)
    x, ids, weights = t.x.clone(), t.ids.clone(), t.weights.clone()
    rows, counts, handle, _, hook = buffer.low_latency_dispatch(
        x, ids, 900, EXPERTS, use_fp8=False, return_recv_hook=True
    )
    x.fill_(7), ids.fill_(0)
    hook()
    check_batched(t, rows, counts)

    ids.copy_(t.ids)
    y, _, hook = buffer.low_latency_combine(
        rows, ids, weights, handle, return_recv_hook=True, out=x
    )
    rows.fill_(7), ids.fill_(0), weights.fill_(0)
    assert (x == 7).all()
    hook()
    assert y is x
    t.assert_summed(y, t.weight_sums())


def a_mask_spares_the_call_in_flight(w):
    """As above, rank 0 sends in its hook."""
    buffer, t = deep_ep.Buffer(w.group, enable_shrink=True), Tokens(w, [6, 0, 900], 8192)
    rows, counts, _, _, hook = buffer.low_latency_dispatch(
        t.x, t.ids, 900, EXPERTS, use_fp8=False, return_recv_hook=True
    )
    if w.rank == 0:
        buffer.low_latency_update_mask_buffer(1, True)
    hook()
    check_batched(t, rows, counts)
    w.meet()


def a_hook_works_on_the_stream_of_its_call(w):
    buffer = deep_ep.Buffer(w.group)
    statistics = torch.zeros(4, dtype=torch.int32, device=w.device)

    def call_on_a_busy_stream(hook):
        with torch.cuda.stream(torch.cuda.Stream() if w.on_gpu else None):
            if w.on_gpu:
                torch.cuda._sleep(400_000_000)
            hook()

    for _ in range(2):  # The first round loads kernels, which may wait for every stream.
        t = Tokens(w, 6)
        out = torch.zeros_like(t.x)
        rows, counts, handle, _, hook = buffer.low_latency_dispatch(
            t.x, t.ids, 8, EXPERTS, statistics.zero_(), use_fp8=False, return_recv_hook=True
        )
        call_on_a_busy_stream(hook)
        assert statistics.tolist() == [len(run) for run in t.received("batched")]
        check_batched(t, rows, counts)

        _, _, hook = buffer.low_latency_combine(
            rows, t.ids, t.weights, handle, return_recv_hook=True, out=out
        )
        call_on_a_busy_stream(hook)
        t.assert_summed(out, t.weight_sums())
    w.sync()


def a_handle_or_hook_does_not_keep_the_rows(w):
    buffer, t = deep_ep.Buffer(w.group), Tokens(w, 6)
    if w.rank == 1:
        assert_same(buffer.get_dispatch_layout(t.ids, EXPERTS)[3], t.in_rank())
    x, _, _handle, _, hook = buffer.low_latency_dispatch(
        t.x, t.ids, 8, EXPERTS, use_fp8=False, return_recv_hook=True
    )
    hook()
    rows = weakref.ref(x)
    del x
    assert rows() is None
    w.sync()


@cases(
    [
        a_hook_reads_no_input_and_only_it_writes_out,
        a_mask_spares_the_call_in_flight,
        a_hook_works_on_the_stream_of_its_call,
        a_handle_or_hook_does_not_keep_the_rows,
    ],
    FAST_KINDS,
)
def test_each_hook(pool, kind, launch, scenario):
    pool.run(scenario, kind, launch, 3, group=True)


class Streams:
    """A tensor library whose streams are names, for a machine with no GPU."""

    module = types.ModuleType("streams")

    def __init__(self):
        self.current, self.log = "call", []

    def stream(self, device):
        return self.current

    def current_stream(self, device):
        name = self.current
        return types.SimpleNamespace(
            name=name, wait_stream=lambda other: self.log.append(f"{name} waits for {other.name}")
        )

    @contextlib.contextmanager
    def use_stream(self, stream):
        before, self.current = self.current, stream.name
        yield
        self.current = before


def test_only_a_first_call_from_another_stream_switches_streams():
    def log_of(*callers):
        streams = Streams()
        hook = Overlap(streams, 0).pin(lambda: streams.log.append(streams.current))
        for caller in callers:
            streams.current = caller
            hook()
        return streams.log

    assert log_of("call", "other") == ["call", "other"]
    assert log_of("other", "other") == ["call", "other waits for call", "other"]
