"""Launches kernels/common/split_float32.cuh, and hands a kernel its tokens in either width."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.codegen.source import program
from jax_cudnn_fmha._backends.flash.specs.features import SPLIT_COLUMNS
from jax_cudnn_fmha._backends.flash.specs.kernel import AnyKernel
from jax_cudnn_fmha._backends.flash.specs.tiling import PANEL_COLUMNS, ROW_BYTES, WARP_ROWS
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._backends.shared.fp8 import rounded, without_padding
from jax_cudnn_fmha._core import fp8
from jax_cudnn_fmha._core.problem import Operands
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Launch, Plan, Pointer, TensorMap

# As in kernels/common/split_float32.cuh.
_THREADS, _ROWS = 256, 32
# No tile reaches further past the last token.
_TAIL = 192


def plan(array: Array, parts: int) -> Plan:
    b, t, heads, size = array.shape
    width, count = aligned(size, SPLIT_COLUMNS), b * aligned(t, 2) * heads + _TAIL
    outputs = {
        "parts": jax.ShapeDtypeStruct((b, t, heads, parts * width), jnp.float16),
        "scales": jax.ShapeDtypeStruct((count,), jnp.bfloat16),
    }
    sizes = {"batch": b, "length": t, "even_length": aligned(t, 2), "heads": heads, "size": size}
    arguments = {name: Pointer(name) for name in ("tokens", *outputs)} | sizes | {"tail": _TAIL}
    lines = [f"constexpr int kSize = {width}, kParts = {parts};"]
    launch = Launch("flash_split", math.ceil(count / _ROWS), _THREADS, arguments)
    return Plan(
        program("float32", lines, "common/split_float32"), {"tokens": array}, outputs, {}, [launch]
    )


def as_read(gpu: Gpu, kernel: AnyKernel, **arrays: Array) -> dict[str, Array]:
    """As the kernel reads them. XLA splits an array once, however many launches ask for that."""
    if not kernel.spec.tokens.parts:
        return arrays
    found = dict[str, Array]()
    for name, array in arrays.items():
        found[name], found[f"{name}_scales"] = launches.run(
            "forward", plan(array, kernel.spec.tokens.parts), gpu
        )
    return found


def in_8_bits(operands: Operands) -> dict[str, Array]:
    """The keys of kernels/sm90/fp8.cuh, with rows that TMA can move, and the values."""
    _, key, value = without_padding(operands)
    scale = fp8.scale_for(key, fp8.BY_HEAD)
    narrow = (key.astype(jnp.float32) * scale).astype(jnp.float8_e4m3fn)
    return {
        "key": jnp.pad(narrow, [(0, 0)] * 3 + [(0, -key.shape[-1] % 16)]),
        "key_units": 1 / scale.swapaxes(1, 2),
        "value": rounded(value, fp8.BY_TOKEN),
    }


def with_cotangent(
    gpu: Gpu, kernel: AnyKernel, operands: Operands, d_out: Array
) -> dict[str, Array]:
    query, key, value = operands.qkv
    return as_read(gpu, kernel, query=query, key=key, value=value, d_out=d_out)


def scales(name: str, given: Mapping[str, Array]) -> dict[str, Any]:
    """The members of a TokenScales."""
    if f"{name}_scales" not in given:
        return {"data": None, "heads": 0, "length": 0, "group": 0}
    _, t, heads, _ = given[name].shape
    group = given["query"].shape[2] // heads
    return {
        "data": Pointer(f"{name}_scales"),
        "heads": heads,
        "length": aligned(t, 2),
        "group": group,
    }


def all_scales(given: Mapping[str, Array], prefix: str = "") -> dict[str, Any]:
    """The members of AllScales."""
    return {name: scales(prefix + name, given) for name in ("query", "key", "value", "d_out")}


def token_array(name: str, shape: tuple[int, ...]) -> dict[str, Any]:
    """The members of a TokenArray."""
    return {"data": Pointer(name), **dict(zip(("tokens", "heads", "size"), shape[1:], strict=True))}


def remainders(given: Mapping[str, Any]) -> dict[str, Any]:
    """The members of Remainders."""
    if "remainder" not in given:
        return {"steps": token_array("", (0,) * 4) | {"data": None}, "units": None}
    steps = token_array("remainder", given["remainder"].shape)
    return {"steps": steps, "units": Pointer("remainder_unit")}


def panels_of(buffer: str, tokens: int) -> TensorMap:
    """Moves that many tokens of one head of [B, tokens, heads, size] to or from a Tile."""
    return TensorMap(buffer, (1, tokens, 1, PANEL_COLUMNS), ROW_BYTES, element_bytes=2)


def operand_map(kernel: AnyKernel, name: str, given: Mapping[str, Array], tokens: int) -> Any:
    return (
        token_array(name, given[name].shape)
        if kernel.tiling.is_portable
        else panels_of(name, tokens)
    )


def result_map(kernel: AnyKernel, name: str, shape: tuple[int, ...]) -> Any:
    has_tma = not (kernel.spec.tokens.parts or kernel.tiling.is_portable)
    return panels_of(name, WARP_ROWS) if has_tma else token_array(name, shape)
