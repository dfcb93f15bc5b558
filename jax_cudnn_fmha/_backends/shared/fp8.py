"""8-bit attention as a 16-bit pass over rounded inputs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._core import fp8
from jax_cudnn_fmha._core.problem import Backend, Config, Cotangents, Gradients, Operands, Outputs
from jax_cudnn_fmha._core.visibility import zero_padding


def _lengths(operands: Operands) -> tuple[Array | None, ...]:
    """Of query, key and value. An example without queries needs no keys."""
    if operands.q_lengths is None or operands.kv_lengths is None:
        return None, None, None
    kv_lengths = jnp.where(operands.q_lengths == 0, 0, operands.kv_lengths)
    return operands.q_lengths, kv_lengths, kv_lengths


@jax.custom_jvp
def _rounded(array: Array) -> Array:
    # Rounding may carry float16's largest numbers out of its range.
    largest = float(jnp.finfo(array.dtype).max)
    return jnp.clip(fp8.rounded(array, fp8.scale_for(array)), -largest, largest).astype(array.dtype)


# Derivatives pass straight through the rounding.
_rounded.defjvps(lambda tangent, *_: tangent)


def _rounded_inputs(operands: Operands) -> Operands:
    """Padding may hold anything, and must not set a scale."""
    query, key, value = map(_rounded, map(zero_padding, operands.qkv, _lengths(operands)))
    return operands._replace(query=query, key=key, value=value)


def round_inputs(inner: Backend) -> Backend:
    """A 16-bit pass over the very numbers that an 8-bit one would see."""

    def forward(config: Config, operands: Operands) -> Outputs:
        return inner.forward(config.replace(fp8=False), _rounded_inputs(operands))

    def backward(config: Config, operands: Operands, *rest: Any) -> Gradients:
        return inner.backward(config.replace(fp8=False), _rounded_inputs(operands), *rest)

    def tangent(config: Config, operands: Operands, *rest: Any) -> Cotangents:
        return inner.tangent(config.replace(fp8=False), _rounded_inputs(operands), *rest)

    return Backend(forward, backward, tangent)
