"""Samples text from the GPT, with a paged cache of keys and values or without one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from gpt import NEW_DOCUMENT, Gpt
from jax import Array

import jax_cudnn_fmha as fmha

PAGE_SIZE = 16
TEMPERATURE = 0.7

# For each layer, the pages of its keys and of its values.
Cache = list[tuple[Array, Array]]


def _sample(logits: Array, position: Array | int, seed: int) -> Array:
    """The text stays one document."""
    key = jax.random.fold_in(jax.random.key(seed), position)
    return jax.random.categorical(key, logits.at[NEW_DOCUMENT].set(-jnp.inf) / TEMPERATURE)


def without_cache(model: Gpt, params: Any, prompt: bytes, length: int, seed: int) -> bytes:
    """Runs the model on the whole text for each new token."""

    @jax.jit
    def extend(params: Any, tokens: Array) -> Array:
        def step(position: Array, tokens: Array) -> Array:
            logits = model.apply(params, tokens[None])[0, position - 1]
            return tokens.at[position].set(_sample(logits, position, seed))

        return jax.lax.fori_loop(len(prompt), length, step, tokens)

    return bytes(extend(params, jnp.array(list(prompt.ljust(length)), jnp.int32)).tolist())


def with_cache(
    model: Gpt,
    params: Any,
    prompt: bytes,
    length: int,
    seed: int,
    attention: Callable[..., Array] = fmha.paged_attention,
) -> bytes:
    """Runs it once on the prompt, which must be one document, and then on each new token."""
    size, pages = model.size, -(-length // PAGE_SIZE)
    # serve.py hands out pages from a pool that many sequences share.
    table = jnp.arange(pages)[None, ::-1]

    @functools.partial(jax.jit, donate_argnums=1)
    def step(params: Any, cache: Cache, tokens: Array, start: int) -> tuple[Cache, Array]:
        end, updated = start + len(tokens), Cache()
        append = functools.partial(
            fmha.append_to_pages, page_table=table, key_value_seq_lengths=end
        )

        def attend(query: Array, key: Array, value: Array, _: Array) -> Array:
            keys, values = cache[len(updated)]
            updated.append((append(keys, key), append(values, value)))
            return attention(query, *updated[-1], table, end)

        logits = model.clone(attention=attend).apply(params, tokens[None], start)
        return updated, _sample(logits[0, -1], end, seed)[None]

    pool = functools.partial(jnp.zeros, (pages, PAGE_SIZE, size.heads, size.head_size), size.dtype)
    cache, chunks = [(pool(), pool()) for _ in range(size.layers)], [jnp.array(list(prompt))]
    for end in range(len(prompt), length):
        cache, token = step(params, cache, chunks[-1], end - len(chunks[-1]))
        chunks.append(token)
    return bytes(int(token) for chunk in jax.device_get(chunks) for token in chunk)
