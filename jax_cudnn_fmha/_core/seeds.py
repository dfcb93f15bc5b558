"""Dropout seeds: two uint32 words, which serve cuDNN and `jax.random` alike."""

import jax
import jax.numpy as jnp
from jax import Array


def seed_from(key: Array) -> Array:
    return jax.random.bits(key, (2,), jnp.uint32)


def as_key(seed: Array, *path: int | Array) -> Array:
    key = jax.random.wrap_key_data(seed.reshape(2), impl="threefry2x32")
    for step in path:
        key = jax.random.fold_in(key, step)
    return key


def derive(seed: Array, *path: int | Array) -> Array:
    """An independent seed for each path."""
    return jax.random.key_data(as_key(seed, *path)).reshape(seed.shape)
