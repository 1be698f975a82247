"""Builds the peers' kernels from their installed packages, with the benchmarks' own helpers."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

import engine_parts

SOURCES = Path(__file__).parent / "peers"
INTERNAL = "csrc/nv_internal"
# For each benchmark: its own sources, each with any flags, and the package's.
PARTS = {
    "all_reduce": (["flashinfer.cu", "support.cu"], []),
    "fused": (
        [f"flashinfer.cu -DPATTERN={code}" for code in (0, 2, 4, 8, 9, 10, 11)]
        + ["flashinfer_experts.cu", "vllm.cu", "sglang.cu", "finalize.cu", "support.cu"],
        [],
    ),
    "moe": (
        ["flashinfer_moe.cu", "support.cu"],
        ["tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu"]
        + [
            f"cpp/common/{name}.cpp"
            for name in ("envUtils", "tllmException", "logger", "stringUtils")
        ],
    ),
}


def package_data():
    try:
        package = importlib.metadata.distribution("flashinfer-python")
    except importlib.metadata.PackageNotFoundError:
        sys.exit(
            "FlashInfer is missing; run: pip install --no-deps -r tests/bench/requirements.txt"
        )
    return Path(package.locate_file("flashinfer/data"))


def include_flags():
    folders = ["include", "spdlog/include", "cutlass/include", "cccl/libcudacxx/include"]
    folders += ["cccl/cub", "cccl/thrust"]
    folders += [INTERNAL, f"{INTERNAL}/include"]
    return [flag for folder in folders for flag in ("-isystem", str(package_data() / folder))]


def sglang_flags(architecture):
    jit = engine_parts.SOURCES / "sglang/kernels/jit"
    folders = [jit / "include", jit / "csrc/distributed", engine_parts.SITE / "tvm_ffi/include"]
    flags = [flag for folder in folders for flag in ("-isystem", str(folder))]
    return ["-std=c++20", f"-DSGL_CUDA_ARCH={architecture}0", *flags]


def build(benchmark, path, architecture):
    """Compiles with the optimisation flags that FlashInfer's own build uses."""
    nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    stubs = Path(os.path.realpath(nvcc)).parents[1] / "lib64" / "stubs"
    features = [f"-DFLASHINFER_ENABLE_{name}" for name in ("F16", "BF16", "FP8_E4M3", "FP8_E5M2")]
    own, packaged = PARTS[benchmark]
    sources = [
        [SOURCES / name, *flags, *sglang_flags(architecture) * (name == "sglang.cu")]
        for name, *flags in map(str.split, own)
    ]
    sources += [[package_data() / INTERNAL / name] for name in packaged]
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [nvcc, "-std=c++17", "-O3", "-DNDEBUG", "-use_fast_math", "--expt-relaxed-constexpr"]
    command += ["-w", f"-gencode=arch=compute_{architecture},code=sm_{architecture}"]
    command += ["-Xcompiler=-fPIC", *features, "-DENABLE_BF16"]
    # Its own copy of CCCL must come before the toolkit's.
    command += ["-I" if flag == "-isystem" else flag for flag in include_flags()]

    def run(*arguments):
        subprocess.run([*command, *arguments], check=True)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{folder}/{index}.o" for index in range(len(sources))]
        list(pool.map(lambda source, out: run("-c", *source, "-o", out), sources, objects))
        # FlashInfer's header defines functions that are not inline.
        run(
            "-shared",
            "-Xlinker=--allow-multiple-definition",
            f"-L{stubs}",
            "-lcuda",
            *objects,
            "-o",
            path,
        )


if __name__ == "__main__":
    if sys.argv[1:] == ["--print-includes"]:
        print("\n".join(include_flags()))
    elif sys.argv[1:] == ["--print-sglang-flags"]:
        print("\n".join(sglang_flags(90)))
    elif len(sys.argv) == 4 and sys.argv[1] in PARTS:
        build(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
    else:
        sys.exit("usage: peer_library.py all_reduce|fused|moe FILE.so ARCH | --print-includes")
