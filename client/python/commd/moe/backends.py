"""What sets each of vLLM's all-to-all backends apart."""

from dataclasses import dataclass
from typing import Literal

from commd._arguments import Layout, Quantisation, choice, dtype_name, integers
from commd._frameworks import item_bytes
from commd.errors import InvalidArgumentError
from commd.moe.configs import QuantConfig

_LOW_LATENCY_SIZES = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
_BLOCK: tuple[Quantisation, ...] = ("fp8_block",)
_FP8: tuple[Quantisation, ...] = (*_BLOCK, "fp8_token", "fp8_tensor")
_ANY: tuple[Quantisation, ...] = (*_FP8, "mxfp8", "nvfp4")


@dataclass(frozen=True)
class Backend:
    layout: Layout
    formats: tuple[Quantisation, ...]
    """Those that it sends. With any other, the rows arrive as they were."""
    ids: Literal["local", "foreign", "past_end", "original"] = "local"
    """What stands for another rank's expert: -1, such an expert, num_experts, or the id itself."""
    id_dtype: str | None = None
    exact: bool = False
    gathers: bool = False
    """Every token goes to every rank."""
    alone: bool = False
    elastic: bool = False
    balanced: bool = False


BACKENDS = {
    "deepep_high_throughput": Backend("flat", _BLOCK, "foreign", "int64", exact=True),
    "deepep_low_latency": Backend("batched", _BLOCK),
    "deepep_v2": Backend("flat", (*_BLOCK, "mxfp8"), id_dtype="int64"),
    "nixl_ep": Backend("batched", _BLOCK, elastic=True),
    "moonep": Backend("grouped", (), balanced=True),
    "mori": Backend("flat", _FP8, "original", "int32"),
    "flashinfer_nvlink_two_sided": Backend("flat", _ANY, "past_end", "int32"),
    "flashinfer_nvlink_one_sided": Backend(
        "rank_major", (*_BLOCK, "mxfp8", "nvfp4"), "original", "int32"
    ),
    "allgather_reducescatter": Backend("flat", _ANY, "original", exact=True, gathers=True),
    "batched": Backend("batched", _ANY, alone=True),
    "local": Backend("flat", _ANY, "original", exact=True, gathers=True, alone=True),
}
_ALIASES = {
    "mori_high_throughput": "mori",
    "mori_low_latency": "mori",
    "flashinfer_all2allv": "flashinfer_nvlink_two_sided",
    "naive": "allgather_reducescatter",
}


def backend_name(name: str) -> str:
    name = _ALIASES.get(name, name)
    choice("backend", name, tuple(BACKENDS))
    return name


def round_up_hidden(backend: str, hidden: int, dtype: object = "bfloat16") -> int:
    """The hidden size to which vLLM pads a layer for the backend. commd itself takes any."""
    name = backend_name(backend)
    if name in ("deepep_low_latency", "nixl_ep"):
        if hidden > _LOW_LATENCY_SIZES[-1]:
            raise InvalidArgumentError(
                f"hidden {hidden} is above {name}'s {_LOW_LATENCY_SIZES[-1]}"
            )
        return min(size for size in _LOW_LATENCY_SIZES if size >= hidden)
    step = 512 // item_bytes(dtype) if name.startswith("deepep") else 1
    return -(-hidden // step) * step


def wire_format(backend: str, quant: QuantConfig | None) -> Quantisation:
    name = backend_name(backend)
    if quant is None:
        return "none"
    if not isinstance(quant, QuantConfig):
        raise InvalidArgumentError(f"quant is a {type(quant).__name__}, not a QuantConfig")
    if quant.scale is not None and not hasattr(quant.scale, "shape"):
        raise InvalidArgumentError(f"scale is a {type(quant.scale).__name__}, not a tensor")
    if quant.dtype != "fp8" and (quant.block_shape is not None or quant.per_token):
        raise InvalidArgumentError("block_shape and per_token are only for the dtype 'fp8'")
    if quant.input_dtype is not None:
        choice("input_dtype", dtype_name(quant.input_dtype), ("bfloat16", "float16"))
        return "none"
    if quant.dtype is None:
        return "none"
    choice("the quantisation's dtype", quant.dtype, ("fp8", "mxfp8", "nvfp4"))
    wanted: Quantisation = "fp8_token" if quant.per_token else "fp8_tensor"
    if quant.dtype != "fp8":
        wanted = quant.dtype
    elif quant.block_shape is not None:
        sizes = integers("block_shape", quant.block_shape)
        if len(sizes) != 2:
            raise InvalidArgumentError(f"block_shape {quant.block_shape} is not a pair")
        rows, columns = sizes
        if name in ("deepep_low_latency", "nixl_ep") and (rows, columns) != (128, 128):
            return "none"
        if columns != 128:
            raise InvalidArgumentError(f"block_shape {quant.block_shape} must be 128 wide")
        wanted = "fp8_block"
    if wanted in BACKENDS[name].formats:
        return wanted
    if name == "flashinfer_nvlink_one_sided":
        raise InvalidArgumentError(f"{name} sends FP8 only in blocks, not as {wanted}")
    return "none"


def bytes_per_token(
    backend: str, hidden: int, quant: QuantConfig | None = None, dtype: object = "bfloat16"
) -> tuple[int, int]:
    """Returns `(payload, scales)`: the bytes that `backend` sends for one token under `quant`."""
    sent = wire_format(backend, quant)
    if quant is None or sent == "none":
        return hidden * item_bytes((quant and quant.input_dtype) or dtype), 0
    if sent == "nvfp4":
        return -(-hidden // 2), -(-hidden // 16)
    if sent == "mxfp8":
        step = max(quant.mx_alignment, 32)
        return hidden, -(-hidden // step) * step // 32
    return hidden, 4 * -(-hidden // 128) if sent == "fp8_block" else 4
