"""Runs segments that lie side by side in a row on cuDNN's ragged layout.

The graph has a fixed number of slots for segments, and each idle slot costs a little time. So
there are two graphs, and the number of segments picks one at run time.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.cudnn.adapters.branches import Branch
from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands, Varlen
from jax_cudnn_fmha._backends.shared.rewriting import replacing
from jax_cudnn_fmha._core.problem import UNREACHABLE_LSE, Backend, Cotangents, Gradients, Outputs
from jax_cudnn_fmha._core.visibility import bounds, indices, zero_tokens

# Pairing runs of queries with runs of keys takes the square of the slots.
_MOST_SLOTS = 8192


def slot_counts(operands: Operands) -> tuple[int, int]:
    """The slots of the two graphs: enough for segments that average 256 tokens, and 16."""
    b, t, s, *_ = operands.sizes
    few, many = (min(b * max(max(t, s) // mean, 4), _MOST_SLOTS) for mean in (256, 16))
    return few, many


class Runs(NamedTuple):
    """Runs of tokens, counted through the whole batch. Idle slots come last, with length 0."""

    starts: Array
    lengths: Array
    # The number of runs, which may exceed the number of slots.
    total: Array


def find_runs(member: Array, continues: Array, slots: int) -> Runs:
    """Finds runs from flags [B, T]: a token is in some run; it may join the token before."""
    joins = member & continues & jnp.pad(member[:, :-1], ((0, 0), (1, 0)))
    is_first = (member & ~joins).reshape(-1)
    is_last = (member & ~jnp.pad(joins[:, 1:], ((0, 0), (0, 1)))).reshape(-1)
    slot = jnp.cumsum(is_first, dtype=jnp.int32) - 1

    def positions(flags: Array, shift: int) -> Array:
        idle = jnp.full(slots, member.size, jnp.int32)
        return idle.at[jnp.where(flags, slot, slots)].set(indices(member.size) + shift, mode="drop")

    starts = positions(is_first, 0)
    sizes = positions(is_last, 1) - starts
    return Runs(starts, sizes, slot[-1] + 1)


def previous(array: Array) -> Array:
    """For [B, T], the entry before each one. The first column is arbitrary."""
    return jnp.roll(array, 1, axis=1)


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

    def of_queries(tokens: Array, varlen: Varlen) -> Array:
        return _without_gaps(tokens, varlen.q_starts, varlen.q_lengths)

    def of_keys(tokens: Array, varlen: Varlen) -> Array:
        return _without_gaps(tokens, varlen.kv_starts, varlen.kv_lengths)

    def forward(config: Config, operands: Operands) -> Outputs:
        assert operands.varlen is not None
        return inner.forward(
            config, operands._replace(value=of_keys(operands.value, operands.varlen))
        )

    def backward(
        config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        assert operands.varlen is not None
        varlen = operands.varlen
        operands = operands._replace(
            query=of_queries(operands.query, varlen),
            key=of_keys(operands.key, varlen),
            value=of_keys(operands.value, varlen),
        )
        cotangents = cotangents._replace(out=of_queries(cotangents.out, varlen))
        return inner.backward(config, operands, outputs, cotangents)

    return Backend(forward, backward)


def without_empty_rows(config: Config, varlen: Varlen) -> Varlen:
    reach = config.right if config.bottom_right else config.left
    if reach is None:
        return varlen
    excess = jnp.maximum(varlen.q_lengths - varlen.kv_lengths - reach, 0)
    starts = varlen.q_starts + excess if config.bottom_right else varlen.q_starts
    return varlen._replace(q_starts=starts, q_lengths=varlen.q_lengths - excess)


def packed_branches(
    inner: Backend, config: Config, operands: Operands, varlen: Varlen, total: Array, exact: Array
) -> list[Branch]:
    """A varlen branch for each slot count. `exact` says if the segments equal the ids."""
    operands = operands._replace(lengths=None, segment_ids=None)

    def branch(slots: int) -> Branch:
        packed = operands._replace(varlen=Varlen(*(field[:slots] for field in varlen)))
        return Branch(exact & (total <= slots), inner, config, packed)

    return [branch(slots) for slots in sorted(set(slot_counts(operands)))]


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
