"""Imports a few of vLLM's files as they are, with mocks for the rest of it.

Usage: vllm_parts.py WHEEL FOLDER unpacks those files.
"""

import importlib.machinery
import importlib.util
import sys
import zipfile
from pathlib import Path
from unittest import mock

FOLDER = Path(sys.prefix) / "vllm"
COMMUNICATORS = ["all2all", "all_reduce_utils", "base_device_communicator", "cuda_communicator"]
COMMUNICATORS += ["custom_all_reduce", "flashinfer_all_reduce"]
MOE = "vllm.model_executor.layers.fused_moe"
REAL = {f"vllm.distributed.device_communicators.{name}" for name in COMMUNICATORS}
REAL |= {f"{MOE}.prepare_finalize.deepep_{name}" for name in ("ht", "ll", "v2")}
REAL |= {f"{MOE}.topk_weight_and_reduce", "vllm.models.beam.nvidia.allreduce"}
REAL |= {"vllm.envs", "vllm.utils.math_utils", "vllm.v1.worker.ubatching"}


def file_of(name):
    return name.replace(".", "/") + ".py"


class Importer:
    def find_spec(self, name, path, target=None):
        if name in REAL:
            return importlib.util.spec_from_file_location(name, FOLDER / file_of(name))
        if name.partition(".")[0] == "vllm":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def make(attribute):
            if attribute.startswith("__") or f"{module.__name__}.{attribute}" in REAL:
                raise AttributeError(attribute)
            setattr(module, attribute, mock.MagicMock(name=attribute))
            return getattr(module, attribute)

        module.__getattr__ = make


def install():
    sys.meta_path.append(Importer())


if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1]) as wheel:
        wheel.extractall(sys.argv[2], map(file_of, REAL))
