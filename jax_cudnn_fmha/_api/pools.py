"""Checks the pools of a paged cache: their dtype, their scales, and latent values."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._api.arrays import checked_array, checked_tokens, with_axes
from jax_cudnn_fmha._api.operands import check_head_size, matching
from jax_cudnn_fmha._core.problem import KvScales, Operands, stats_dtype

_EIGHT_BITS = "float8_e4m3fn", "float8_e5m2", "int8"


def checked_pool(name: str, value: Any, axes: str) -> Array:
    if (dtype := getattr(value, "dtype", None)) is None or dtype.itemsize > 1:
        return checked_tokens(name, value, axes)
    if dtype.name not in _EIGHT_BITS:
        raise TypeError(f"in 8 bits, {name} must be one of {', '.join(_EIGHT_BITS)}; got {dtype}.")
    return with_axes(name, checked_array(name, value, jnp.number), axes)


def make_scale(name: str, value: Any, pool: Array, pool_name: str) -> Array | None:
    if value is None and pool.dtype.itemsize == 1:
        raise ValueError(
            f"{pool_name} in {pool.dtype} need {name}: the true entry is the stored one times "
            f"that. Pass {name}=1 if they were stored without one."
        )
    if value is None:
        return None
    scale, heads = checked_array(name, value, jnp.number), pool.shape[-2]
    if scale.shape not in ((), (1,), (heads,)) or jnp.iscomplexobj(scale):
        raise ValueError(
            f"{name} must be a real scalar or have shape [K] = ({heads},); "
            f"got {scale.dtype} of shape {scale.shape}."
        )
    return scale


def _latent_value_size(arguments: Mapping[str, Any], key: Array) -> int:
    size, head_size = arguments["value_size"], key.shape[-1]
    if size is None:
        raise TypeError("value_pages must be an array, or None together with value_size.")
    if isinstance(size, bool | jax.core.Tracer) or not hasattr(size, "__index__"):
        raise TypeError(f"value_size must be an integer that is known at trace time; got {size!r}.")
    if not 1 <= operator.index(size) <= head_size:
        raise ValueError(f"value_size must be from 1 to the keys' size, {head_size}; got {size}.")
    if arguments["value_scale"] is not None:
        raise ValueError("without value_pages, key_scale serves the values too; drop value_scale.")
    return operator.index(size)


@functools.partial(jax.jit, static_argnums=1)
def _as_operand(scale: Array | None, dtype: Any) -> Array:
    return jnp.ones((1, 1), dtype) if scale is None else scale.astype(dtype).reshape(1, -1)


def with_pools(arguments: Mapping[str, Any], query: Array) -> Operands:
    key = checked_pool("key_pages", arguments["key_pages"], "pages, page_size, K, D")
    is_latent, value = arguments["value_pages"] is None, key
    if not is_latent:
        value = checked_pool("value_pages", arguments["value_pages"], "pages, page_size, K, Dv")
        if arguments["value_size"] is not None:
            raise ValueError("value_size is for latent attention; pass value_pages=None with it.")
    operands = matching(query, key, value, ("key_pages", "value_pages"), ("pages", "page_size"))
    check_head_size(operands)
    if 0 in key.shape[:2]:
        raise ValueError(f"key_pages must hold at least one token; got shape {key.shape}.")
    key_scale = value_scale = make_scale("key_scale", arguments["key_scale"], key, "key_pages")
    if is_latent:
        operands = operands._replace(value=None, value_size=_latent_value_size(arguments, key))
    else:
        value_scale = make_scale("value_scale", arguments["value_scale"], value, "value_pages")
    if key_scale is None and value_scale is None:
        return operands
    scales = (_as_operand(x, stats_dtype(operands)) for x in (key_scale, value_scale))
    return operands._replace(kv_scales=KvScales(*scales))
