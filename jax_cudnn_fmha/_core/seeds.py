"""Dropout seeds: two uint32 words. cuDNN takes them as they are, and dropout.py makes keys."""

import jax
from jax import Array

from jax_cudnn_fmha._core.problem import Operands


def derive(seed: Array, *path: int | Array) -> Array:
    """A new seed, independent of those that any other path of integers gives."""
    key = jax.random.wrap_key_data(seed.reshape(2), impl="threefry2x32")
    for step in path:
        key = jax.random.fold_in(key, step)
    return jax.random.key_data(key).reshape(seed.shape)


def with_derived_seed(operands: Operands, *path: int | Array) -> Operands:
    """Gives a shard or slice its own seed, so that it does not draw the same mask as the others."""
    if (dropout := operands.dropout) is None or dropout.seed is None:
        return operands
    return operands._replace(dropout=dropout._replace(seed=derive(dropout.seed, *path)))
