"""Replicates the small arrays that are indexed on every device, such as a modifier's tables."""

import jax
from jax import Array
from jax.sharding import PartitionSpec


def replicated(array: Array) -> Array:
    """Gathers an array, since JAX may refuse to index along an axis with an explicit sharding."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))
