"""The softmax weights of a selection's entries, from each row's gathered keys."""

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.blockwise import scores, tiles
from jax_cudnn_fmha._backends.blockwise.blocks import Block
from jax_cudnn_fmha._backends.blockwise.chosen import ChosenKeys
from jax_cudnn_fmha._backends.blockwise.gemms import Gemms, swapped
from jax_cudnn_fmha._backends.shared.large_logits import is_coarse
from jax_cudnn_fmha._core.kv_cache import KvCache, scaled
from jax_cudnn_fmha._core.problem import Config, Normaliser, Operands
from jax_cudnn_fmha._core.token_lists import selection_of


def _probabilities(logits: Array, given: Normaliser, sinks: Array | None) -> Array:
    """Normalises rows of very large logits anew, since each kernel rounds those its own way."""
    row_max = logits.max(axis=-1)
    total = jnp.exp(logits - row_max[..., None]).sum(axis=-1)
    total += 0 if sinks is None else jnp.exp(sinks[..., None] - row_max)
    own = Normaliser(jnp.log(total), row_max)
    lse, offset = (jnp.where(is_coarse(given), *x)[..., None] for x in zip(own, given, strict=True))
    return jnp.where(logits == -jnp.inf, 0, jnp.exp(logits - offset - lse))


def weigh(platform: str, config: Config, operands: Operands, normaliser: Normaliser) -> Array:
    selection, (b, _, _, n, *_) = selection_of(operands), operands.sizes
    gemms, cache = Gemms(platform, config, operands), KvCache.of(operands, config.kv_order)

    def of_rows(rows: Block, weights: Array) -> Array:
        keys, query = ChosenKeys.of(operands, rows), swapped(rows.read(operands.query, 1))
        key, _, key_scale, _ = scores.read_keys(config, cache, rows, keys)
        tile = scaled(gemms.tile(query, swapped(key)), key_scale)
        logits = scores.logits(config, operands, tile, rows, keys)
        given = Normaliser(*(rows.read(x, 2) for x in normaliser))
        shape = b, selection.groups, n // selection.groups, rows.positions.size, selection.count, -1
        sums = _probabilities(logits, given, operands.sinks).reshape(shape).sum(axis=(2, 5))
        return rows.write(weights, swapped(sums), 1)

    tiling = tiles.choose_tiling(platform, config, operands)
    blank = jnp.zeros(selection.indices.shape, jnp.float32)
    return tiles.for_row_blocks(operands, tiling, of_rows, blank)
