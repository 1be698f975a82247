"""Runs a function in one process for each rank."""

import multiprocessing
import multiprocessing.connection
import os
import time
import traceback


def _main(pipe, env, function, rank, args):
    os.environ.update(env)
    try:
        pipe.send((True, function(rank, *args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


def run_ranks(function, count, *args, env=None, timeout=120, mps=None, may_die=()):
    """Returns each rank's `function(rank, *args)`, or None for a rank in `may_die` that died."""
    context = multiprocessing.get_context("spawn")
    env = (env or {}) | (mps.env if mps else {})
    processes, waiting, results, failures = [], {}, [None] * count, []
    for rank in range(count):
        ours, theirs = context.Pipe(duplex=False)
        processes.append(context.Process(target=_main, args=(theirs, env, function, rank, args)))
        processes[-1].start()
        theirs.close()
        waiting[ours] = rank

    deadline = time.monotonic() + timeout
    while waiting and (
        ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())
    ):
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                succeeded, results[rank] = pipe.recv()
            except EOFError:
                succeeded = rank in may_die
            if not succeeded:
                failures.append(f"rank {rank}: {results[rank] or 'died'}")
                deadline = min(deadline, time.monotonic() + 5)
    failures += [f"rank {rank} did not finish" for rank in waiting.values()]

    deadline = time.monotonic() + (2 if failures else 30)
    for rank, process in enumerate(processes):
        process.join(max(0, deadline - time.monotonic()))
        if process.is_alive():
            if mps:
                mps.release(process.pid)
            process.kill()
            process.join()
        if process.exitcode != 0 and rank not in may_die:
            failures.append(f"rank {rank} exited with {process.exitcode}")
    if failures:
        raise AssertionError("\n".join(failures))
    return results
