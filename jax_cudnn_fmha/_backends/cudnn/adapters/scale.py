"""Adapters that leave cuDNN only a scale with which it is right."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands
from jax_cudnn_fmha._backends.shared.rewriting import replacing, rewriting
from jax_cudnn_fmha._backends.shared.scale import times_scale
from jax_cudnn_fmha._core.problem import Backend, Gradients


def power_of_two(scale: float) -> float:
    """The largest power of two that is not above the scale. Multiplying by it rounds nothing."""
    return 2.0 ** math.floor(math.log2(scale))


def _times(array: Array, factor: float) -> Array:
    # In the array's own dtype, the factor would be rounded too.
    return (array.astype(jnp.float32) * factor).astype(array.dtype)


@rewriting
def traced_scale_into_query(config: Config, operands: Operands) -> tuple[Config, Operands]:
    assert operands.scale is not None
    query = times_scale(operands.query, operands.scale)
    return config.replace(scale_grad=False), operands._replace(query=query, scale=None)


@rewriting
def move_scale_into_query(config: Config, operands: Operands) -> tuple[Config, Operands]:
    """Moves the scale's power of two into the query, which leaves a scale from 1 to 2."""
    power = power_of_two(config.scale)
    query = _times(operands.query, power)
    return config.replace(scale=config.scale / power), operands._replace(query=query)


@replacing("backward")
def move_scale_into_program(inner: Backend, config: Config, *arrays: Any) -> Gradients:
    """Moves all of the scale but its power of two into the score program.

    The kernel leaves that factor out of dQ and dK, so they are multiplied by it here.
    """
    power = power_of_two(config.scale)
    factor = config.scale / power
    gradients = inner.backward(config.replace(scale=power, score_factor=factor), *arrays)
    return gradients._replace(
        query=_times(gradients.query, factor), key=_times(gradients.key, factor)
    )
