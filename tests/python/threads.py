"""Ranks as threads of the test process, which is enough on the host backend."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import commd

SPEC = {"max_tokens": 8, "hidden": 16, "dtype": "float32", "join_timeout": 20, "timeout": 20}


def join(daemon, rank=0, world_size=1, name="tp", namespace=None, **options):
    client = commd.connect(daemon.socket, namespace=namespace)
    return client.all_reduce_buffer(name, rank=rank, world_size=world_size, **SPEC | options)


def in_background(function, *args, **options):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **options)
    pool.shutdown(wait=False)
    return future


def join_all(daemon, world_size, **options):
    ranks = [in_background(join, daemon, rank, world_size, **options) for rank in range(world_size)]
    return [rank.result() for rank in ranks]


def assert_works(buffers, tokens=2):
    ones = np.ones((tokens, 16), buffers[0].dtype)
    for total in on_all(buffers, lambda tp: tp.all_reduce(ones)):
        np.testing.assert_array_equal(total, ones * len(buffers))


def on_all(buffers, function):
    return [call.result() for call in [in_background(function, buffer) for buffer in buffers]]
