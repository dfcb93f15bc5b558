"""Adapters for 8-bit attention: one for cuDNN's fp8 forward pass, and two that imitate it."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha import _fp8 as fp8
from jax_cudnn_fmha._problem import Backend, Config, Gradients, Operands, Outputs
from jax_cudnn_fmha._visibility import zero_padding


def _lengths(operands: Operands) -> tuple[Array | None, ...]:
    """Of query, key and value. An example without queries needs no keys."""
    if operands.q_lengths is None or operands.kv_lengths is None:
        return None, None, None
    kv_lengths = jnp.where(operands.q_lengths == 0, 0, operands.kv_lengths)
    return operands.q_lengths, kv_lengths, kv_lengths


def _inputs(operands: Operands) -> dict[str, Array]:
    """Padding may hold anything, and must not set a scale."""
    return dict(zip("qkv", map(zero_padding, operands[:3], _lengths(operands)), strict=True))


def _narrowed(array: Array, dtype: Any) -> Array:
    """Rounding may have carried float16's largest numbers out of its range."""
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(array, -largest, largest).astype(dtype)


def quantize(inner: Backend) -> Backend:
    """The kernel writes 8 bits too. Its output, a mean of values, takes their scale."""

    def forward(config: Config, operands: Operands) -> Outputs:
        inputs = _inputs(operands)
        scales = {name: fp8.scale_for(x) for name, x in inputs.items()}
        query, key, value = (fp8.encoded(x, scales[name]) for name, x in inputs.items())
        scales["s"] = jnp.float32(fp8.WEIGHT_SCALE)
        encoded = operands._replace(query=query, key=key, value=value)
        out, lse, *_ = inner.forward(config, encoded._replace(scales=scales | {"o": scales["v"]}))
        # cuDNN's casts saturate, which could hide an input that is not finite.
        out = fp8.decoded(out, jnp.where(jnp.isnan(sum(scales.values())), jnp.nan, scales["v"]))
        return Outputs(_narrowed(out, operands.query.dtype), lse)

    return inner._replace(forward=forward)


def _rounded(array: Array, setting_the_scale: Array) -> Array:
    return _narrowed(fp8.rounded(array, fp8.scale_for(setting_the_scale)), array.dtype)


def _rounded_inputs(operands: Operands) -> Operands:
    query, key, value = (_rounded(x, x) for x in _inputs(operands).values())
    return operands._replace(query=query, key=key, value=value)


def round_inputs(inner: Backend) -> Backend:
    """A 16-bit pass over the very numbers that an 8-bit one would see."""

    def forward(config: Config, operands: Operands) -> Outputs:
        return inner.forward(config.replace(fp8=False), _rounded_inputs(operands))

    def backward(config: Config, operands: Operands, *rest: Any) -> Gradients:
        return inner.backward(config.replace(fp8=False), _rounded_inputs(operands), *rest)

    return Backend(forward, backward)


def emulate(blockwise: Backend) -> Backend:
    """Rounds where a Hopper GPU would. The blockwise backend does so for the weights itself."""

    in_16_bits = round_inputs(blockwise)

    def forward(config: Config, operands: Operands) -> Outputs:
        if not fp8.has_kernel(config):
            return in_16_bits.forward(config, operands)
        out, lse, *_ = blockwise.forward(config, _rounded_inputs(operands))
        return Outputs(_rounded(out, _inputs(operands)["v"]), lse)

    return in_16_bits._replace(forward=forward)
