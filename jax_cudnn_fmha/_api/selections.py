"""The keys that each query chooses: the public type, and its way into a call."""

import dataclasses
import functools
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_cudnn_fmha._api.arrays import broadcasts, checked_array, clamped
from jax_cudnn_fmha._api.options import static_integers
from jax_cudnn_fmha._core.problem import UNBOUNDED, Config, Operands, Selection
from jax_cudnn_fmha._core.token_lists import SMALLEST_BLOCK, chunk_tokens, token_lists

# Up to so many entries, comparing all pairs in one fused kernel is quicker than sorting them.
_MOST_COMPARED = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class KeySelection:
    """What `key_selection` returns: a pytree to pass as `mask=`.

    Attributes:
      indices: integers `[..., T, G, count]`, as they were given.
      block_size: how many keys an entry names.
    """

    indices: Array
    block_size: int = dataclasses.field(default=1, metadata={"static": True})

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a KeySelection is not an array. Only dot_product_attention takes one, as mask=."
        )


def key_selection(
    indices: ArrayLike | jax.ShapeDtypeStruct, *, block_size: int = 1
) -> KeySelection:
    """Names the blocks of keys that each query attends to. Pass the result as `mask=`.

    It means exactly the boolean mask that it spells, and combines with all other options by AND.

    Args:
      indices: integers `[..., T, G, count]`, which are run-time data. G divides N, and query head h
        follows group `h // (N // G)`. The batch dimensions may broadcast. Entry e names the keys
        from `e * block_size` up to the next block. A negative entry, or one past the last key,
        names none. Order does not matter, and a repeated entry counts once.
      block_size: the keys of a block. The last block may be shorter.
    """
    (size,) = static_integers("block_size", block_size, "an int", least=1, counts=(1,))
    if isinstance(indices, list | tuple) and not jax.tree.leaves(indices):
        indices = np.asarray(indices, np.int32)  # NumPy takes empty lists for floats.
    # `explain` takes shapes for arrays. The call that it traces checks their dtype.
    is_abstract = isinstance(indices, jax.ShapeDtypeStruct)
    array: Any = indices if is_abstract else checked_array("indices", indices, jnp.integer)
    if array.ndim < 3:
        advice = " If all heads choose alike, pass indices[..., None, :]." * (array.ndim == 2)
        raise ValueError(f"indices must have shape [..., T, G, count]; got {array.shape}.{advice}")
    return KeySelection(array, size)


def _repeats(entries: Array) -> Array:
    """True for each entry that equals an earlier one along the last axis."""
    count, last = entries.shape[-1], entries.ndim - 1
    if count <= _MOST_COMPARED:
        is_earlier = lax.broadcast_to_rank(jnp.tri(count, k=-1, dtype=bool), last + 2)
        return ((entries[..., None] == entries[..., None, :]) & is_earlier).any(axis=-1)
    places = lax.broadcasted_iota(
        jnp.int32, entries.shape, last, out_sharding=jax.typeof(entries).sharding
    )
    ordered, places = lax.sort((entries, places), is_stable=True)
    follows_equal = jnp.pad(ordered[..., 1:] == ordered[..., :-1], [(0, 0)] * last + [(1, 0)])
    # Sorting by place takes each flag back to its entry.
    return lax.sort(2 * places + follows_equal.astype(jnp.int32), is_stable=False) & 1 == 1


@functools.partial(jax.jit, static_argnums=(1, 2))
def _canonical(indices: Array, batch: tuple[int, ...], blocks: int) -> Array:
    """The indices as `Selection` promises them, with at least one entry for each query."""
    *_, t, groups, count = indices.shape
    if count == 0:
        return jnp.full((*batch, t, groups, 1), -1, jnp.int32)
    if (sharding := jax.typeof(indices).sharding).spec[-1]:
        whole = sharding.update(spec=PartitionSpec(*sharding.spec[:-1]))
        indices = jax.sharding.reshard(indices, whole)
    entries = clamped(indices, blocks)
    entries = jnp.where((indices >= 0) & (entries < blocks), entries, -1)
    entries = jnp.where(_repeats(entries), -1, entries)
    entries = entries.reshape(entries.shape[-len(batch) - 3 :])
    return jnp.broadcast_to(entries, (*batch, t, groups, count))


def with_selection(operands: Operands, given: KeySelection) -> Operands:
    """Checks the selection against the call's sizes, and adds it to the operands."""
    # A pytree can be rebuilt around any leaf, so its own checks are run again.
    given = key_selection(given.indices, block_size=given.block_size)
    (*own, rows, groups, _), (*batch, n, t, s) = given.indices.shape, operands.scores_shape
    if rows != t or not broadcasts(tuple(own), tuple(batch)):
        raise ValueError(
            f"a selection's indices must have shape [..., T, G, count], with [..., T] = "
            f"{(*batch, t)} as in the query; got {given.indices.shape}."
        )
    if groups == 0 or n % groups:
        raise ValueError(
            f"a selection's groups must divide the query heads; got G = {groups} in indices of "
            f"shape {given.indices.shape}, and N = {n}."
        )
    size = min(given.block_size, max(s, UNBOUNDED))
    indices = _canonical(given.indices, tuple(batch), math.ceil(s / size))
    return operands._replace(selection=Selection(indices, size))


def _lists(operands: Operands, selection: Selection) -> Array:
    """`token_lists`, under Auto mesh axes. Under Explicit ones, JAX 0.10 refuses its reshape."""
    sharding = jax.typeof(selection.indices).sharding
    if not any(sharding.spec):
        return token_lists(operands)

    def of_indices(indices: Array) -> Array:
        return token_lists(operands._replace(selection=selection._replace(indices=indices)))

    *batch, _, groups, _ = sharding.spec
    split, axes = sharding.update(spec=PartitionSpec(*batch, groups)), sharding.mesh.explicit_axes
    return jax.sharding.auto_axes(of_indices, axes=axes, out_sharding=split)(selection.indices)


def with_token_lists(config: Config, operands: Operands) -> Operands:
    """Adds the lists that flash may read. Call it under jit, which drops that work if unused."""
    selection = operands.selection
    if selection is None or selection.block_size < SMALLEST_BLOCK or 0 in operands.scores_shape:
        return operands
    splits_queries = any(
        jax.typeof(x).sharding.spec[-3] for x in (operands.query, selection.indices)
    )
    if config.implementation not in (None, "flash") or splits_queries or not chunk_tokens(operands):
        return operands
    return operands._replace(selection=selection._replace(lists=_lists(operands, selection)))
