"""Finds and reads the tokens of a dense or a paged cache of keys and values."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.problem import Lengths, Operands, Paging, stats_dtype
from jax_cudnn_fmha._core.sharing import spread
from jax_cudnn_fmha._core.token_view import BATCH_MAJOR, Order, to_memory
from jax_cudnn_fmha._core.visibility import indices


def page_size(operands: Operands) -> int:
    """The tokens in a page. A dense cache counts as having pages of one token."""
    return operands.key.shape[-3] if operands.paging else 1


def no_derivatives(operands: Operands) -> str | None:
    """Why a call has no derivatives, or None."""
    if operands.paging:
        return "paged_attention has no derivatives"
    if operands.key.dtype.itemsize == 1:
        return f"attention over keys and values in {operands.key.dtype} has no derivatives"
    return None


def stored_arrays(operands: Operands) -> dict[str, Array]:
    """A cache's arrays, each [examples or pages, tokens, heads, size], where a scale has size 1.

    Interleaved heads come apart again: the array for the keys has 2K heads, and there is none for
    the values. A pool's scales go by page if they go by token, and otherwise by example.
    """
    key_scale, value_scale = operands.kv_scales or (None, None)
    given = {"key": operands.key, "value": operands.value}
    given |= {"key_scale": key_scale, "value_scale": value_scale}
    arrays = {name: lax.collapse(x, 0, x.ndim - 3) for name, x in given.items() if x is not None}
    for name in "key", "key_scale":
        if (
            operands.is_interleaved
            and name in arrays
            and name.replace("key", "value") not in arrays
        ):
            *leading, heads, size = arrays[name].shape
            arrays[name] = arrays[name].reshape(*leading, 2 * heads, size // 2)
    return arrays


class Tokens(NamedTuple):
    """Some keys and values, [B, count, K, size], and any scales, which broadcast to size 1."""

    key: Array
    value: Array
    key_scale: Array | None = None
    value_scale: Array | None = None


@dataclasses.dataclass(frozen=True)
class KvCache:
    """Reads keys and values in plain JAX. Make it outside a loop, or XLA copies the cache."""

    operands: Operands
    order: Order
    # Those of `stored_arrays`, with their axes in that order.
    arrays: dict[str, Array]

    @classmethod
    def of(cls, operands: Operands, order: Order = BATCH_MAJOR) -> Self:
        arrays = {name: to_memory(x, order) for name, x in stored_arrays(operands).items()}
        return cls(operands, order, arrays)

    def read(self, positions: Array) -> Tokens:
        """Each example's tokens at some neighbouring positions."""
        operands = self.operands
        # For slices, XLA's GPU compiler may first bring the whole array into its GEMMs' order.
        if operands.paging or operands.kv_scales or self.order != BATCH_MAJOR:
            return self.at(positions[None])
        runs = {
            name: spread(
                lax.dynamic_slice_in_dim(x, positions[0], len(positions), 1), operands.key_sharing
            )
            for name, x in self.arrays.items()
        }
        return self._tokens(runs)

    def _places(self, positions: Array) -> dict[str, tuple[Array, Array]]:
        """For each array, the rows and the places in them of the positions [B or 1, ...]."""
        operands, rest = self.operands, range(1, positions.ndim)
        example = rows = lax.expand_dims(indices(operands.sizes.b), rest)
        if operands.key_sharing:
            rows = lax.expand_dims(jnp.asarray(operands.key_sharing.copies), rest)
        if operands.paging:
            page, positions = jnp.divmod(positions, page_size(operands))
            rows = operands.paging.table.at[example, page].get(mode="clip")
        scales_go_by_page = (
            operands.paging and operands.kv_scales and operands.kv_scales.go_by_token
        )
        return {
            name: (example if name.endswith("scale") and not scales_go_by_page else rows, positions)
            for name in self.arrays
        }

    def at(self, positions: Array) -> Tokens:
        """The tokens at [B or 1, count] positions."""
        places = self._places(positions)

        def read(name: str, array: Array) -> Array:
            index = index_in(self.order, *places[name], array.shape[self.order.index(2)])
            return _gathered(array, index)

        return self._tokens({name: read(name, x) for name, x in self.arrays.items()})

    def at_heads(self, positions: Array, heads: Array) -> Tokens:
        """[B, ..., size]: one key/value head at each position. The two broadcast to [B, ...]."""
        places, read = self._places(positions), dict[str, Array]()

        def gathered(name: str, heads: Array) -> Array:
            index = *places[name], heads
            return self.arrays[name].at[*(index[axis] for axis in self.order)].get(mode="clip")

        for key, value in ("key", "value"), ("key_scale", "value_scale"):
            if value in self.arrays:
                read |= {key: gathered(key, heads), value: gathered(value, heads)}
            elif key in self.arrays and self.operands.is_interleaved:
                read |= {key: gathered(key, 2 * heads), value: gathered(key, 2 * heads + 1)}
            elif key in self.arrays:
                read[key] = read[value] = gathered(key, heads)
        return Tokens(**read | {"value": read["value"][..., : self.operands.sizes.e]})

    def _tokens(self, read: dict[str, Array]) -> Tokens:
        for key, value in ("key", "value"), ("key_scale", "value_scale"):
            if key in read and value not in read:
                both, step = read[key], 1 + self.operands.is_interleaved
                read[key], read[value] = both[:, :, ::step], both[:, :, step - 1 :: step]
        return Tokens(**read | {"value": read["value"][..., : self.operands.sizes.e]})


