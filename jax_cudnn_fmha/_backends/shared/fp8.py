"""8-bit attention as a 16-bit pass over rounded inputs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._core import fp8
from jax_cudnn_fmha._core.problem import Backend, Config, Operands
from jax_cudnn_fmha._core.visibility import zero_padding


def without_padding(operands: Operands) -> tuple[Array, ...]:
    """Q, K and V with zero padding, which must set no scale. Without queries, no key is real."""
    if (lengths := operands.lengths) is None:
        return operands.qkv
    kv_lengths = jnp.where(lengths.query == 0, 0, lengths.key)
    return tuple(map(zero_padding, operands.qkv, (lengths.query, kv_lengths, kv_lengths)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def rounded(array: Array, axes: tuple[int, ...]) -> Array:
    # Rounding may carry float16's largest numbers out of its range.
    largest = float(jnp.finfo(array.dtype).max)
    near = fp8.rounded(array, fp8.scale_for(array, axes))
    return jnp.clip(near, -largest, largest).astype(array.dtype)


@rounded.defjvp
def _straight_through(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    return rounded(primals[0], axes), tangents[0]


def _rounded_inputs(operands: Operands) -> Operands:
    axes = fp8.BY_TOKEN, fp8.BY_HEAD, fp8.BY_TOKEN
    query, key, value = map(rounded, without_padding(operands), axes)
    return operands._replace(query=query, key=key, value=value)


def round_inputs(inner: Backend) -> Backend:
    """Runs an 8-bit pass in 16 bits, on the very numbers that it would see."""

    def on_rounded(run: Callable[..., Any], config: Config, operands: Operands, *rest: Any) -> Any:
        return run(config.replace(fp8=False), _rounded_inputs(operands), *rest)

    return Backend(*(functools.partial(on_rounded, run) for run in inner))
