"""Removes a selection's repeated entries, for the consumers that would count them twice."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.problem import Selection

# Up to so many entries, comparing all pairs in one fused kernel is quicker than sorting them.
_MOST_COMPARED = 64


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


def distinct(selection: Selection) -> Selection:
    """The same choice, with -1 for each entry that an earlier one of its query and group equals."""
    entries = selection.indices
    return selection._replace(indices=jnp.where(_repeats(entries), -1, entries))
