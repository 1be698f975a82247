"""A private MPS server, under which processes share one GPU without taking turns."""

import os
import shutil
import subprocess
import tempfile

CONTROL = "nvidia-cuda-mps-control"


class Mps:
    @staticmethod
    def available():
        return shutil.which(CONTROL) is not None

    def __enter__(self):
        self.folder = tempfile.TemporaryDirectory(prefix="mps")
        self.env = dict.fromkeys(
            ["CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"], self.folder.name
        )
        subprocess.run([CONTROL, "-d"], env=os.environ | self.env, check=True)
        return self

    def __exit__(self, *_):
        self.tell("quit")
        self.folder.cleanup()

    def tell(self, command):
        env = os.environ | self.env
        options = {"text": True, "capture_output": True, "timeout": 60}
        return subprocess.run([CONTROL], input=command, env=env, check=False, **options).stdout

    def release(self, pid):
        """Ends a client's GPU work. Killing a client with work in flight is undefined."""
        for server in self.tell("get_server_list").split():
            self.tell(f"terminate_client {server} {pid}")
