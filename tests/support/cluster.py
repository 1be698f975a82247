"""Daemons on this machine that NCCL takes for nodes, and so links over loopback."""

import contextlib
import os
from pathlib import Path

from daemon import BIN, Daemon

LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def nccl_library(backend):
    """On a GPU, PyTorch's if it has one, so that both have the same."""
    if backend == "host":
        return BIN.parent / "lib/libhost_nccl.so"
    with contextlib.suppress(ImportError):
        import nvidia.nccl

        return Path(nvidia.nccl.__path__[0]) / "lib/libnccl.so.2"
    return "libnccl.so.2"


class Cluster(contextlib.ExitStack):
    def __init__(self, backend, count, mps=None, config="", switch=None):
        super().__init__()
        self.backend, self.mps, self.env = backend, mps, mps.env if mps else {}
        config = f'grace_seconds = 0\nnccl_library = "{nccl_library(backend)}"\n{config}'
        preload = nccl_library(backend) if backend == "host" else None
        self.nodes = [Daemon(backend, mps, config, preload) for _ in range(count)]
        self.sockets = [node.socket for node in self.nodes]
        if switch:
            switch.plug_in(self.nodes)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for index, node in enumerate(self.nodes):
                node.env = LOOPBACK | node.env | {"NCCL_HOSTID": f"node{index}-{os.getpid()}"}
                stack.enter_context(node)
            self.push(stack.pop_all())
        return self

    def token(self, nodes=None):
        return self.nodes[0].json("token", "--nodes", nodes or len(self.nodes))["join_token"]


def listening_ports(pid):
    links = set()
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(fd))
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]
