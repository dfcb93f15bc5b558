"""Adapters that move a part of the scale into the query."""

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.shared.rewriting import rewriting
from jax_cudnn_fmha._core.problem import Config, Operands


def times_scale(query: Array, scale: Array) -> Array:
    """The query times a run-time scale, such that NaN in padding stays out of the scale's gradient.

    Padding has a cotangent of 0, but 0 times NaN is NaN. NaN in a real row still shows in that
    gradient, since the row's cotangent is NaN.
    """
    wide, finite, scale = query.astype(scale.dtype), jnp.isfinite(query), scale[:, None, :, None]
    rest = jnp.where(finite, 0, wide) * lax.stop_gradient(scale)
    return (jnp.where(finite, wide, 0) * scale + rest).astype(query.dtype)


@rewriting
def make_scale_positive(config: Config, operands: Operands) -> tuple[Config, Operands]:
    """Moves the scale's sign, or its being zero, into the query, which is exact."""
    sign = -1 if config.scale < 0 else 0
    query = operands.query * sign
    return config.replace(scale=abs(config.scale) or 1.0), operands._replace(query=query)


@rewriting
def scale_gradient_from_query(config: Config, operands: Operands) -> tuple[Config, Operands]:
    """Leaves the kernel a constant scale, and the query a factor of exactly 1 that varies with it.

    A scale of zero becomes 1, under a factor of 0.
    """
    assert operands.scale is not None
    fixed = lax.stop_gradient(jnp.where(operands.scale == 0, 1, operands.scale))
    query = times_scale(operands.query, operands.scale / fixed)
    return config.replace(scale_grad=False), operands._replace(query=query, scale=fixed)
