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


class Choice(NamedTuple):
    """Each query takes its own block and some earlier ones, for each key head."""

    count: int
    block_size: int
    # Favours the first, recent and popular blocks, and changes slowly. Otherwise it is uniform.
    is_skewed: bool = False

    @property
    def summary(self) -> str:
        kind = "skewed" if self.is_skewed else "scattered"
        return f"{self.count} {kind} blocks of {self.block_size} for each key head"

    def kept_scores(self, tokens: int) -> int:
        """For one head, under a causal mask."""
        places = (divmod(i, self.block_size) for i in range(tokens))
        return sum(min(own, self.count - 1) * self.block_size + rest + 1 for own, rest in places)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def draw(choice: Choice, batch: int, tokens: int, groups: int) -> Array:
    """[B, T, G, count], with -1 where a query has too few blocks before it."""
    blocks = math.ceil(tokens / choice.block_size)
    own = jnp.arange(tokens)[None, :, None, None] // choice.block_size
    block = jnp.arange(blocks)[None, None, None]

    def noise(seed: int, queries: int) -> Array:
        shape = batch, math.ceil(tokens / queries), groups, blocks
        return jax.random.gumbel(jax.random.key(seed), shape)[:, jnp.arange(tokens) // queries]

    score = noise(0, 1)
    if choice.is_skewed:
        distance = jnp.log1p(abs(own - block).astype(jnp.float32))
        score = score / 2 + noise(1, _SLOW_QUERIES) + noise(2, tokens) - distance
        score += jnp.where(block == 0, 99, 0)
    score = jnp.where(block > own, -jnp.inf, score + jnp.where(block == own, 999, 0))
    best, chosen = jax.lax.top_k(score, min(choice.count, blocks))
    return jnp.where(best > -jnp.inf, chosen, -1)


def as_a_selection(attention: Callable[..., Any], block_size: int) -> Callable[..., Any]:
    def sparse(*primals: Array, indices: Array) -> Any:
        mask = fmha.key_selection(indices, block_size=block_size)
        return attention(*primals, mask=mask, is_causal=True)

    return sparse


def as_a_mask_mod(attention: Callable[..., Any], block_size: int) -> Callable[..., Any]:
    """The same choice as a table for each query and block, on the dense kernels."""

    def masked(query: Array, *primals: Array, indices: Array) -> Any:
        blocks = jnp.arange(math.ceil(query.shape[1] / block_size))[None, None, None, None]
        table = (indices[..., None] == blocks).any(axis=-2)
        heads = query.shape[2] // table.shape[2]

        def keeps(batch: Array, head: Array, q_index: Array, kv_index: Array) -> Array:
            return table[batch, q_index, head // heads, kv_index // block_size]

        return attention(query, *primals, mask_mod=keeps, is_causal=True)

    return masked
