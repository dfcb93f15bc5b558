"""For arrays that a modifier indexes."""

import jax
from jax import Array
from jax.sharding import PartitionSpec


def replicated(array: Array) -> Array:
    """JAX may refuse to index along an axis that explicit mesh axes split."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))
