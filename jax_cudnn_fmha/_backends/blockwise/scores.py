"""From a tile's QK GEMM to its logits, and which probabilities dropout keeps."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.blockwise.blocks import Block
from jax_cudnn_fmha._backends.blockwise.chosen import ChosenKeys
from jax_cudnn_fmha._backends.blockwise.tiles import Keys
from jax_cudnn_fmha._core.dropout import with_dropout_keys
from jax_cudnn_fmha._core.jaxprs import function_for
from jax_cudnn_fmha._core.kv_cache import KvCache, Tokens
from jax_cudnn_fmha._core.modifiers.derivatives import guarded, guarded_where
from jax_cudnn_fmha._core.modifiers.grid import kept_by, over_grid
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._core.visibility import reach, visible, zero_tokens


def _kept_by_masks(config: Config, operands: Operands, rows: Block, keys: Keys) -> Array | None:
    keep = None if operands.mask is None else keys.read_scores(operands.mask, rows)
    if config.mask_mod is None or operands.mask_mod is None:
        return keep
    by_rule = kept_by(config.mask_mod, operands.mask_mod, rows.positions, keys.positions)
    return by_rule if keep is None else keep & by_rule


def _kept(config: Config, operands: Operands, rows: Block, keys: Keys) -> Array:
    """True for the tile's scores that nothing hides, apart from a bias or a score_mod."""
    keep = visible(config, operands, rows.positions, keys.positions)
    keep &= lax.broadcast_to_rank(keys.fresh, 4)
    if (by_masks := _kept_by_masks(config, operands, rows, keys)) is not None:
        keep &= by_masks
    if ids := operands.segment_ids:
        key_ids = keys.read_scores(ids.key[:, None, None], rows)
        keep &= (rows.read(ids.query, 1)[:, None, :, None] == key_ids) & (key_ids >= 0)
    return keep


def read_keys(config: Config, cache: KvCache, rows: Block, keys: Keys) -> Tokens:
    """A tile's keys and values, with zeros for padding and for keys hidden from all its rows."""
    if isinstance(keys, ChosenKeys):
        return keys.read_tokens(cache, _kept(config, cache.operands, rows, keys))
    operands, positions = cache.operands, keys.positions[None]
    wanted = []
    if (keep := _kept_by_masks(config, operands, rows, keys)) is not None:
        if operands.paging:
            # A modifier gives anything for the rows of padding, whose positions are made up.
            keep &= visible(config, operands, rows.positions, keys.positions)
        wanted.append(keep.any(axis=(1, 2)))
    if operands.paging:
        first, *_, end = (edge[:, None] for edge in reach(config, operands))
        wanted.append((first <= positions) & (positions < end))
    elif lengths := operands.lengths:
        wanted.append(positions < lengths.key[:, None])
    if ids := operands.segment_ids:
        wanted.append(keys.read(ids.key, 1) >= 0)
    return jax.tree.map(
        lambda x: functools.reduce(zero_tokens, wanted, x), cache.read(keys.positions)
    )


def times_scale(config: Config, operands: Operands, tile: Array) -> Array:
    tile *= config.scale
    return tile if operands.scale is None else tile * operands.scale[..., None, None]


def modified(config: Config, operands: Operands, scores: Array, rows: Block, keys: Keys) -> Array:
    if config.soft_cap is not None:
        scores = config.soft_cap * jnp.tanh(scores / config.soft_cap)
    if config.score_mod is None or operands.score_mod is None:
        return scores
    jaxpr = config.score_mod.jaxpr
    function = (guarded if config.capture_grads else function_for)(jaxpr, jaxpr.outvars[0])
    return over_grid(function, operands.score_mod, scores, rows.positions, keys.positions)


def masked(config: Config, operands: Operands, scores: Array, rows: Block, keys: Keys) -> Array:
    if operands.bias is not None:
        scores += keys.read_scores(operands.bias, rows, operands.bias_sharing).astype(scores.dtype)
    # A score of -inf counts as hidden, since its tangent may be anything.
    keep = _kept(config, operands, rows, keys) & (scores != -jnp.inf)
    # An infinite score makes its row NaN anyway. Saying so here keeps the compiler from fusing the
    # scale into the subtraction of the row max, where an unrounded score could far exceed it.
    return jnp.where(keep, jnp.where(scores == jnp.inf, jnp.nan, scores), -jnp.inf)


def logits(config: Config, operands: Operands, tile: Array, rows: Block, keys: Keys) -> Array:
    scores = modified(config, operands, times_scale(config, operands, tile), rows, keys)
    return masked(config, operands, scores, rows, keys)


def shielded(
    config: Config, operands: Operands, scores: Array, rows: Block, keys: Keys, live: Array
) -> Array:
    """`masked` of `modified`, in which NaN at a hidden position reaches no derivative at all."""
    plain = config.replace(capture_grads=())
    logits = masked(config, operands, modified(plain, operands, scores, rows, keys), rows, keys)
    if config.score_mod and operands.score_mod:
        is_kept = live & (logits != -jnp.inf)
        scores = jnp.where(is_kept, scores, lax.stop_gradient(scores))
        scores = modified(config.replace(score_mod=None), operands, scores, rows, keys)
        function = guarded_where(config.score_mod.jaxpr)
        scores = over_grid(
            function, operands.score_mod, (scores, is_kept), rows.positions, keys.positions
        )
        logits = masked(config, operands, scores, rows, keys)
    return jnp.where(live, logits, -jnp.inf)


def survivors(config: Config, operands: Operands, rows: Block, keys: Keys) -> Array | bool:
    """True for the probabilities that dropout keeps."""
    if operands.dropout_mask is not None:
        return keys.read_scores(operands.dropout_mask, rows)
    if operands.dropout_seed is None:
        return True
    # When this backend is cuDNN's run-time fallback, it gets the seed without the Philox keys.
    drawn = with_dropout_keys(operands).dropout
    assert drawn and drawn.keys is not None
    queries = rows.positions if drawn.positions is None else rows.read(drawn.positions[0], 0)
    return keys.drawn(drawn.keys, config.dropout_rate, queries)


def dropout(
    config: Config, operands: Operands, rows: Block, keys: Keys
) -> Callable[[Array], Array]:
    keep = survivors(config, operands, rows, keys)
    return lambda tile: (
        tile if keep is True else jnp.where(keep, tile / (1 - config.dropout_rate), 0)
    )
