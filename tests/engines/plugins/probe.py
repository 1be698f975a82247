"""A vLLM worker extension, whose methods tests and benchmarks call through /collective_rpc."""

import itertools
import os
import signal

import torch


class Probe:
    def probe_signal_in_step(self, name, step):
        """The worker signals itself once the ranks have agreed on that step, so its peers wait on
        the GPU. Returns its pid."""
        from vllm.v1.worker.gpu import model_runner

        agree, steps = model_runner.dispatch_cg_and_sync_dp, itertools.count(1)

        def agree_and_signal(*arguments, **options):
            batch, state = agree(*arguments, **options)
            if batch.num_tokens > 0 and next(steps) == int(step):
                os.kill(os.getpid(), signal.Signals[name])
            return batch, state

        model_runner.dispatch_cg_and_sync_dp = agree_and_signal
        return os.getpid()

    def probe_start_profile(self):
        self._probe = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._probe.start()

    def probe_end_profile(self):
        """Each kernel's start, end and name, in microseconds and in order."""
        torch.cuda.synchronize()
        self._probe.stop()
        events = self._probe.events()
        kernels = (event for event in events if event.device_type.name == "CUDA")
        return sorted([each.time_range.start, each.time_range.end, each.name] for each in kernels)
