"""Arithmetic on a site's operands that holds under strict promotion and on any mesh."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.problem import wide_dtype
from jax_cudnn_fmha._rewriter.ir.axes import Layout
from jax_cudnn_fmha._rewriter.ir.expressions import Condition, Read, all_of, computed
from jax_cudnn_fmha._rewriter.match.terms import Factor


def wide(array: Array) -> Array:
    return array.astype(wide_dtype(array.dtype))


def promoted(*arrays: Array) -> list[Array]:
    """The arrays in one dtype."""
    dtypes = {x.dtype for x in arrays}
    widest = jnp.float64 if jnp.dtype(jnp.float64) in dtypes else jnp.float32
    return [x.astype(widest) if len(dtypes) > 1 else x for x in arrays]


def total(arrays: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, promoted(*arrays))


def rounded(array: Array, dtype: Any) -> Array:
    """The array with the digits of that dtype. XLA may drop a cast to 16 bits and back."""
    return lax.reduce_precision(array, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)


def multiplied(
    array: Array, number: float, factors: Sequence[Factor], read: Read, layout: Layout
) -> Array:
    if number == 1 and not factors:
        return array
    result = wide(array) if number == 1 else wide(array) * number
    for expr, divides in factors:
        result, factor = promoted(result, computed(expr, read, layout))
        result = result / factor if divides else result * factor
    return result.astype(array.dtype)


def all_hold(conditions: Sequence[Condition], read: Read, layout: Layout) -> Any:
    expr = all_of(conditions)
    return expr and computed(expr, read, layout)


def typed_like(array: Array, aval: Any) -> Array:
    array, own = array.astype(aval.dtype), jax.typeof(array)
    if missing := aval.manual_axis_type.varying - own.manual_axis_type.varying:
        array = lax.pcast(array, tuple(sorted(missing)), to="varying")
    is_placed = own.sharding.spec == aval.sharding.spec
    return array if is_placed else jax.sharding.reshard(array, aval.sharding)
