"""Which blocks of keys each query chooses, in the workloads of sparse attention."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jax_cudnn_fmha as fmha

# So many neighbouring queries share a part of a skewed choice's scores.
_SLOW_QUERIES = 32
# So many at a time, which bounds the memory of the sort.
_SORTED_ROWS = 4096


class Choice(NamedTuple):
    """Each query takes its own block and some earlier ones, for each key head."""

    count: int
    block_size: int
    # Favours the first, recent and popular blocks, and changes slowly. Otherwise it is uniform.
    is_skewed: bool = False

    @property
    def summary(self) -> str:
        kind = "skewed" if self.is_skewed else "scattered"
        what = (
            "tokens" if self.block_size == 1 else f"blocks of {self.block_size} for each key head"
        )
        return f"{self.count} {kind} {what}"

    def kept_scores(self, queries: int, keys: int) -> int:
        """For one head, under a causal mask."""
        places = (divmod(i, self.block_size) for i in range(keys - queries, keys))
        return sum(min(own, self.count - 1) * self.block_size + rest + 1 for own, rest in places)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def draw(choice: Choice, shape: tuple[int, int, int], keys: int) -> Array:
    """[B, T, G, count] for the last T of so many tokens, with -1 where there are too few blocks."""
    (batch, queries, groups), blocks = shape, math.ceil(keys / choice.block_size)
    own = jnp.arange(keys - queries, keys)[None, :, None, None] // choice.block_size
    block = jnp.arange(blocks)[None, None, None]

    def noise(seed: int, run: int) -> Array:
        shape = batch, math.ceil(queries / run), groups, blocks
        return jax.random.gumbel(jax.random.key(seed), shape)[:, jnp.arange(queries) // run]

    score = noise(0, 1)
    if choice.is_skewed:
        distance = jnp.log1p(abs(own - block).astype(jnp.float32))
        score = score / 2 + noise(1, _SLOW_QUERIES) + noise(2, queries) - distance
        score += jnp.where(block == 0, 99, 0)
    score = jnp.where(block > own, -jnp.inf, score + jnp.where(block == own, 999, 0))
    top_k = functools.partial(jax.lax.top_k, k=min(choice.count, blocks))
    best, chosen = jax.lax.map(top_k, score.reshape(-1, blocks), batch_size=_SORTED_ROWS)
    return jnp.where(best > -jnp.inf, chosen, -1).reshape(*shape, -1)


@functools.partial(jax.jit, static_argnums=1)
def as_a_table(indices: Array, blocks: int) -> Array:
    """[B, T, G, blocks], true for those that are chosen."""
    table, places = (
        jnp.zeros((*indices.shape[:3], blocks), bool),
        jnp.where(indices < 0, blocks, indices),
    )
    return jnp.put_along_axis(table, places, True, axis=3, inplace=False, mode="drop")


def under_a_selection(attention: Callable[..., Any], block_size: int) -> Callable[..., Any]:
    def sparse(*primals: Array, indices: Array, **options: Any) -> Any:
        return attention(
            *primals, mask=fmha.key_selection(indices, block_size=block_size), **options
        )

    return sparse


def under_a_mask_mod(attention: Callable[..., Any], block_size: int) -> Callable[..., Any]:
    """For the result of `as_a_table`. Its rows are the last queries."""

    def masked(query: Array, *primals: Array, table: Array, **options: Any) -> Any:
        (_, queries, groups, blocks), heads = table.shape, query.shape[2]
        first = max(blocks * block_size - queries, 0) if "page_table" in options else 0

        def keeps(batch: Array, head: Array, q_index: Array, kv_index: Array) -> Array:
            group = head // (heads // groups) if groups > 1 else 0
            return table[batch, q_index - first, group, kv_index // block_size]

        return attention(query, *primals, mask_mod=keeps, **options)

    return masked
