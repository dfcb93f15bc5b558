"""Checks a call's keys and values, dense or in pools: their layout, dtype and scales."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._api.arrays import checked_array, checked_tokens, with_axes
from jax_cudnn_fmha._api.layouts import KvLayout, as_operand, layout_of
from jax_cudnn_fmha._api.options import flag
from jax_cudnn_fmha._api.selections import KeySelection
from jax_cudnn_fmha._core.problem import LARGEST_HEAD, KvScales, Operands, PoolScales, stats_dtype

EIGHT_BITS = "float8_e4m3fn", "float8_e5m2", "int8"
# The kernels read scales of these dtypes in place.
_SCALES = "bfloat16", "float16", "float32"


def checked_cache(name: str, value: Any, axes: str) -> Array:
    if (dtype := getattr(value, "dtype", None)) is None or dtype.itemsize > 1:
        return checked_tokens(name, value, axes)
    if dtype.name not in EIGHT_BITS:
        raise TypeError(f"in 8 bits, {name} must be one of {', '.join(EIGHT_BITS)}; got {dtype}.")
    return with_axes(name, checked_array(name, value, jnp.number), axes)


def check_head_size(operands: Operands) -> None:
    if (size := max(operands.sizes.d, operands.sizes.e)) > LARGEST_HEAD:
        raise ValueError(f"the head size must be at most {LARGEST_HEAD}; got {size}.")


def _check_shapes(q: Array, k: Array, v: Array, layout: KvLayout, is_interleaved: bool) -> None:
    key, value = ("key_pages", "value_pages") if layout.is_pool else ("key", "value")
    if k.dtype != v.dtype or (k.dtype != q.dtype and k.dtype.itemsize > 1):
        raise TypeError(
            f"query, {key} and {value} must share one dtype; "
            f"got {q.dtype}, {k.dtype} and {v.dtype}."
        )
    batch, tokens = (("pages",), "page_size") if layout.is_pool else (q.shape[:-3], "S")
    shape = *layout.axes(batch, tokens, "K"), q.shape[-1]
    if k.ndim != len(shape) or any(
        not isinstance(wanted, str) and size != wanted
        for size, wanted in zip(k.shape, shape, strict=True)
    ):
        raise ValueError(
            f"{key} must have shape ({', '.join(map(str, shape))}){layout.remark} to match query "
            f"{q.shape}; got {k.shape}."
        )
    if v.shape[:-1] != k.shape[:-1]:
        expected = ", ".join(map(str, (*k.shape[:-1], "Dv")))
        raise ValueError(f"{value} must have shape ({expected}) to match {key}; got {v.shape}.")
    heads, stored = q.shape[-2], k.shape[shape.index("K")]
    where = f"{key}, read as [{layout.names('D')}] = {k.shape}"
    if is_interleaved and stored % 2:
        raise ValueError(
            f"an interleaved pool needs an even number of heads, a key and a value for each of K; "
            f"got {stored} in {where}."
        )
    if heads % kv_heads if (kv_heads := stored >> is_interleaved) else heads:
        raise ValueError(
            f"the number of query heads must be a multiple of the number of key and value heads; "
            f"got {heads} in query and {kv_heads} in {where}."
        )


def checked_scale(
    name: str,
    value: Any,
    of: tuple[str, str],
    dtype: Any,
    heads: int,
    shapes: Sequence[tuple[int, ...]],
) -> Array | None:
    """A scalar, a scale for each head, or one like any of the shapes.

    `of` names what has that dtype, and what has those shapes.
    """
    if value is None and dtype.itemsize == 1:
        raise ValueError(
            f"{of[0]} in {dtype} need {name}: the true entry is the stored one times that. Pass "
            f"{name}=1 if they were stored without one."
        )
    if value is None:
        return None
    scale = checked_array(name, value, jnp.number)

    def is_like(own: tuple[int, ...], shape: tuple[int, ...]) -> bool:
        return len(own) == len(shape) and all(x in (1, y) for x, y in zip(own, shape, strict=True))

    if jnp.iscomplexobj(scale) or not any(is_like(scale.shape, x) for x in [(), (heads,), *shapes]):
        keeps_d = scale.shape[-1:] == (1,) and is_like(scale.shape[:-1], shapes[0])
        raise ValueError(
            f"{name} must be a real scalar, or have shape [K] = ({heads},) or that of {of[1]} "
            f"without D, {' or '.join(map(str, shapes))}, where an axis may have size 1; got "
            f"{scale.dtype} of shape {scale.shape}." + f" Pass {name}[..., 0]." * keeps_d
        )
    return scale


@functools.partial(jax.jit, static_argnums=(1, 2))
def _by_head(scale: Array | None, rank: int, dtype: Any) -> Array:
    scale = jnp.ones((), dtype) if scale is None else scale.astype(dtype)
    return scale.reshape(*[1] * (rank - 2), -1, 1)


def _with_scales(arguments: Mapping[str, Any], operands: Operands, key: Array) -> Operands:
    """`key` is the array as it was given."""
    layout, shape, k = layout_of(arguments), operands.key.shape, operands.sizes.k
    batch = shape[layout.is_pool : -3]
    shapes = [layout.axes(batch, shape[-3], k), *[key.shape[:-1]] * operands.is_interleaved]

    def checked(name: str, shapes: Sequence[tuple[int, ...]]) -> Array | None:
        of = (f"{name}_pages",) * 2 if layout.is_pool else (f"{name}s", name)
        return checked_scale(f"{name}_scale", arguments[f"{name}_scale"], of, key.dtype, k, shapes)

    def operand(scale: Array | None, pairs_heads: bool = False) -> Array:
        if scale is None or scale.ndim < 2:
            return _by_head(scale, len(shape), stats_dtype(operands))
        scale = scale if scale.dtype.name in _SCALES else scale.astype(stats_dtype(operands))
        return as_operand(scale, layout, pairs_heads=pairs_heads, is_scale=True)

    group = PoolScales if layout.is_pool else KvScales
    of_keys, heads_axis = checked("key", shapes), layout.order.index(2)
    own_heads = () if of_keys is None or of_keys.ndim < 3 else (of_keys.shape[heads_axis],)
    has_both = operands.is_interleaved and own_heads == (2 * k,)
    if operands.is_latent or has_both:
        if arguments["value_scale"] is not None:
            cause = "with 2K heads" if has_both else f"without value{'_pages' * layout.is_pool}"
            raise ValueError(f"{cause}, key_scale serves the values too; drop value_scale.")
        scales = None if of_keys is None else group(operand(of_keys, has_both), None)
    elif (of_values := checked("value", shapes[:1])) is None and of_keys is None:
        scales = None
    else:
        scales = group(operand(of_keys), operand(of_values))
    return operands._replace(kv_scales=scales)


def _latent_value_size(size: Any, head_size: int, layout: KvLayout) -> int:
    if size is None:
        name, other = ("value_pages", " or interleaved=True") if layout.is_pool else ("value", "")
        raise TypeError(f"{name} must be an array, or None together with value_size{other}.")
    if isinstance(size, bool | jax.core.Tracer) or not hasattr(size, "__index__"):
        raise TypeError(f"value_size must be an integer that is known at trace time; got {size!r}.")
    if not 1 <= operator.index(size) <= head_size:
        raise ValueError(f"value_size must be from 1 to the keys' size, {head_size}; got {size}.")
    return operator.index(size)


def _given_values(arguments: Mapping[str, Any], key: Array, suffix: str = "") -> tuple[Any, Any]:
    """The values and `value_size`. Beside a selection, keys passed twice are gathered once."""
    given, size = arguments[f"value{suffix}"], arguments.get("value_size")
    if given is not None and size is not None:
        raise ValueError(f"value_size is for latent attention; pass value{suffix}=None with it.")
    is_twice = given is arguments[f"key{suffix}"] and isinstance(arguments["mask"], KeySelection)
    has_scales = any(arguments.get(name) is not None for name in ("key_scale", "value_scale"))
    return (None, key.shape[-1]) if is_twice and key.size and not has_scales else (given, size)


def with_dense_keys(arguments: Mapping[str, Any], query: Array) -> Operands:
    layout, takes_scales = layout_of(arguments), "key_scale" in arguments
    checked = checked_cache if takes_scales else checked_tokens
    key = checked("key", arguments["key"], layout.names("D"))
    given, size = _given_values(arguments, key)
    is_latent = given is None and (size is not None or "value_size" in arguments)
    value = key if is_latent else checked("value", given, layout.names("Dv"))
    _check_shapes(query, key, value, layout, False)
    keys = as_operand(key, layout)
    if is_latent:
        operands = Operands(query, keys, None, _latent_value_size(size, key.shape[-1], layout))
    else:
        operands = Operands(query, keys, as_operand(value, layout))
    return _with_scales(arguments, operands, key) if takes_scales else operands


def with_pools(arguments: Mapping[str, Any], query: Array) -> Operands:
    layout, is_interleaved = layout_of(arguments), flag(arguments, "interleaved")
    key = checked_cache("key_pages", arguments["key_pages"], layout.names("D"))
    if is_interleaved and any(arguments[x] is not None for x in ("value_pages", "value_size")):
        raise ValueError(
            "an interleaved pool holds the values; pass value_pages=None, and no value_size."
        )
    given, size = _given_values(arguments, key, "_pages")
    value = key if given is None else checked_cache("value_pages", given, layout.names("Dv"))
    _check_shapes(query, key, value, layout, is_interleaved)
    keys = as_operand(key, layout, pairs_heads=is_interleaved)
    if given is not None:
        operands = Operands(query, keys, as_operand(value, layout))
    else:
        size = key.shape[-1] if is_interleaved else _latent_value_size(size, key.shape[-1], layout)
        operands = Operands(query, keys, None, size, is_interleaved)
    check_head_size(operands)
    if 0 in keys.shape[:3]:
        raise ValueError(f"key_pages must hold at least one token; got shape {key.shape}.")
    return _with_scales(arguments, operands, key)
