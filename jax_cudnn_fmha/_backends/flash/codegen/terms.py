"""The parts of a modifier that XLA computes ahead, with any operation at all.

A term is linear in the length: it varies with the query, with the key, with their distance, or with
none. It lies in memory as [B or 1, N or 1, tokens, *shape].
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.codegen import scalars
from jax_cudnn_fmha._core.block_mask import Pair
from jax_cudnn_fmha._core.modifiers.grid import over_grid, varying_axes
from jax_cudnn_fmha._core.problem import ModifierInputs
from jax_cudnn_fmha._core.visibility import indices
from jax_cudnn_fmha._runtime.launches import Pointer

Side = Literal["query", "key", "distance"] | None


class Term(NamedTuple):
    # Computes the term from all of the modifier's inputs.
    function: Callable[..., Array]
    reads: frozenset[int]
    side: Side
    # The entries that each token has.
    entries: int


def origin(side: Side, reach: Pair) -> int:
    """Which of a term's tokens has the index 0."""
    return reach[0] - 1 if side == "distance" else 0


def computed(term: Term, inputs: ModifierInputs, size: Pair, reach: Pair) -> Array:
    """A term's array [B or 1, N or 1, entries]. From `size` to `reach`, the last token repeats."""
    rows, keys = (jnp.minimum(indices(x), last - 1) for x, last in zip(reach, size, strict=True))
    varies = varying_axes(term.reads, inputs)
    if term.side == "distance":
        keys = jnp.clip(
            indices(sum(reach) - 1) - origin(term.side, reach), 1 - size[0], size[1] - 1
        )
        varies[2:] = False, True
    array = over_grid(term.function, inputs, None, rows, keys, varies)
    return array.reshape(*array.shape[:2], -1).astype(scalars.held_as(array.dtype))


def _members(data: Pointer | None, b: int, n: int, entries: int) -> dict[str, Any]:
    return {"data": data, "batch_stride": n * entries * (b > 1), "head_stride": entries * (n > 1)}


def arguments(name: str, buffers: Mapping[str, Any], starts: Sequence[int] = ()) -> list[Any]:
    """The members of each Term from the buffers `name[i]`, or one null Term: C++ needs one."""
    own = {key: x for key, x in buffers.items() if key.startswith(f"{name}[")}
    given = [
        _members(Pointer(key, start * x.dtype.itemsize), *x.shape)
        for (key, x), start in zip(own.items(), starts or [0] * len(own), strict=True)
    ]
    return given or [_members(None, 0, 0, 0)]
