"""An array that is shared along some of a call's batch dimensions, once those are flattened."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sharing:
    # The batch dimensions of the call, and of the array, whose first axis now counts its copies.
    batch: tuple[int, ...]
    own: tuple[int, ...]

    @property
    def copies(self) -> np.ndarray:
        """[B]: the copy that each example reads."""
        numbers = np.arange(math.prod(self.own), dtype=np.int32).reshape(self.own)
        return np.broadcast_to(numbers, self.batch).ravel()

    @property
    def sharers(self) -> np.ndarray:
        """[copies, B / copies]: the examples that read each copy."""
        order = np.argsort(self.copies, kind="stable").astype(np.int32)
        return order.reshape(math.prod(self.own), -1)


def spread(array: Array, sharing: Sharing | None) -> Array:
    """Repeats a shared array, so that it has an entry for each example."""
    if sharing is None:
        return array
    rest = array.shape[1:]
    whole = jnp.broadcast_to(array.reshape(sharing.own + rest), sharing.batch + rest)
    return whole.reshape(math.prod(sharing.batch), *rest)


def summed(gradient: Array, sharing: Sharing | None) -> Array:
    """The transpose of `spread`."""
    if sharing is None:
        return gradient
    rest, shared = gradient.shape[1:], [i for i, size in enumerate(sharing.own) if size == 1]
    return gradient.reshape(sharing.batch + rest).sum(shared).reshape(math.prod(sharing.own), *rest)
