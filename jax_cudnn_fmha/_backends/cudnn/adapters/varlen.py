"""Adapters for segments that lie side by side in a row, in cuDNN's ragged layout."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands
from jax_cudnn_fmha._backends.shared.rewriting import replacing
from jax_cudnn_fmha._core.problem import UNREACHABLE_LSE, Backend, Cotangents, Gradients, Outputs
from jax_cudnn_fmha._core.visibility import bounds, indices, zero_tokens


def _slot_and_offset(starts: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """For each token of [B, T], the last slot to start at or before it, and the distance to it."""
    size = shape[0] * shape[1]
    marks = jnp.zeros(size, jnp.int32).at[starts].add(1, mode="drop")
    slot = jnp.maximum(jnp.cumsum(marks) - 1, 0)
    return slot.reshape(shape[:2]), (indices(size) - starts[slot]).reshape(shape[:2])


def _without_gaps(tokens: Array, starts: Array, sizes: Array) -> Array:
    slot, offset = _slot_and_offset(starts, tokens.shape)
    return zero_tokens(tokens, (offset >= 0) & (offset < sizes[slot]))


def clear_gaps(inner: Backend) -> Backend:
    """Zeroes the gaps between segments: a kernel may load them, and 0 times NaN is NaN."""

    def forward(config: Config, operands: Operands) -> Outputs:
        assert operands.varlen is not None
        value = _without_gaps(operands.value, operands.varlen.kv_starts, operands.varlen.kv_lengths)
        return inner.forward(config, operands._replace(value=value))

    def backward(
        config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        assert operands.varlen is not None
        q_starts, q_lengths, kv_starts, kv_lengths = operands.varlen
        query = _without_gaps(operands.query, q_starts, q_lengths)
        key, value = (_without_gaps(x, kv_starts, kv_lengths) for x in operands.qkv[1:])
        operands = operands._replace(query=query, key=key, value=value)
        cotangents = cotangents._replace(out=_without_gaps(cotangents.out, q_starts, q_lengths))
        return inner.backward(config, operands, outputs, cotangents)

    return Backend(forward, backward)


def _on_diagonal(
    inner: Backend, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    assert operands.varlen is not None
    b, t, *_ = operands.sizes
    varlen, (left, right) = operands.varlen, bounds(config)
    idle = jnp.where(varlen.q_lengths > 0, right, 0)
    rows = varlen.q_lengths + idle
    starts = jnp.cumsum(rows) - rows

    slot, offset = _slot_and_offset(starts, (b, t + t // 4))
    real = (offset >= right) & (offset < rows[slot])
    source = jnp.where(real, varlen.q_starts[slot] + offset - right, b * t)

    def take(tokens: Array, index: Array, fill: float = 0) -> Array:
        return lax.collapse(tokens, 0, 2).at[index].get(mode="fill", fill_value=fill)

    gradients = inner.backward(
        config.replace(left=left + right, right=0),
        operands._replace(
            query=take(operands.query, source),
            varlen=varlen._replace(q_starts=starts, q_lengths=rows),
        ),
        Outputs(
            take(outputs.out, source),
            take(outputs.lse.swapaxes(1, 2), source, UNREACHABLE_LSE).swapaxes(1, 2),
        ),
        Cotangents(take(cotangents.out, source)),
    )
    slot, offset = _slot_and_offset(varlen.q_starts, (b, t))
    inside = (offset >= 0) & (offset < varlen.q_lengths[slot])
    place = jnp.where(inside, starts[slot] + right + offset, source.size)
    return gradients._replace(query=take(gradients.query, place))


@replacing("backward")
def shift_segments_to_diagonal(
    inner: Backend, config: Config, operands: Operands, *rest: Any
) -> Gradients:
    """`shift_to_diagonal` for segments: puts idle rows before each one, if there is room."""
    assert operands.varlen is not None
    b, t, *_ = operands.sizes
    segments = jnp.maximum((operands.varlen.q_lengths > 0).sum(), 1)
    room = jnp.minimum(t // 4, b * (t // 4) // segments)
    shifted = functools.partial(_on_diagonal, inner)
    return lax.cond(bounds(config)[1] <= room, shifted, inner.backward, config, operands, *rest)
