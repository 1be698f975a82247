"""Gives each daemon a network namespace, with a cable to a switch that a test can cut."""

import contextlib
import json
import subprocess

from programs import run

UNSHARE = ["unshare", "--net"]


class Switch(contextlib.ExitStack):
    @staticmethod
    def find_obstacle():
        script = "ip link add one type veth && ip link add switch type bridge"
        script += " && tc qdisc add dev one root tbf rate 1mbit burst 3k limit 3k"
        result = subprocess.run([*UNSHARE, "sh", "-c", script], capture_output=True, check=False)
        return f"cannot make a network: {result.stderr}" if result.returncode != 0 else None

    def plug_in(self, daemons):
        """Before they start."""
        self._own, _ = self._make_namespace()
        run(*self._own, "sh", "-c", "ip link add switch type bridge && ip link set switch up")
        self._nodes = []
        for node, daemon in enumerate(daemons):
            daemon.prefix, pid = self._make_namespace()
            daemon.env["NCCL_SOCKET_IFNAME"] = "cable"
            self._nodes.append(daemon.prefix)
            script = f"ip link add port{node} type veth peer name cable netns {pid}"
            run(*self._own, "sh", "-c", f"{script} && ip link set port{node} master switch up")
            script = f"ip address add 192.0.2.{node + 1}/24 dev cable && ip link set cable up"
            run(*daemon.prefix, "sh", "-c", f"{script} && ip link set lo up")

    @contextlib.contextmanager
    def cut(self, node):
        """Packets vanish, and neither side is told."""
        run(*self._own, "ip", "link", "set", f"port{node}", "nomaster")
        yield
        run(*self._own, "ip", "link", "set", f"port{node}", "master", "switch")

    def congest(self, node):
        """The node's port then drops much of each burst."""
        queue = ["tbf", "rate", "20mbit", "burst", "8k", "limit", "8k"]
        run(*self._own, "tc", "qdisc", "add", "dev", f"port{node}", "root", *queue)

    def drops(self, node):
        shown = run(*self._own, "tc", "-json", "-stats", "qdisc", "show", "dev", f"port{node}")
        return json.loads(shown)[0]["drops"]

    def _make_namespace(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = subprocess.Popen([*UNSHARE, "sh", "-c", "echo; exec cat"], **pipes)
        self.callback(holder.communicate)
        holder.stdout.readline()
        return ["nsenter", "--net", f"--target={holder.pid}"], holder.pid
