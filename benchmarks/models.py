"""Flax models that know nothing of this package."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

WIDTH, HEADS, VOCABULARY = 1024, 16, 256


class StockBlock(nn.Module):
    attention_fn: Callable[..., Array] = nn.dot_product_attention

    @nn.compact
    def __call__(self, x: Array, mask: Array) -> Array:
        options: Any = {"dtype": x.dtype}
        attention = nn.MultiHeadDotProductAttention(
            HEADS, attention_fn=self.attention_fn, **options
        )
        x += attention(nn.LayerNorm(**options)(x), mask=mask)
        hidden = nn.Dense(4 * x.shape[-1], **options)(nn.LayerNorm(**options)(x))
        return x + nn.Dense(x.shape[-1], **options)(nn.gelu(hidden))


class StockDecoder(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(VOCABULARY, WIDTH, dtype=jnp.bfloat16)(tokens)
        for _ in range(self.layers):
            x = StockBlock()(x, nn.make_causal_mask(tokens))
        return nn.Dense(VOCABULARY, dtype=x.dtype)(nn.LayerNorm(dtype=x.dtype)(x))
