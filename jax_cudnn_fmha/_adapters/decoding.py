"""Runs a few queries over a long cache, dense or paged, without copying it.

The keys that every row of an example sees are its interior. That needs no mask, so the heads of a
group can become rows and the keys can be split among the GPU's processors. It holds only whole
pages of real tokens, so no padding reaches cuDNN. The few keys on either side, its edges, are
gathered and attended to apart. All parts are then merged by their logsumexps.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._adapters.pieces import Parts, by_group, over_pieces
from jax_cudnn_fmha._adapters.rewriting import rewriting
from jax_cudnn_fmha._adapters.shapes import TILE, with_lengths
from jax_cudnn_fmha._caches import page_size, read_tokens
from jax_cudnn_fmha._problem import Backend, Config, Operands, Outputs
from jax_cudnn_fmha._visibility import indices, key_range, reach

# Up to this many scores a head, an edge takes less time in plain JAX than a kernel's launch.
_MOST_PLAIN_SCORES = 256


@rewriting
def subdivide_pages(config: Config, operands: Operands) -> tuple[Config, Operands]:
    """Views each page as several whose size is a power of two, and at most a tile."""
    assert operands.page_table is not None
    size = math.gcd(page_size(operands), TILE)
    parts = page_size(operands) // size
    table = operands.page_table[..., None] * parts + indices(parts)
    key, value = (x.reshape(1, -1, size, *x.shape[-2:]) for x in (operands.key, operands.value))
    return config, operands._replace(key=key, value=value, page_table=table.reshape(len(table), -1))


class _Edge(NamedTuple):
    """Each example's keys from `start` up to `stop`, which are at most `size`."""

    start: Array
    stop: Array
    size: int

    @property
    def positions(self) -> Array:
        return self.start[:, None] + indices(self.size)

    def read(self, operands: Operands) -> tuple[Array, Array]:
        return read_tokens(operands, self.positions, self.positions < self.stop[:, None])

    def visible(self, config: Config, operands: Operands) -> Array:
        """[B, T, size]"""
        start, stop = key_range(config, operands, indices(operands.sizes.t))
        stop, positions = jnp.minimum(stop, self.stop[:, None]), self.positions[:, None]
        return (start[..., None] <= positions) & (positions < stop[..., None])


def _edge_size(operands: Operands, bound: int | None) -> int:
    _, t, s, *_ = operands.sizes
    return min((0 if bound is None else t - 1) + page_size(operands) - 1, s)


def has_small_edges(config: Config, operands: Operands) -> bool:
    largest = max(_edge_size(operands, bound) for bound in (config.left, config.right))
    return operands.sizes.t * largest <= _MOST_PLAIN_SCORES


def _edges(config: Config, operands: Operands) -> tuple[_Edge, _Edge]:
    """The interior lies between them."""
    (first, low, high, end), page = reach(config, operands), page_size(operands)
    low = jnp.minimum(low + -low % page, end)
    high = jnp.maximum(high - high % page, low)
    left_size = 0 if config.left is None else _edge_size(operands, config.left)
    return _Edge(first, low, left_size), _Edge(high, end, _edge_size(operands, config.right))


def _key_by_key(config: Config, operands: Operands, edge: _Edge) -> Parts:
    """A single key is a part too: its value is the output, and its score the logsumexp."""
    key, value = (x.astype(jnp.float32)[:, :, :, None, None] for x in edge.read(operands))
    # Unlike a matrix product, this fuses with the gather.
    scores = (by_group(operands, operands.query).astype(jnp.float32) * key).sum(axis=-1)
    visible = edge.visible(config, operands).swapaxes(1, 2)[:, :, None, :, None]
    return Parts(value, jnp.where(visible, config.capped(scores * config.scale), -jnp.inf))


def _as_part(operands: Operands, outputs: Outputs) -> Parts:
    lse = by_group(operands, outputs.lse.swapaxes(1, 2)[..., None])
    return Parts(by_group(operands, outputs.out), lse[..., 0])


def _gathered(operands: Operands, edge: _Edge) -> Operands:
    key, value = edge.read(operands)
    return operands._replace(
        key=key, value=value, kv_lengths=edge.stop - edge.start, page_table=None
    )


def _last_keys(inner: Backend, config: Config, operands: Operands, edge: _Edge) -> Parts:
    """They end where the example does, so a bottom-right band keeps its place."""
    return _as_part(operands, inner.forward(config, _gathered(operands, edge)))


def _first_keys(inner: Backend, config: Config, operands: Operands, edge: _Edge) -> Parts:
    masked = _gathered(operands, edge)._replace(mask=edge.visible(config, operands)[:, None])
    return _as_part(operands, inner.forward(config.unbanded().replace(examine_mask=False), masked))


def _merged(operands: Operands, parts: Sequence[Parts]) -> Outputs:
    b, t, _, n, _, _, e = operands.sizes
    peak = functools.reduce(jnp.maximum, (x.lse.max(axis=1, keepdims=True) for x in parts))
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    total = sum(jnp.exp(x.lse - peak).sum(axis=1) for x in parts)
    weighted = sum((jnp.exp(x.lse - peak)[..., None] * x.out).sum(axis=1) for x in parts)
    out = jnp.where(total[..., None] == 0, 0, weighted / total[..., None])
    lse = (peak[:, 0] + jnp.log(total)).swapaxes(2, 3).reshape(b, n, t)
    return Outputs(out.astype(operands.query.dtype).swapaxes(1, 2).reshape(b, t, n, e), lse)


def split_cache(inner: Backend) -> Backend:
    def forward(config: Config, operands: Operands) -> Outputs:
        operands = with_lengths(operands)
        (left, right), (_, t, s, *_) = _edges(config, operands), operands.sizes
        if has_small_edges(config, operands):
            parts = [_key_by_key(config, operands, edge) for edge in (left, right) if edge.size]
        elif config.left is not None and config.left <= 4 * t:
            # So narrow a window is mostly edges.
            window = _Edge(left.start, right.stop, min(config.left + t, s))
            return inner.forward(config, _gathered(operands, window))
        else:
            parts = [_last_keys(inner, config.replace(left=None), operands, right)]
            parts += [_first_keys(inner, config, operands, left)] if left.size else []
        return _merged(
            operands, [over_pieces(inner, config, operands, left.stop, right.start), *parts]
        )

    return inner._replace(forward=forward)
