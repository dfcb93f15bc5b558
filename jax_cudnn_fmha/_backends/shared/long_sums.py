"""Tensor cores truncate as they accumulate: a sum over n tokens loses about n / 10^8 of itself."""

from jax_cudnn_fmha._core.problem import Config, Sizes
from jax_cudnn_fmha._core.visibility import bounds

# Up to so many tokens, the truncation loses no more than a rounding to 16 bits.
LONGEST_SUM = 2**18


def longest_sum(config: Config, sizes: Sizes, over_queries: bool) -> int:
    """The most keys that a query sees, or the most rows of a group's heads that see a key."""
    width = sum(bounds(config)) + 1
    return min(sizes.t, width) * sizes.n // sizes.k if over_queries else min(sizes.s, width)
