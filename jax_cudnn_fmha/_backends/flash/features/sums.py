"""The float32 sums to which the backward kernels under a selection add, and their rounding."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._backends.flash.features import tokens
from jax_cudnn_fmha._backends.flash.specs import AnyKernel
from jax_cudnn_fmha._backends.flash.tiling import WARP_ROWS, panels
from jax_cudnn_fmha._runtime.launches import Launch, Pointer, Shapes, view_members

# As in kernels/sparse/finish.cuh.
_FINISHING_WARPS = 8


class Sums(NamedTuple):
    """One gradient's sums, [B, heads, rows, width], as kernels/sparse/sums.cuh lays them out."""

    name: str
    shape: tuple[int, int, int, int]
    together: int
    factor: float

    @property
    def buffer(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, jnp.float32)


def of_keys(kernel: AnyKernel, key_factor: float, value_factor: float) -> dict[str, Sums]:
    """By the names of the gradients."""
    (b, _, s, _, k, *_), (_, d, e, *_) = kernel.sizes, kernel.spec.tokens
    return {
        "d_key": Sums("key_sums", (b, k, s, d), 1, key_factor),
        "d_value": Sums("value_sums", (b, k, s, e), 1, value_factor),
    }


def finish(kernel: AnyKernel, name: str, sums: Sums, results: Shapes) -> Launch:
    b, heads, rows, width = sums.shape
    head_blocks = math.ceil(math.ceil(rows / WARP_ROWS) * panels(width) / _FINISHING_WARPS)
    arguments = {
        "sums": Pointer(sums.name),
        "gradient": view_members(tokens.view_of(kernel, name, results)),
        "stats": Pointer("stats"),
        "rows": rows,
        "width": width,
        "together": sums.together,
        "is_d_query": int(name == "d_query"),
        "scale": sums.factor,
        "head_blocks": head_blocks,
    }
    return Launch("flash_sparse_finish", b * heads * head_blocks, 32 * _FINISHING_WARPS, arguments)
