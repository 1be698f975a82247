"""Runs functions in one process for each rank."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import time
import traceback

inherited = None


def _main(pipe, env, rank, inheritance):
    global inherited
    inherited = inheritance
    os.environ.update(env)
    for function, args in iter(pipe.recv, None):
        try:
            pipe.send((True, function(rank, *args)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
            return


class Ranks:
    """Processes that last for any number of calls of `run`, or until one fails.

    Each finds `inheritance` in `ranks.inherited`. That is for what no pipe can carry, as a barrier.
    """

    def __init__(self, count, env=None, mps=None, may_die=(), inheritance=None):
        context = multiprocessing.get_context("spawn")
        env = (env or {}) | (mps.env if mps else {})
        self.mps, self.may_die, self.processes, self.pipes = mps, may_die, [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            args = (theirs, env, rank, inheritance)
            self.processes.append(context.Process(target=_main, args=args))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._end([])

    def run(self, function, *args, timeout=120, is_last=False):
        """Each rank's `function(rank, *args)`, or None for a rank in `may_die` that died."""
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        results, failures = [None] * len(waiting), []
        self._send((function, args))
        if is_last:
            self._send(None)
        deadline = time.monotonic() + timeout
        while waiting and (
            ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        ):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    succeeded, results[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    succeeded = rank in self.may_die
                if not succeeded:
                    failures.append(f"rank {rank}: {results[rank] or 'died'}")
                    deadline = min(deadline, time.monotonic() + 5)
        failures += [f"rank {rank} did not finish" for rank in waiting.values()]
        if failures:
            self._end(failures)
        return results

    def _send(self, message):
        for pipe in self.pipes:
            with contextlib.suppress(ConnectionError):
                pipe.send(message)

    def _end(self, failures):
        self._send(None)
        deadline = time.monotonic() + (2 if failures else 30)
        processes, self.processes, self.pipes = self.processes, [], []
        for rank, process in enumerate(processes):
            process.join(max(0, deadline - time.monotonic()))
            if process.is_alive():
                if self.mps:
                    self.mps.release(process.pid)
                process.kill()
                process.join()
            if process.exitcode != 0 and rank not in self.may_die:
                failures.append(f"rank {rank} exited with {process.exitcode}")
        if failures:
            raise AssertionError("\n".join(failures))


def run_ranks(function, count, *args, env=None, timeout=120, mps=None, may_die=()):
    """One `Ranks.run` in processes that exit as soon as they return."""
    with Ranks(count, env, mps, may_die) as ranks:
        return ranks.run(function, *args, timeout=timeout, is_last=True)