def index_in(order: Order, rows: Array, places: Array, heads: int) -> Array:
    """Where some tokens lie in a cache of that order: [B, count, 2], or [B, count, heads, 3].

    `rows` are examples or pages, and like `places` broadcast to [B, count]. XLA would copy an array
    in which an axis without an index precedes one with, so the heads get one unless they are last.
    """
    axes = order[:-1] if order[-1] == 2 else order
    shape = *jnp.broadcast_shapes(rows.shape, places.shape), *[heads] * (2 in axes), 1
    given = [lax.broadcast_in_dim(x.astype(jnp.int32), shape, (0, 1)) for x in (rows, places)]
    # XLA's partitioner keeps sharded heads apart only if their index is this very iota.
    given.append(lax.broadcasted_iota(jnp.int32, shape, 2))
    return jnp.concatenate([given[axis] for axis in axes], axis=-1)


def _gathered(cache: Array, index: Array) -> Array:
    axes = tuple(range(index.shape[-1]))
    numbers = lax.GatherDimensionNumbers(tuple(range(len(axes), 4)), axes, axes)
    return lax.gather(
        cache, index, numbers, (1,) * len(axes) + cache.shape[len(axes) :], mode="clip"
    )


def scattered(cache: Array, index: Array, tokens: Array) -> Array:
    """Writes [B, count, heads, size] at the result of `index_in`, unless that is out of range."""
    axes = tuple(range(index.shape[-1]))
    numbers = lax.ScatterDimensionNumbers(tuple(range(len(axes), 4)), axes, axes)
    return lax.scatter(cache, index, tokens, numbers, mode="drop")


def scaled(tile: Array, scale: Array | None) -> Array:
    """Multiplies scores or weights, [B, N, rows, keys], by a scale of `Tokens`."""
    if scale is None:
        return tile
    by_head = scale.astype(tile.dtype).transpose(0, 2, 3, 1)
    return tile * jnp.repeat(by_head, tile.shape[1] // by_head.shape[1], axis=1)


def dequantised(operands: Operands) -> Operands:
    """A dense cache's true keys and values, in the query's dtype."""
    if not operands.kv_scales:
        return operands

    def true(stored: Array, scale: Array) -> Array:
        x, y = (x.astype(stats_dtype(operands)) for x in (stored, scale))
        # NaN in padding must not reach the other factor's gradient.
        is_finite = jnp.isfinite(x) & jnp.isfinite(y)
        product = jnp.where(is_finite, x, 0) * jnp.where(is_finite, y, 0)
        return jnp.where(is_finite, product, jnp.nan).astype(operands.query.dtype)

    key, value = jax.tree.map(true, (operands.key, operands.value), tuple(operands.kv_scales))
    return operands._replace(key=key, value=value, kv_scales=None)


def by_sequence(operands: Operands) -> Operands:
    """Makes the ragged sequences of all examples the batch of the lengths, window and paging."""
    if (starts := operands.query_starts) is None:
        return operands
    assert operands.paging and operands.lengths
    flat_starts, *lengths = (lax.collapse(x, 0, 2) for x in (starts, *operands.lengths))
    paging, window = Paging(lax.collapse(operands.paging.table, 0, 2), flat_starts), operands.window
    if window is not None and len(window) > 1:
        window = jnp.repeat(window, starts.shape[1], axis=0)
    return operands._replace(paging=paging, lengths=Lengths(*lengths), window=window)
