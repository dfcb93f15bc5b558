"""Attention over disjoint sets of keys, and how its results combine."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.problem import Outputs


def by_head(stats: Array) -> Array:
    """From [..., T, N, 1] to [..., N, T]."""
    return stats[..., 0].swapaxes(-1, -2)


class Partial(NamedTuple):
    """Attention over some of the keys. The logsumexp is [..., T, N, 1]."""

    out: Array
    lse: Array

    @staticmethod
    def of(outputs: Outputs) -> "Partial":
        return Partial(
            outputs.out.astype(outputs.lse.dtype), outputs.lse.swapaxes(-1, -2)[..., None]
        )

    @property
    def outputs(self) -> Outputs:
        return Outputs(self.out, by_head(self.lse))


def merge(first: Partial, second: Partial) -> Partial:
    lse = jnp.logaddexp(first.lse, second.lse)
    # Taken against a large, rounded logsumexp, the shares would not add up to 1.
    lead = jnp.where(lse == -jnp.inf, 0, first.lse - second.lse)
    return Partial(first.out * lax.logistic(lead) + second.out * lax.logistic(-lead), lse)
