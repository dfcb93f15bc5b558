"""A small byte-level GPT in Flax for rows of packed documents."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

VOCABULARY = 256
# The byte that starts a document. No token sees another document.
NEW_DOCUMENT = 0


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    head_size: int
    dtype: Any

    @property
    def width(self) -> int:
        return self.heads * self.head_size


def rotary(x: Array, start: Array | int = 0) -> Array:
    """Rotary position encoding of [B, T, N, D]."""
    half = x.shape[-1] // 2
    angles = (start + jnp.arange(x.shape[1]))[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    rotated = jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)
    return rotated.astype(x.dtype)


class Block(nn.Module):
    size: Size
    # Takes query, key, value and the id of each token's document.
    attention: Callable[..., Array]

    @nn.compact
    def __call__(self, x: Array, documents: Array, start: Array | int = 0) -> Array:
        size, dtype = self.size, self.size.dtype

        def attend(query: Array, key: Array, value: Array) -> Array:
            return self.attention(rotary(query, start), rotary(key, start), value, documents)

        attention = nn.MultiHeadDotProductAttention(size.heads, dtype=dtype, attention_fn=attend)
        x += attention(nn.RMSNorm(dtype=dtype)(x))
        hidden = nn.Dense(4 * size.width, dtype=dtype)(nn.RMSNorm(dtype=dtype)(x))
        return x + nn.Dense(size.width, dtype=dtype)(jax.nn.gelu(hidden))


class Gpt(nn.Module):
    size: Size
    attention: Callable[..., Array]
    # Lays out [B, T, width] on a mesh.
    place: Callable[[Array], Array] = lambda x: x

    @nn.compact
    def __call__(self, tokens: Array, start: Array | int = 0) -> Array:
        """`start` is added to each token's position. It is a scalar or [T]."""
        documents = jnp.cumsum(tokens == NEW_DOCUMENT, axis=-1)
        embed = nn.Embed(VOCABULARY, self.size.width, embedding_init=nn.initializers.normal(1.0))
        x = embed(tokens)
        for _ in range(self.size.layers):
            x = Block(self.size, self.attention)(self.place(x), documents, start)
        logits = nn.Dense(VOCABULARY, dtype=self.size.dtype)(nn.RMSNorm()(x))
        return logits.astype(jnp.float32)
