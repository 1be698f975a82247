"""Runs a pod's containers as the kubelet would, with bubblewrap: each under its own uid and in its
own namespaces, seeing only its image and its volumes. It needs root."""

import contextlib
import os
import signal
import subprocess
import uuid
from pathlib import Path

import yaml

from daemon import ROOT, wait_until
from programs import need, run

OVERLAYS = sorted(path.parent.name for path in ROOT.glob("deploy/kubernetes/*/kustomization.yaml"))


def render(overlay):
    """Its objects, by kind."""
    need("kubectl")
    text = run("kubectl", "kustomize", ROOT / "deploy/kubernetes" / overlay)
    return {item["kind"]: item for item in yaml.safe_load_all(text)}


def template_of(objects):
    return (objects.get("Deployment") or objects["DaemonSet"])["spec"]["template"]


class Pod:
    """`images` has, for each repository, its `mounts`, `env` and `entrypoint`."""

    def __init__(self, overlay, images, node):
        objects = render(overlay)
        self.spec = template_of(objects)["spec"]
        self.images = images
        self.uid = str(uuid.uuid4())
        self.group = self.spec["securityContext"].get("fsGroup")
        self.folder = node / self.uid
        self.volumes = {
            volume["name"]: self.make_volume(volume, objects, node)
            for volume in self.spec["volumes"]
        }
        self.containers = {
            c["name"]: c for c in self.spec["initContainers"] + self.spec["containers"]
        }
        self.running = {}

    def make_volume(self, volume, objects, node):
        path = self.folder / volume["name"]
        if "hostPath" in volume:
            path = node / volume["hostPath"]["path"].lstrip("/")
        path.mkdir(0o755, parents=True, exist_ok=True)
        if "emptyDir" in volume:
            os.chown(path, 0, self.group or 0)
            path.chmod(0o2777)
        if "configMap" in volume:
            assert volume["configMap"]["name"] == objects["ConfigMap"]["metadata"]["name"]
            for name, text in objects["ConfigMap"]["data"].items():
                (path / name).write_text(text.replace('backend = "cuda"', 'backend = "host"'))
        return path

    def command(self, name, words=None):
        container = self.containers[name]
        image = self.images[container["image"].partition(":")[0]]
        security = container["securityContext"]
        env = dict(image["env"])
        for variable in container.get("env", []):
            if "value" not in variable:
                assert variable["valueFrom"] == {"fieldRef": {"fieldPath": "metadata.uid"}}
            env[variable["name"]] = variable.get("value", self.uid)

        box = ["bwrap", "--die-with-parent", "--as-pid-1", "--clearenv", "--chdir", "/"]
        box += ["--unshare-pid", "--unshare-ipc", "--unshare-net", "--unshare-uts"]
        box += ["--hostname", name, "--proc", "/proc", "--dev", "/dev", "--cap-add", "ALL"]
        mounts = [("--ro-bind-try", source, target) for target, source in image["mounts"].items()]
        for mount in container["volumeMounts"]:
            flag = "--ro-bind" if mount.get("readOnly") else "--bind"
            mounts.append((flag, self.volumes[mount["name"]], mount["mountPath"]))
        for flag, source, target in mounts:
            box += ["--dir", Path(target).parent, flag, source, target]
        if security.get("readOnlyRootFilesystem"):
            box += ["--remount-ro", "/"]
        for pair in env.items():
            box += ["--setenv", *pair]

        assert security["capabilities"]["drop"] == ["ALL"]
        added = "".join(f",+{name.lower()}" for name in security["capabilities"].get("add", []))
        user = ["setpriv", "--no-new-privs", "--inh-caps=-all", f"--bounding-set=-all{added}"]
        user += [f"--reuid={security['runAsUser']}", f"--regid={security.get('runAsGroup', 0)}"]
        user += [f"--groups={self.group}" if self.group else "--clear-groups"]
        usual = container.get("command", image["entrypoint"]) + container.get("args", [])
        return [str(word) for word in (*box, *user, *(words or usual))]

    def probe(self, name, kind="livenessProbe"):
        command = self.command(name, self.containers[name][kind]["exec"]["command"])
        return subprocess.run(command, capture_output=True, check=False).returncode

    def start(self):
        for container in self.spec["initContainers"]:
            if container.get("restartPolicy") == "Always":
                self.launch(container["name"])
            else:
                run(*self.command(container["name"]))
        for container in self.spec["containers"]:
            self.launch(container["name"])
        return self

    def launch(self, name):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.running[name] = subprocess.Popen(self.command(name), **pipes)
        if "startupProbe" in self.containers[name]:
            wait_until(lambda: self.probe(name, "startupProbe") == 0)

    def send(self, name, how=signal.SIGTERM):
        """To the container's first process."""
        box = self.running[name].pid
        os.kill(int(Path(f"/proc/{box}/task/{box}/children").read_text()), how)

    def kill(self):
        for name, process in self.running.items():
            with process:
                # A change of uid cancels --die-with-parent.
                with contextlib.suppress(OSError, ValueError):
                    if process.poll() is None:
                        self.send(name, signal.SIGKILL)
                process.kill()
