"""The results of the forward pass, and their cotangents."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .config import Config
from .operands import Operands, stats_dtype

# Given to the backward pass as a row's logsumexp, this makes all its probabilities zero.
UNREACHABLE_LSE = 1e30
# From this size on, float32 rounds a score away when it is added to a bias.
ABSORBING_BIAS = 2.0**28
# So many entries of an output's row share one `remainder_unit`.
REMAINDER_RUN = 64


class Outputs(NamedTuple):
    out: Array
    # The logsumexp is lse + offset. In one float, large logits or a bias such as -1e9 would swallow
    # the small part, from which the backward pass recovers the probabilities.
    lse: Array
    offset: Array | None = None
    # With a dropout seed: a hash of the shard's sizes, on which cuDNN's drawn mask depends too.
    # _ops/on_device.py writes and checks it, and no backend sees it.
    draw_size: Array | None = None
    # With `Config.keeps_remainder`: what rounding took from the output. See _core/remainder.py.
    remainder: Array | None = None
    remainder_unit: Array | None = None

    @property
    def whole_lse(self) -> Array:
        return self.lse if self.offset is None else self.lse + self.offset

    def axes(self) -> dict[str, str]:
        rows = {"out": "btne", "lse": "bnt", "offset": "bnt", "remainder": "btne"}
        return rows | {"draw_size": "bn", "remainder_unit": "bnt."}


class Cotangents(NamedTuple):
    """Cotangents of the output and the logsumexp. Forward mode uses this type for the tangents."""

    out: Array
    lse: Array | None = None
    # With sinks: the share of each row's probability that the sink leaves to the keys.
    share: Array | None = None

    def axes(self) -> dict[str, str]:
        return {"out": "btne", "lse": "bnt", "share": "bnt"}


class Normaliser(NamedTuple):
    """The logsumexp of each row's keys and any sink, in the two parts that `Outputs` has.

    A key's probability is exp(logit - offset - lse). In a row without keys, `lse` is -inf.
    """

    lse: Array
    offset: Array

    @property
    def whole_lse(self) -> Array:
        return self.lse + self.offset

    def axes(self) -> dict[str, str]:
        return {"lse": "bnt", "offset": "bnt"}


class Weights(NamedTuple):
    """For each entry of a selection, the probabilities of its keys over its group's heads."""

    sums: Array

    def axes(self) -> dict[str, str]:
        return {"sums": "btj."}


def remainder_runs(value_size: int) -> int:
    return -(-value_size // REMAINDER_RUN)


def remainder_dtype(config: Config) -> jnp.dtype:
    return jnp.dtype(jnp.int16 if config.fine_delta else jnp.int8)


def blank_outputs(operands: Operands, config: Config | None = None) -> Outputs:
    """The outputs of a problem in which no row sees a key, with a remainder if `config` has one."""
    *batch, t, n, _ = operands.query.shape
    out = jnp.zeros((*batch, t, n, operands.sizes.e), operands.query.dtype)
    lse = jnp.full((*batch, n, t), -jnp.inf, stats_dtype(operands))
    offset = jnp.zeros_like(lse) if operands.needs_offset else None
    if config is None or not config.keeps_remainder:
        return Outputs(out, lse, offset)
    unit = jnp.zeros((*lse.shape, remainder_runs(operands.sizes.e)), lse.dtype)
    return Outputs(out, lse, offset, None, jnp.zeros(out.shape, remainder_dtype(config)), unit)
