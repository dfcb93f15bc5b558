"""Traces a `mask_mod` for a call's sizes, and has its cells examined."""

import functools
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jax_cudnn_fmha._api.arrays import grid_indices
from jax_cudnn_fmha._core.modifiers.grid import inputs_read
from jax_cudnn_fmha._core.modifiers.tracing import Traced, trace_mask_mod
from jax_cudnn_fmha._core.problem import (
    BATCH,
    HEAD,
    KEY,
    ROW,
    Implementation,
    MaskSource,
    Modifier,
)
from jax_cudnn_fmha._ops.examination import examine_mask_mod


def trace_for(function: Any, shape: tuple[int, ...]) -> Traced:
    """The shape is [..., N, T, S]. Those of `mask_mods` know which shapes their arrays fit."""
    getattr(function, "check_shape", lambda _: None)(shape)
    return trace_mask_mod(function)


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
    """Only along the axes of [..., N, T, S] that it reads."""
    reads, places = inputs_read(mask_mod), (*[BATCH] * (len(shape) - 3), HEAD, ROW, KEY)
    *batch, n, t, s = (x if i in reads else min(x, 1) for x, i in zip(shape, places, strict=True))
    examples, heads, copies = grid_indices(tuple(batch), n)
    if query_sharding is not None:
        examples, copies = (_split(x, query_sharding, slice(-3)) for x in (examples, copies))
        heads = _split(heads, query_sharding, slice(-2, -1))
    source = MaskSource(None, examples, heads, tuple(x[None] for x in captures), copies)
    return examine_mask_mod(mask_mod, source, (t, s), implementation)
