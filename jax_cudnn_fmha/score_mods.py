"""Ready-made functions for `score_mod`."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_fmha._core.symbolic import require_static

__all__ = ["alibi", "alibi_slopes", "prefix_lm", "t5_relative_bias"]

ScoreMod = Callable[[Array, Array, Array, Array, Array], Array]


def _array(name: str, value: ArrayLike, ranks: tuple[int, ...], shape: str) -> Array:
    # Numbers and `alibi_slopes` are usual here, and JAX's guard allows only an explicit transfer.
    is_on_host = isinstance(value, int | float | np.ndarray | np.generic)
    array: Array = jax.device_put(value) if is_on_host else jnp.asarray(value)
    require_static(name, array.shape)
    if array.ndim not in ranks or array.size == 0:
        raise ValueError(f"{name} must have shape {shape}; got {array.shape}.")
    return array


def alibi_slopes(heads: int) -> np.ndarray:
    """The slopes of Press et al. (2021), also for a number of heads that is no power of two."""
    require_static("heads", (heads,))
    if heads < 1:
        raise ValueError(f"heads must be at least 1; got {heads}.")
    power = 2 ** int(math.log2(heads))
    exponents = np.concatenate([np.arange(power) + 1, np.arange(heads - power) + 0.5])
    return np.exp2(-8 * exponents / power).astype(np.float32)


def alibi(slopes: ArrayLike, *, query_offset: ArrayLike = 0) -> ScoreMod:
    """Subtracts `slopes[head] * |q_index + query_offset - kv_index|`.

    `slopes` is `[N]`, for instance `alibi_slopes(N)`. `query_offset`, a scalar or `[B]`, is the
    position of the first query among the keys, as when decoding from a cache.
    """
    per_head = _array("slopes", slopes, (1,), "[N]")
    distance = _distance(query_offset)

    def score_mod(score: Array, batch: Array, head: Array, q: Array, kv: Array) -> Array:
        slope = _entry(per_head, head).astype(score.dtype)
        return score - slope * jnp.abs(distance(batch, q, kv).astype(score.dtype))

    return score_mod


def prefix_lm(prefix_lengths: ArrayLike) -> ScoreMod:
    """Every query sees the prefix, and after it the keys up to its own. Leave `is_causal` off.

    `prefix_lengths` is a scalar or `[B]`.
    """
    lengths = _array("prefix_lengths", prefix_lengths, (0, 1), "[] or [B]")

    def score_mod(score: Array, batch: Array, head: Array, q: Array, kv: Array) -> Array:
        length = lengths[batch] if lengths.ndim else lengths
        return jnp.where(kv <= jnp.maximum(q, length.astype(q.dtype) - 1), score, -jnp.inf)

    return score_mod


def t5_relative_bias(
    table: ArrayLike,
    *,
    bidirectional: bool = True,
    max_distance: int = 128,
    query_offset: ArrayLike = 0,
) -> ScoreMod:
    """Adds `table[bucket, head]`, with T5's buckets of `kv_index - q_index - query_offset`.

    `table` is `[buckets, N]`, and gets a gradient. T5 does not scale its scores: pass `scale=1`.
    """
    by_bucket = _array("table", table, (2,), "[buckets, N]")
    by_distance = _t5_by_distance(by_bucket, bidirectional, max_distance)
    distance = _distance(query_offset)

    def score_mod(score: Array, batch: Array, head: Array, q: Array, kv: Array) -> Array:
        row = distance(batch, q, kv) + max_distance
        # Far keys share an entry. Keeping them out of the gather makes its gradient a plain sum.
        near = by_distance.at[row, head].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        far = jnp.where(row < 0, _entry(by_distance[0], head), _entry(by_distance[-1], head))
        return score + jnp.where((row < 0) | (row > 2 * max_distance), far, near).astype(
            score.dtype
        )

    return score_mod


def _entry(per_head: Array, head: Array) -> Array:
    """A head's entry, or NaN if there are too few. Indexing would silently repeat the last."""
    return per_head.at[head].get(mode="fill", fill_value=jnp.nan)


def _distance(query_offset: ArrayLike) -> Callable[[Array, Array, Array], Array]:
    if isinstance(query_offset, int) and query_offset == 0:
        return lambda _, q, kv: kv - q
    offsets = _array("query_offset", query_offset, (0, 1), "[] or [B]").astype(jnp.int32)
    return lambda batch, q, kv: kv - q - (offsets[batch] if offsets.ndim else offsets)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _t5_by_distance(table: Array, bidirectional: bool, max_distance: int) -> Array:
    """The table's row for each distance, by a sum: a gather's gradient has no fixed order."""
    buckets = _t5_buckets(len(table), bidirectional, max_distance)
    is_own = (buckets[:, None] == np.arange(len(table)))[..., None]
    wide = table.astype(jnp.promote_types(table.dtype, jnp.float32))
    return jnp.where(is_own, wide[None], 0).sum(axis=1)


def _t5_buckets(buckets: int, bidirectional: bool, max_distance: int) -> np.ndarray:
    """T5's bucket for each distance from -max_distance to max_distance."""
    distance = np.arange(-max_distance, max_distance + 1)
    count = buckets // 2 if bidirectional else buckets
    exact = count // 2
    if not 0 < exact < max_distance:
        raise ValueError(
            f"table needs at least {4 if bidirectional else 2} buckets, and max_distance must "
            f"exceed the {exact} exact ones; got {buckets} buckets and {max_distance}."
        )
    size = np.abs(distance) if bidirectional else np.maximum(-distance, 0)
    growth = np.log(np.maximum(size, 1) / exact) / math.log(max_distance / exact)
    # The small term keeps a distance that lies exactly on a border from rounding down.
    wide = np.minimum(exact + (growth * (count - exact) + 1e-9).astype(int), count - 1)
    return np.where(size < exact, size, wide) + (count * (distance > 0) if bidirectional else 0)
