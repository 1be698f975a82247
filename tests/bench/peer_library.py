"""Builds FlashInfer's kernel from its installed package, with the benchmark's own helpers."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent / "peers"


def include_flags():
    try:
        package = importlib.metadata.distribution("flashinfer-python")
    except importlib.metadata.PackageNotFoundError:
        sys.exit(
            "FlashInfer is missing; run: pip install --no-deps -r tests/bench/requirements.txt"
        )
    data = Path(package.locate_file("flashinfer/data"))
    folders = ["include", "spdlog/include", "cutlass/include", "cccl/libcudacxx/include"]
    return [flag for folder in folders for flag in ("-isystem", str(data / folder))]


def build(path, architecture):
    """Compiles with the optimisation flags that FlashInfer's own build uses."""
    nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    stubs = Path(os.path.realpath(nvcc)).parents[1] / "lib64" / "stubs"
    features = [f"-DFLASHINFER_ENABLE_{name}" for name in ("F16", "BF16", "FP8_E4M3", "FP8_E5M2")]
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [nvcc, "-std=c++17", "-O3", "-DNDEBUG", "-use_fast_math", "--expt-relaxed-constexpr"]
    command += ["-w", f"-gencode=arch=compute_{architecture},code=sm_{architecture}"]
    command += ["-shared", "-Xcompiler=-fPIC", *features, *include_flags(), f"-L{stubs}", "-lcuda"]
    subprocess.run([*command, *sorted(SOURCES.glob("*.cu")), "-o", path], check=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--print-includes"]:
        print("\n".join(include_flags()))
    elif len(sys.argv) == 3:
        build(Path(sys.argv[1]), sys.argv[2])
    else:
        sys.exit("usage: peer_library.py FILE.so ARCHITECTURE | --print-includes")
