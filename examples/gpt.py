"""A small byte-level GPT in Flax, with the attention function as a parameter."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

VOCABULARY = 256


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    head_size: int
    dtype: Any

    @property
    def width(self) -> int:
        return self.heads * self.head_size


def rotary(x: Array) -> Array:
    """Rotary position encoding of [B, T, N, D]."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    rotated = jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)
    return rotated.astype(x.dtype)


class Block(nn.Module):
    size: Size
    attention: Callable[..., Array]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        size, dtype = self.size, self.size.dtype
        normed = nn.RMSNorm(dtype=dtype)(x)
        query, key, value = (
            nn.DenseGeneral((size.heads, size.head_size), dtype=dtype, name=name)(normed)
            for name in ("query", "key", "value")
        )
        mixed = self.attention(rotary(query), rotary(key), value, is_causal=True)
        x += nn.DenseGeneral(size.width, axis=(-2, -1), dtype=dtype, name="out")(mixed)
        hidden = nn.Dense(4 * size.width, dtype=dtype)(nn.RMSNorm(dtype=dtype)(x))
        return x + nn.Dense(size.width, dtype=dtype)(jax.nn.gelu(hidden))


class Gpt(nn.Module):
    size: Size
    attention: Callable[..., Array]

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(VOCABULARY, self.size.width, embedding_init=nn.initializers.normal(1.0))(
            tokens
        )
        for _ in range(self.size.layers):
            x = Block(self.size, self.attention)(x)
        logits = nn.Dense(VOCABULARY, dtype=self.size.dtype)(nn.RMSNorm()(x))
        return logits.astype(jnp.float32)
