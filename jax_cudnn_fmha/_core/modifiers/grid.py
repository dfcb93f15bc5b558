"""Evaluates a modifier, which takes the indices of one score, on a whole grid of scores."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.problem import BATCH, FIRST_CAPTURE, Modifier, ModifierInputs


def over_grid(
    function: Callable[..., Array],
    inputs: ModifierInputs,
    scores: Any,
    rows: Array,
    keys: Array,
    varies: Sequence[bool] = (True,) * 4,
) -> Array:
    """`function(score, batch, head, row, key, *captures)` as [B, N, rows, keys].

    An axis along which it does not vary gets size 1. `keys` may instead have that whole shape, with
    a key for each score.
    """
    batch_index, head_index, captures, capture_index = inputs

    def one(score: Array, example: tuple[Array, Array], *place: Array) -> Array:
        batch, copy = example
        return function(score, batch, *place, *(x[copy if len(x) > 1 else 0] for x in captures))

    mapped: Any = one
    is_gathered = keys.ndim > 1
    for axis in reversed(range(4)):
        in_axes = [None if scores is None else 0, *(0 if a == axis else None for a in range(4))]
        mapped = jax.vmap(mapped, [*in_axes[:-1], 0] if is_gathered else in_axes)
    places = (batch_index, capture_index), head_index[0], rows, keys
    along = (
        place if moves or is_gathered else jax.tree.map(lambda index: index[:1], place)
        for place, moves in zip(places, varies, strict=True)
    )
    return mapped(scores, *along)


def inputs_read(modifier: Modifier) -> frozenset[int]:
    return jaxprs.sources(modifier.jaxpr)(modifier.jaxpr.outvars[0])


def varying_axes(reads: Collection[int], inputs: ModifierInputs) -> list[bool]:
    """Along which of [B, N, T, S] a value may vary that reads these inputs of its modifier."""
    batch, *others = (place in reads for place in range(BATCH, FIRST_CAPTURE))
    captures = enumerate(inputs.captures, FIRST_CAPTURE)
    return [batch or any(place in reads and len(x) > 1 for place, x in captures), *others]


def kept_by(mask_mod: Modifier, inputs: ModifierInputs, rows: Array, keys: Array) -> Array:
    """The mask_mod's mask, [B, N, rows, keys], with size 1 along the axes that it ignores."""
    predicate = jaxprs.function_for(mask_mod.jaxpr, mask_mod.jaxpr.outvars[0])
    return over_grid(
        predicate, inputs, None, rows, keys, varying_axes(inputs_read(mask_mod), inputs)
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _grid_indices(batch: tuple[int, ...], heads: int) -> tuple[Array, Array, Array]:
    """The three indices of `ModifierInputs`. Several batch dimensions count as one."""
    return (
        jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(batch),
        jnp.arange(heads, dtype=jnp.int32).reshape(*[1] * len(batch), heads),
        jnp.zeros(batch, jnp.int32),
    )


def modifier_inputs(shape: tuple[int, ...], captures: Sequence[Array]) -> ModifierInputs:
    """A modifier's inputs for scores of shape [..., N, T, S]. All examples share the captures."""
    examples, heads, copies = _grid_indices(shape[:-3], shape[-3])
    return ModifierInputs(examples, heads, tuple(x[None] for x in captures), copies)
