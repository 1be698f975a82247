"""An MPS server, under which processes share one GPU without taking turns.

It is a private one, unless the environment names one already.
"""

import os
import shutil
import subprocess
import tempfile

CONTROL = "nvidia-cuda-mps-control"


class Mps:
    @staticmethod
    def available():
        return shutil.which(CONTROL) is not None

    @staticmethod
    def inherited():
        return "CUDA_MPS_PIPE_DIRECTORY" in os.environ

    def __enter__(self):
        self.env = {}
        if not self.inherited():
            self.folder = tempfile.TemporaryDirectory(prefix="mps", ignore_cleanup_errors=True)
            variables = ["CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"]
            self.env = dict.fromkeys(variables, self.folder.name)
            subprocess.run([CONTROL, "-d"], env=os.environ | self.env, check=True)
        return self

    def __exit__(self, *_):
        if self.env:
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
