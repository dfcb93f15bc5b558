"""Hands a kernel its Q, K, V and results: as a TMA map, or as a view for its threads."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.features import float32
from jax_cudnn_fmha._backends.flash.specs import AnyKernel, SparseKernel
from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS, ROW_BYTES, WARP_ROWS
from jax_cudnn_fmha._backends.shared import fp8
from jax_cudnn_fmha._core.problem import Operands
from jax_cudnn_fmha._core.token_view import BATCH_MAJOR, Order, TokenView
from jax_cudnn_fmha._runtime.launches import Pointer, TensorMap, start_of, view_members

QKV = "query", "key", "value"


def _is_of_keys(name: str) -> bool:
    return name.endswith(("key", "value"))


def _order(kernel: AnyKernel, name: str) -> Order:
    """Keys, values and their derivatives lie as the caller has them."""
    return kernel.config.kv_order if _is_of_keys(name) else BATCH_MAJOR


def view_of(kernel: AnyKernel, name: str, buffers: Mapping[str, Any]) -> TokenView:
    return TokenView.of(name, buffers[name], _order(kernel, name))


def as_read(kernel: AnyKernel, **arrays: Array) -> dict[str, Array]:
    """The buffers from which the kernel reads those arrays of tokens."""
    if not (parts := kernel.spec.tokens.parts):
        return arrays
    orders = {name: _order(kernel, name) for name in arrays}
    return float32.split(kernel.gpu, parts, arrays, orders)


def qkv(kernel: AnyKernel, **more: Array) -> dict[str, Array]:
    query, key, value = kernel.operands.qkv
    return as_read(kernel, query=query, key=key, value=value, **more)


def in_8_bits(operands: Operands) -> dict[str, Array]:
    """K for kernels/sm90/fp8.cuh, with rows that TMA can move, and V rounded to match."""
    _, key, value = fp8.without_padding(operands)
    scale = fp8.scale_for(key, fp8.BY_HEAD)
    narrow = (key.astype(jnp.float32) * scale).astype(jnp.float8_e4m3fn)
    return {
        "key": jnp.pad(narrow, [(0, 0)] * 3 + [(0, -key.shape[-1] % 16)]),
        "key_units": 1 / scale.swapaxes(1, 2),
        "value": fp8.rounded(value, fp8.BY_TOKEN),
    }


def tma_map(view: TokenView, tokens: int) -> TensorMap:
    """A map whose box is one panel of `tokens` tokens of one head. 8-bit entries go in pairs."""
    strides = view.head_stride, view.token_stride, view.batch_stride
    return TensorMap(
        start_of(view),
        element_bytes=2,
        swizzle_bytes=ROW_BYTES,
        dims=(view.size * view.itemsize // 2, view.heads, view.tokens, view.batch),
        strides=tuple(x * view.itemsize for x in strides),
        box=(PANEL_COLUMNS, 1, tokens, 1),
    )


def for_threads(name: str, buffers: Mapping[str, Any]) -> dict[str, Any]:
    """The members of a TokenView in the kernel. It is null if there is no such buffer."""
    return view_members(TokenView.of(name, buffers[name]) if name in buffers else None)


def operand(kernel: AnyKernel, name: str, buffers: Mapping[str, Any]) -> Any:
    """The kernel's TensorMap, from which it loads the tiles of Q, K, V, dO or a tangent."""
    view, tokens = view_of(kernel, name, buffers), kernel.tile_tokens[_is_of_keys(name)]
    return view_members(view) if kernel.tiling.is_portable else tma_map(view, tokens)


def box_rows(kernel: SparseKernel) -> int:
    """How many rows of one query a TMA box gathers, or 0 where threads gather single rows."""
    rows = math.gcd(kernel.spec.packed_heads, WARP_ROWS, kernel.tile_tokens[0] // 4)
    return rows * (rows >= 8 and not kernel.tiling.is_portable)


def by_row(array: Array) -> Array:
    """Q or dO as the sparse kernels take it: [B, T * N, 1, size]."""
    return array.reshape(len(array), -1, 1, array.shape[-1])


def gathered(kernel: SparseKernel, name: str, buffers: Mapping[str, Any]) -> Any:
    """The kernel's GatherMap, of a buffer from `by_row`."""
    view = TokenView.of(name, buffers[name])
    return tma_map(view, box_rows(kernel)) if box_rows(kernel) else view_members(view)


def result(kernel: AnyKernel, name: str, buffers: Mapping[str, Any]) -> Any:
    """The kernel's ResultMap, to which each warp stores its rows."""
    has_tma = not (kernel.spec.tokens.parts or kernel.tiling.is_portable)
    view = view_of(kernel, name, buffers)
    return tma_map(view, WARP_ROWS) if has_tma else view_members(view)


def remainders(buffers: Mapping[str, Any]) -> dict[str, Any]:
    """The members of Remainders."""
    units = Pointer("remainder_unit") if "remainder" in buffers else None
    return {"steps": for_threads("remainder", buffers), "units": units}
