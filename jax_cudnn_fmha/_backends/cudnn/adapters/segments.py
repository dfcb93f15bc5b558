"""Adapters for segment ids."""

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.cudnn.adapters.branches import Branch, branching
from jax_cudnn_fmha._backends.cudnn.adapters.varlen import (
    Runs,
    find_runs,
    packed_branches,
    previous,
    slot_counts,
    without_empty_rows,
)
from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands, Varlen
from jax_cudnn_fmha._backends.shared.rewriting import rewriting
from jax_cudnn_fmha._core.problem import Backend
from jax_cudnn_fmha._core.visibility import indices, lengths, same_segment, zero_tokens

SMALL_MASK_BYTES = 2**28


@rewriting
def segments_as_mask(config: Config, operands: Operands) -> tuple[Config, Operands]:
    assert operands.segment_ids
    q_ids, kv_ids = operands.segment_ids
    mask = same_segment(q_ids, kv_ids)
    return config, operands._replace(
        query=zero_tokens(operands.query, q_ids >= 0),
        key=zero_tokens(operands.key, kv_ids >= 0),
        value=zero_tokens(operands.value, kv_ids >= 0),
        mask=mask if operands.mask is None else mask & operands.mask,
        segment_ids=None,
    )


def _runs(ids: Array, length: Array, slots: int) -> tuple[Runs, Array, Array]:
    """The runs of equal ids, with the example and the id of each."""
    real = (ids >= 0) & (indices(ids.shape[1])[None] < length[:, None])
    runs = find_runs(real, ids == previous(ids), slots)
    return runs, runs.starts // ids.shape[1], ids.reshape(-1).at[runs.starts].get(mode="clip")


def _aligned(config: Config, operands: Operands, varlen: Varlen, example: Array) -> Array:
    """Whether a band counted from each segment's corner is the band counted from the row's."""
    _, t, s, *_ = operands.sizes
    gap = varlen.kv_starts % s - varlen.q_starts % t
    if not config.bottom_right:
        return gap == 0
    q_lengths, kv_lengths = lengths(operands)
    return gap + varlen.kv_lengths - varlen.q_lengths == (kv_lengths - q_lengths)[example]


def _varlen(config: Config, operands: Operands) -> tuple[Varlen, Array, Array]:
    """Pairs each run of queries with the run of keys that has its id."""
    assert operands.segment_ids
    _, slots = slot_counts(operands)
    q_lengths, kv_lengths = lengths(operands)
    queries, example, q_id = _runs(operands.segment_ids.query, q_lengths, slots)
    keys, kv_example, kv_id = _runs(operands.segment_ids.key, kv_lengths, slots)
    pairs = (example[:, None] == kv_example[None]) & (q_id[:, None] == kv_id[None])
    pairs &= (queries.lengths[:, None] > 0) & (keys.lengths[None] > 0)

    partners, partner = pairs.sum(axis=1), jnp.where(pairs, indices(slots), 0).max(axis=1)
    paired = partners > 0
    # With partners in rising order, no run of keys can have two.
    latest = lax.cummax(jnp.where(paired, partner, -1))
    exact = (partners == 1) & (partner > jnp.pad(latest[:-1], (1, 0), constant_values=-1))
    key_ends = jnp.where(latest < 0, 0, (keys.starts + keys.lengths)[latest])
    varlen = Varlen(
        queries.starts,
        jnp.where(paired, queries.lengths, 0),
        jnp.where(paired, keys.starts[partner], key_ends),
        jnp.where(paired, keys.lengths[partner], 0),
    )
    if config.left is not None or config.right is not None:
        exact &= _aligned(config, operands, varlen, example)
    exact = (exact | ~paired).all() & (keys.total <= slots)
    return without_empty_rows(config, varlen), queries.total, exact


def _mask_is_affordable(operands: Operands) -> bool:
    """XLA reserves memory for the rare branch too, so the mask must fit varlen's workspace."""
    b, t, s, n, _, d, _ = operands.sizes
    return 2 * b * t * s <= min(max(SMALL_MASK_BYTES, 8 * b * t * n * d), 2**31)


def segments_as_varlen(inner: Backend) -> Backend:
    """Runs segment ids as varlen. Ids that do not fit become a mask, or take the fallback."""

    def branches(config: Config, operands: Operands) -> list[Branch]:
        assert config.fallback is not None
        slow = segments_as_mask(inner) if _mask_is_affordable(operands) else config.fallback
        otherwise = Branch(True, slow, config, operands)
        return [*packed_branches(inner, config, operands, *_varlen(config, operands)), otherwise]

    return branching(branches)
