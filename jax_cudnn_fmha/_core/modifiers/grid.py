"""Evaluates a function of one score's place for many places at once."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.problem import BATCH, FIRST_CAPTURE, MaskSource, Modifier, Operands


def over_grid(
    function: Callable[..., Array],
    operands: Operands | MaskSource,
    scores: Any,
    rows: Array,
    keys: Array,
    varies: Sequence[bool] = (True,) * 4,
) -> Array:
    """`function(score, batch, head, row, key, *captures)` as [B, N, rows, keys].

    An axis along which it does not vary gets size 1.
    """
    assert operands.batch_index is not None and operands.head_index is not None
    assert operands.captures is not None and operands.capture_index is not None
    captures = operands.captures

    def one(score: Array, example: tuple[Array, Array], *place: Array) -> Array:
        batch, copy = example
        return function(score, batch, *place, *(x[copy if len(x) > 1 else 0] for x in captures))

    mapped: Any = one
    for axis in reversed(range(4)):
        in_axes = [None if scores is None else 0, *(0 if a == axis else None for a in range(4))]
        mapped = jax.vmap(mapped, in_axes)
    places = (operands.batch_index, operands.capture_index), operands.head_index[0], rows, keys
    return mapped(
        scores,
        *(
            place if moves else jax.tree.map(lambda index: index[:1], place)
            for place, moves in zip(places, varies, strict=True)
        ),
    )


def inputs_read(modifier: Modifier) -> frozenset[int]:
    return jaxprs.sources(modifier.jaxpr)(modifier.jaxpr.outvars[0])


def varying_axes(reads: Collection[int], source: Operands | MaskSource) -> list[bool]:
    """Along which of [B, N, T, S] a value may vary that reads these inputs of its modifier."""
    batch, *others = (place in reads for place in range(BATCH, FIRST_CAPTURE))
    captures = enumerate(source.captures or (), FIRST_CAPTURE)
    return [batch or any(place in reads and len(x) > 1 for place, x in captures), *others]


def kept_by(mask_mod: Modifier, source: MaskSource, rows: Array, keys: Array) -> Array:
    """[B, N, rows, keys], with size 1 wherever that will do."""
    predicate = jaxprs.function_for(mask_mod.jaxpr, mask_mod.jaxpr.outvars[0])
    return over_grid(
        predicate, source, None, rows, keys, varying_axes(inputs_read(mask_mod), source)
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def grid_indices(batch: tuple[int, ...], heads: int) -> tuple[Array, Array, Array]:
    """Of the examples, the heads and the copies. Several batch dimensions count as one."""
    return (
        jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(batch),
        jnp.arange(heads, dtype=jnp.int32).reshape(*[1] * len(batch), heads),
        jnp.zeros(batch, jnp.int32),
    )


def with_indices(operands: Operands) -> Operands:
    """Adds those that a modifier reads."""
    examples, heads, copies = grid_indices(operands.query.shape[:-3], operands.sizes.n)
    return operands._replace(batch_index=examples, head_index=heads, capture_index=copies)
