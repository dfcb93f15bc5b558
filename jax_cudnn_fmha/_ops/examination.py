"""The primitive that examines a mask, which is to compute its block mask.

It stands outside the passes and takes nothing of theirs. So XLA runs it once for all layers, JAX
lifts it out of a differentiated `scan`, and where no backend reads its results it does not run.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jax_cudnn_fmha._core import problem
from jax_cudnn_fmha._core.block_mask import (
    EMPTY,
    FULL,
    MASK_BLOCK,
    MASK_BLOCK_WORDS,
    Pair,
    block_counts,
)
from jax_cudnn_fmha._core.modifiers.grid import inputs_read, modifier_inputs
from jax_cudnn_fmha._core.modifiers.tracing import Traced, trace_mask_mod
from jax_cudnn_fmha._core.problem import (
    UNBOUNDED,
    Config,
    Implementation,
    MaskBlocks,
    MaskSource,
    Modifier,
)
from jax_cudnn_fmha._ops import on_device
from jax_cudnn_fmha._ops.manual_axes import vary_together
from jax_cudnn_fmha._ops.pass_primitive import PassPrimitive
from jax_cudnn_fmha._ops.sharding.layout import devices_along

# From so many blocks on, which 32,768 tokens have, a mask_mod is examined only on the diagonals
# that it can reach, if it has this many times as many columns.
_MANY_BLOCKS, _NARROW = 2**18, 4


def examine_array(mask: Array) -> MaskBlocks:
    """The block mask and the bits of a boolean array [..., N, T, S]."""
    return _examine(Config(1.0), MaskSource(mask), size=None)


def _split(indices: Array, split: NamedSharding, axes: slice) -> Array:
    """Under explicit mesh axes, each device examines only its own examples and heads."""
    spec = [*[None] * indices.ndim, *split.spec[axes]][len(split.spec[axes]) :]
    spec = [names if size > 1 else None for names, size in zip(spec, indices.shape, strict=True)]
    if not any(spec):
        return indices
    return jax.sharding.reshard(indices, split.update(spec=PartitionSpec(*spec)))


@functools.partial(jax.jit, static_argnums=(0, 2, 3, 4))
def kinds_under(
    mask_mod: Modifier,
    captures: tuple[Array, ...],
    shape: tuple[int, ...],
    implementation: Implementation = None,
    query_sharding: NamedSharding | None = None,
) -> Array:
    """The block mask of a `mask_mod`, with size 1 along the axes of `shape` that it ignores."""
    reads, places = (
        inputs_read(mask_mod),
        (*[problem.BATCH] * (len(shape) - 3), problem.HEAD, problem.ROW, problem.KEY),
    )
    *batch, n, t, s = (x if i in reads else min(x, 1) for x, i in zip(shape, places, strict=True))
    examples, heads, captures, copies = modifier_inputs((*batch, n, t, s), captures)
    if query_sharding is not None:
        examples, copies = (_split(x, query_sharding, slice(-3)) for x in (examples, copies))
        heads = _split(heads, query_sharding, slice(-2, -1))
    source = MaskSource(mask_mod=problem.ModifierInputs(examples, heads, captures, copies))
    # Flash's kernels examine the mask for every implementation but "xla".
    config = Config(
        1.0, mask_mod=mask_mod, implementation="xla" if implementation == "xla" else None
    )
    return _examine(config, *vary_together(source), size=(t, s)).kinds


def _sheared(function: Any, half: int, keys: int) -> Traced:
    """The mask_mod with each row of blocks moved, so that its diagonal lies in column `half`."""

    def keeps(batch: Array, head: Array, q: Array, column: Array) -> Array:
        kv = (q // MASK_BLOCK - half) * MASK_BLOCK + column
        is_inside = (kv >= 0) & (kv < keys + -keys % MASK_BLOCK)
        return is_inside & function(batch, head, q, jnp.clip(kv, 0, keys - 1))

    return trace_mask_mod(keeps)


@jax.jit
def _of_diagonals(diagonals: Array) -> MaskBlocks:
    edges = [(0, 0)] * (diagonals.ndim - 1) + [(1, 1)]
    guarded = jnp.pad(diagonals, edges, constant_values=EMPTY)
    return MaskBlocks(jnp.full_like(diagonals[..., :1, :1], FULL), diagonals=guarded)


def examine_rule(
    function: Any, traced: Traced, shape: tuple[int, ...], reach: int = UNBOUNDED, *options: Any
) -> MaskBlocks:
    """The block mask of a `mask_mod`, of whose keys only those within `reach` of the query count.

    A ready-made one may know a smaller reach. The `options` are the last ones of `kinds_under`.
    """
    half = math.ceil(min(reach, getattr(function, "reach", reach)) / MASK_BLOCK)
    (rows, columns), width = block_counts((shape[-2], shape[-1])), 2 * half + 1
    is_narrow = rows * columns >= _MANY_BLOCKS and _NARROW * width <= columns
    if not (is_narrow and {problem.ROW, problem.KEY} <= inputs_read(traced[0])):
        return MaskBlocks(kinds_under(*traced, shape, *options))
    sheared = _sheared(function, half, shape[-1])
    return _of_diagonals(kinds_under(*sheared, (*shape[:-1], width * MASK_BLOCK), *options))


def _result_types(_: Config, source: Any, size: Pair | None) -> MaskBlocks:
    size = source.size(size)
    model, (rows, columns) = jax.tree.leaves(source)[0], block_counts(size)
    shape, spec = (source.along_heads(of) for of in (lambda x: x.shape, lambda x: x.sharding.spec))
    # Explicit mesh axes that split an array's queries or keys in whole blocks split those too.
    sides = (None, None) if source.mask is None else model.sharding.spec[-2:]
    by_row, by_column = (
        axes
        if tokens % (MASK_BLOCK * devices_along(model.sharding.mesh.shape, axes)) == 0
        else None
        for axes, tokens in zip(sides, size, strict=True)
    )

    def typed(dtype: Any, blocks: tuple[int, ...], *splits: Any) -> Any:
        sharding = model.sharding.update(spec=PartitionSpec(*spec, *splits))
        return model.update(
            shape=(*shape, *blocks), dtype=np.dtype(dtype), weak_type=False, sharding=sharding
        )

    kinds = typed(np.int8, (rows, columns), by_row, by_column)
    if source.mask is None:
        return MaskBlocks(kinds)
    return MaskBlocks(
        kinds,
        typed(np.uint32, (rows, columns, MASK_BLOCK_WORDS), by_row, by_column),
        typed(np.uint32, (columns, rows, MASK_BLOCK_WORDS), by_column, by_row),
    )


_examine = PassPrimitive("fmha_examine", _result_types, on_device.examine, options=["size"])
