"""The keys that each query chooses: the public type, and its way into a call."""

import dataclasses
import functools
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_cudnn_fmha._api.arrays import broadcasts, checked_array, clamped
from jax_cudnn_fmha._api.options import static_integers
from jax_cudnn_fmha._core.problem import UNBOUNDED, Config, Operands, Selection
from jax_cudnn_fmha._core.token_lists import SMALLEST_BLOCK, chunk_tokens, token_lists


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
        raise TypeError("a KeySelection is not an array. Pass it to an attention call as mask=.")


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
    entries = entries.reshape(entries.shape[-len(batch) - 3 :])
    return jnp.broadcast_to(entries, (*batch, t, groups, count))


def with_selection(operands: Operands, given: KeySelection, shards: int = 1) -> Operands:
    """Checks the selection and adds it. Entries count in a sequence of `shards` arrays of keys."""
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
    size = min(given.block_size, max(shards * s, UNBOUNDED))
    indices = _canonical(given.indices, tuple(batch), math.ceil(shards * s / size))
    return operands._replace(selection=Selection(indices, size))


def _given_shape(mask: Any, where: str, advice: str = "") -> tuple[int, ...]:
    """The shape of the caller's indices, in a call whose `mask` can only be a selection."""
    if not isinstance(mask, KeySelection):
        got = None if mask is None else type(mask).__name__
        raise TypeError(f"{where}, mask must be a KeySelection; got {got}.{advice}")
    return key_selection(mask.indices).indices.shape


def weight_count(mask: Any) -> int:
    return _given_shape(mask, "for return_weights", " Each of its entries gets a weight.")[-1]


def check_context_mask(mask: Any) -> None:
    if mask is not None:
        _given_shape(mask, "in context_parallel_attention", " Other masks go in as mask_mod.")


def with_paged_selection(operands: Operands, mask: Any, is_ragged: bool) -> Operands:
    """Adds the `mask` of a paged call, whose entries count within each sequence."""
    if mask is None:
        return operands
    shape = _given_shape(mask, "over pages", " Other masks go in as mask_mod or draft_mask.")
    if is_ragged and shape[:-2] != (operands.sizes.t,):
        raise ValueError(
            "beside ragged queries, a selection's indices must have shape [tokens, G, count], with "
            f"tokens = {operands.sizes.t} as in the query; got {shape}."
        )
    return with_selection(operands, mask)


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
    is_for_flash = config.implementation in (None, "flash") and operands.paging is None
    if not is_for_flash or splits_queries or not chunk_tokens(operands):
        return operands
    return operands._replace(selection=selection._replace(lists=_lists(operands, selection)))
