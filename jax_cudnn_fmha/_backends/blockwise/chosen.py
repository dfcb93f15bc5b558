"""Under a selection, each row of a tile has keys of its own, which are gathered.

Neighbouring heads that share both their keys and their choice form a pack, which gathers once.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.blockwise.blocks import Block
from jax_cudnn_fmha._core.dropout import drawn_mask
from jax_cudnn_fmha._core.kv_cache import KvCache, Tokens
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._core.repeats import distinct
from jax_cudnn_fmha._core.sharing import Sharing
from jax_cudnn_fmha._core.token_lists import packed_heads, selection_of
from jax_cudnn_fmha._core.visibility import indices

# Gathering a key for a pack takes about as long as so many heads take over it in a dense tile.
# The first was measured at head size 64, and the second is estimated from the bytes that move.
_CPU_GATHER_COST, _ACCELERATOR_GATHER_COST = 24, 48
# The gathered keys and values of a tile have at most so many entries, unless one row has more.
_CPU_ENTRIES, _ACCELERATOR_ENTRIES = 2**21, 2**27


def keys_per_row(operands: Operands) -> int:
    selection = selection_of(operands)
    return selection.count * min(selection.block_size, operands.sizes.s)


def pays(platform: str, config: Config, operands: Operands) -> bool:
    """Whether to gather, rather than run dense tiles with the selection as their mask."""
    if operands.paging:
        return True  # The pages that no query chose are not to be read.
    if config.deterministic and platform != "cpu":
        return False  # A GPU scatters the keys' gradients in no fixed order.
    heads = packed_heads(operands)
    cost = _CPU_GATHER_COST if platform == "cpu" else _ACCELERATOR_GATHER_COST
    return keys_per_row(operands) * (heads + cost) < operands.sizes.s * heads


def rows_at_once(platform: str, operands: Operands) -> int:
    """How many queries, of all examples together, may have their keys gathered at a time."""
    *_, n, _, d, e = operands.sizes
    per_row = keys_per_row(operands) * (n // packed_heads(operands) * (d + e) + n)
    return max((_CPU_ENTRIES if platform == "cpu" else _ACCELERATOR_ENTRIES) // per_row, 1)


def tile_rows(platform: str, operands: Operands) -> int:
    return max(rows_at_once(platform, operands) // operands.sizes.b, 1)


def _along(axis: int, values: Array) -> Array:
    return lax.expand_dims(values, [other for other in range(4) if other != axis])


class ChosenKeys(NamedTuple):
    """The keys of a tile, with the methods of a `Block` of keys. Arrays are [B, N, rows, keys]."""

    operands: Operands
    # All lie within the sequence. They are consecutive over each entry's keys that are `fresh`.
    positions: Array
    # False for the keys of a repeated entry or one of -1, and for those past the last key.
    fresh: Array

    @classmethod
    def of(cls, operands: Operands, rows: Block) -> Self:
        selection, (_, _, s, n, *_) = selection_of(operands), operands.sizes
        size = min(selection.block_size, s)
        entries = distinct(selection._replace(indices=rows.read(selection.indices, 1))).indices
        entries = jnp.repeat(entries.swapaxes(1, 2), n // selection.groups, axis=1)[..., None]
        positions = lax.collapse(entries * size + lax.broadcast_to_rank(indices(size), 5), 3)
        return cls(operands, jnp.clip(positions, 0, s - 1), (positions >= 0) & (positions < s))

    def _examples(self, sharing: Sharing | None) -> Array:
        return _along(0, jnp.asarray(sharing.copies) if sharing else indices(len(self.fresh)))

    def _among_scores(self, rows: Block, sharing: Sharing | None) -> tuple[Array, ...]:
        heads = _along(1, indices(self.operands.sizes.n))
        return self._examples(sharing), heads, _along(2, rows.positions), self.positions

    def _among_tokens(self, sharing: Sharing | None) -> tuple[Array, ...]:
        """The example, the position and the key/value head of [B, packs, rows, keys]."""
        (_, _, _, n, k, *_), pack = self.operands.sizes, packed_heads(self.operands)
        heads = _along(1, indices(n // pack) * pack // (n // k))
        return self._examples(sharing), self.positions[:, ::pack], heads

    def read_scores(self, array: Array, rows: Block, sharing: Sharing | None = None) -> Array:
        # Clipping makes an index 0 along an axis of size 1.
        return array.at[self._among_scores(rows, sharing)].get(mode="clip")

    def add_scores(self, array: Array, tile: Array, rows: Block, sharing: Sharing | None) -> Array:
        places = self._among_scores(rows, sharing)
        return array.at[places].add(jnp.where(self.fresh, tile, 0), mode="clip")

    def add_tokens(self, array: Array, tokens: Array, sharing: Sharing | None) -> Array:
        """Adds [B, packs, rows, keys, size] to the gradient of the keys or the values."""
        example, positions, heads = self._among_tokens(sharing)
        positions = jnp.where(
            self.fresh[:, :: packed_heads(self.operands)], positions, array.shape[1]
        )
        return array.at[example, positions, heads].add(tokens, mode="drop")

    def read_tokens(self, cache: KvCache, keep: Array) -> Tokens:
        """Keys and values [B, rows, packs, keys, size], and scales [B, keys, packs, rows].

        A key that no head of its pack keeps is zero, since it may be padding.
        """
        b, _, *tile = keep.shape
        is_read = keep.reshape(b, -1, packed_heads(self.operands), *tile).any(axis=2)[..., None]
        found = cache.at_heads(*self._among_tokens(None)[1:])
        key, value, *scales = jax.tree.map(lambda x: jnp.where(is_read, x, 0), found)
        scales = jax.tree.map(lambda x: jnp.moveaxis(x[..., 0], 3, 1), scales)
        return Tokens(key.swapaxes(1, 2), value.swapaxes(1, 2), *scales)

    def drawn(self, philox_keys: Array, rate: float, queries: Array) -> Array:
        """The dropout mask, which is drawn for one run of consecutive keys at a time."""

        def of_run(key: Array, query: Array, run: Array) -> Array:
            return drawn_mask(key[None, None], rate, query[None], run)[0, 0, 0]

        of_row = jax.vmap(of_run, (None, None, 0))
        of_head = jax.vmap(of_row, (None, 0, 0))
        of_all = jax.vmap(jax.vmap(of_head, (0, None, 0)), (0, None, 0))
        runs = self.positions.reshape(*self.fresh.shape[:3], selection_of(self.operands).count, -1)
        return lax.collapse(of_all(philox_keys, queries, runs), 3)
