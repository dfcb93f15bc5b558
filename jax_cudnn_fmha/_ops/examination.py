"""The primitive that examines a mask, which is to compute its block mask.

It stands outside the passes and takes nothing of theirs. So XLA runs it once for all layers, JAX
lifts it out of a differentiated `scan`, and where no backend reads its results it does not run.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad, mlir
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from jax_cudnn_fmha import _dispatch
from jax_cudnn_fmha._core.block_mask import MASK_BLOCK_WORDS, Pair, block_counts
from jax_cudnn_fmha._core.modifiers.grid import inputs_read, modifier_inputs
from jax_cudnn_fmha._core.problem import (
    BATCH,
    HEAD,
    KEY,
    ROW,
    Config,
    Implementation,
    MaskBlocks,
    MaskSource,
    Modifier,
    ModifierInputs,
)
from jax_cudnn_fmha._ops import partitioning
from jax_cudnn_fmha._ops.batching import flatten, with_mapped_axis
from jax_cudnn_fmha._ops.defining import define
from jax_cudnn_fmha._ops.manual_axes import vary_together


def examine_array(mask: Array) -> MaskBlocks:
    """The block mask and the bits of a boolean array [..., N, T, S]."""
    return _bind(Config(1.0), (mask.shape[-2], mask.shape[-1]), MaskSource(mask))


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
    reads, places = inputs_read(mask_mod), (*[BATCH] * (len(shape) - 3), HEAD, ROW, KEY)
    *batch, n, t, s = (x if i in reads else min(x, 1) for x, i in zip(shape, places, strict=True))
    examples, heads, captures, copies = modifier_inputs((*batch, n, t, s), captures)
    if query_sharding is not None:
        examples, copies = (_split(x, query_sharding, slice(-3)) for x in (examples, copies))
        heads = _split(heads, query_sharding, slice(-2, -1))
    source = MaskSource(mask_mod=ModifierInputs(examples, heads, captures, copies))
    # Flash's kernels examine the mask for every implementation but "xla".
    config = Config(
        1.0, mask_mod=mask_mod, implementation="xla" if implementation == "xla" else None
    )
    return _bind(config, (t, s), *vary_together(source)).kinds


def _bind(config: Config, size: Pair, source: MaskSource) -> MaskBlocks:
    arrays, tree = jax.tree.flatten(source)
    return MaskBlocks(*_PRIMITIVE.bind(*arrays, config=config, size=size, tree=tree))


def _result_types(size: Pair, source: Any) -> MaskBlocks:
    model, (rows, columns) = jax.tree.leaves(source)[0], block_counts(size)
    shape, spec = (source.along_heads(of) for of in (lambda x: x.shape, lambda x: x.sharding.spec))
    sharding = model.sharding.update(spec=PartitionSpec(*spec))

    def typed(dtype: Any, *blocks: int) -> Any:
        return model.update(
            shape=(*shape, *blocks), dtype=np.dtype(dtype), weak_type=False, sharding=sharding
        )

    kinds = typed(np.int8, rows, columns)
    if source.mask is None:
        return MaskBlocks(kinds)
    return MaskBlocks(
        kinds,
        typed(np.uint32, rows, columns, MASK_BLOCK_WORDS),
        typed(np.uint32, columns, rows, MASK_BLOCK_WORDS),
    )


def _abstract_eval(
    *avals: ShapedArray, config: Config, size: Pair, tree: PyTreeDef
) -> list[ShapedArray]:
    return jax.tree.leaves(_result_types(size, tree.unflatten(avals)))


def _batch(
    arrays: Sequence[Array],
    mapped_axes: Sequence[int | None],
    *,
    config: Config,
    size: Pair,
    tree: PyTreeDef,
) -> tuple[Sequence[Array], list[int]]:
    (source,) = with_mapped_axis(config, [tree.unflatten(arrays)], [tree.unflatten(mapped_axes)])
    results = jax.tree.leaves(_bind(config, size, source))
    return results, [0] * len(results)


def _jvp(primals: Sequence[Array], _: Any, **params: Any) -> tuple[Any, Any]:
    results = _PRIMITIVE.bind(*primals, **params)
    return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def _run(platform: str, config: Config, size: Pair, source: MaskSource) -> MaskBlocks:
    """Examines one device's shard of a mask."""
    *batch, heads = source.along_heads(lambda x: x.shape)
    block_mask = _dispatch.examine(platform, config, flatten(source, tuple(batch)), size)

    def restored(array: Array) -> Array:
        array = jax.numpy.broadcast_to(array, (math.prod(batch), heads, *array.shape[2:]))
        return array.reshape(*batch, *array.shape[1:])

    return jax.tree.map(restored, block_mask)


def _lower(
    platform: str,
    context: mlir.LoweringRuleContext,
    *values: Any,
    config: Config,
    size: Pair,
    tree: PyTreeDef,
) -> Any:
    source = tree.unflatten(context.avals_in)
    call = partitioning.Pass(
        functools.partial(_run, platform, config, size),
        (source,),
        _result_types(size, source),
        platform,
        f"examine {config} {size} {tree}",
    )
    return partitioning.lower(context, call, functools.partial(_bind, config, size), values)


_PRIMITIVE = define(
    "fmha_examine", ("config", "size", "tree"), _jvp, _abstract_eval, _batch, _lower
)
