"""Restates a device's share of the scores as a problem of its own, in which tokens count from 0."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.modifiers.grid import inputs_read
from jax_cudnn_fmha._core.modifiers.tracing import reindexed
from jax_cudnn_fmha._core.problem import KEY, ROW, Config, Lengths, Operands, Sizes
from jax_cudnn_fmha._core.visibility import bounds, indices
from jax_cudnn_fmha._ops.sharding.choice import has_band

Problem = tuple[Config, Operands]


def with_indices(config: Config, operands: Operands, changes: Mapping[int, Array]) -> Problem:
    """Has both modifiers see other indices, as `reindexed` describes."""
    for name in "score_mod", "mask_mod":
        if (modifier := getattr(config, name)) is None:
            continue
        read = {place: x for place, x in changes.items() if place in inputs_read(modifier)}
        inputs = getattr(operands, name)
        inputs = inputs._replace(captures=(*inputs.captures, *(x[None] for x in read.values())))
        config = config.replace(**{name: reindexed(modifier, read)})
        operands = operands._replace(**{name: inputs})
    return config, operands


def shifted_window(config: Config, operands: Operands, shift: Array) -> Array:
    """The band as a run-time window for rows that stand `shift` further on. A side may be < 0."""
    sides = lax.broadcast_to_rank(jnp.array(bounds(config), jnp.int32), shift.ndim + 1)
    sides = sides if operands.window is None else jnp.minimum(sides, operands.window)
    return sides + jnp.stack([-shift, shift], axis=-1)


def at_corner(config: Config, operands: Operands, whole: Sizes, row: Array, key: Array) -> Problem:
    """The problem of the queries from `row` on against the keys from `key` on."""
    batch, (_, t, s, *_) = operands.query.shape[:-3], operands.sizes
    queries, keys = operands.lengths or (jnp.full(batch, x, jnp.int32) for x in (whole.t, whole.s))
    lengths = Lengths(jnp.clip(queries - row, 0, t), jnp.clip(keys - key, 0, s))
    if has_band(config, operands):
        origin = keys - queries if config.bottom_right else jnp.zeros_like(keys)
        window = shifted_window(config, operands, origin + row - key)
        config, operands = config.unbanded(), operands._replace(window=window, lengths=lengths)
    elif operands.lengths:
        operands = operands._replace(lengths=lengths)
    if (dropout := operands.dropout) and dropout.seed is not None and t < whole.t:
        positions = lax.broadcast_to_rank(row + indices(t), len(batch) + 1)
        operands = operands._replace(dropout=dropout._replace(positions=positions))
    if operands.selection:
        operands = operands._replace(selection=operands.selection._replace(lists=None))
    return with_indices(config, operands, {ROW: row, KEY: key})
