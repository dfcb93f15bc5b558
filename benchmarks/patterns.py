"""Masks that are no bands, each as a `mask_mod` and, written independently, as an array."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_fmha import mask_mods

_VIDEO = 4, 8, 4


class Pattern(NamedTuple):
    summary: str
    # From the batch and the tokens: run-time data, [B, T].
    ids: Callable[[int, int], Array]
    # From those ids: [B, T, S], and the predicate.
    array: Callable[[Array], Array]
    mask_mod: Callable[[Array], Any] | None = None


def _parts(count: int, function: Callable[[Array], Array]) -> Callable[[int, int], Array]:
    """Ids as a function of which of so many equal parts of the row a token lies in."""
    return lambda b, t: jnp.tile(function(jnp.arange(t) * count // t)[None], (b, 1))


def _causal(ids: Array) -> Array:
    return jnp.tri(ids.shape[1], dtype=bool)[None]


def _same(ids: Array) -> Array:
    return ids[:, :, None] == ids[:, None, :]


def _nearest_tiles(tiles: Array) -> Array:
    """In NumPy, since on a GPU XLA loses an `abs` among these comparisons."""
    places = np.stack(np.unravel_index(np.arange(np.prod(_VIDEO)), _VIDEO), axis=-1)
    centres = np.clip(places, 1, np.subtract(_VIDEO, 2)[None])
    is_near = jnp.asarray((abs(centres[:, None] - places) <= 1).all(axis=-1))
    return is_near[tiles[:, :, None], tiles[:, None, :]]


PATTERNS = {
    "shared-prefix": Pattern(
        "a prompt of 1024 tokens and 8 answers of 896",
        _parts(64, lambda part: jnp.maximum(part - 1, 0) // 7),
        lambda ids: _causal(ids) & (_same(ids) | (ids == 0)[:, None, :]),
        mask_mods.shared_prefix,
    ),
    "image-spans": Pattern(
        "causal, with 4 images of 256 tokens",
        _parts(32, lambda part: jnp.where(part % 8 == 1, part, 0)),
        lambda ids: _causal(ids) | (_same(ids) & (ids > 0)[:, None, :]),
        mask_mods.bidirectional_spans,
    ),
    "video": Pattern(
        "the nearest 3 x 3 x 3 of 4 x 8 x 4 tiles",
        _parts(128, lambda part: part),
        _nearest_tiles,
        lambda ids: mask_mods.sliding_tile(_VIDEO, 3, ids.shape[1] // 128),
    ),
    "random": Pattern(
        "70% kept at random",
        _parts(1, lambda part: part),
        lambda ids: jax.random.bernoulli(jax.random.key(0), 0.7, (*ids.shape, ids.shape[1])),
    ),
}
