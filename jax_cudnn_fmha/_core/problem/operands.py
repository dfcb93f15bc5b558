"""The arrays of a call."""

import dataclasses
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._core.sharing import Sharing

from .axes import Sizes
from .groups import Draft, Dropout, KvScales, Lengths, Paging, SegmentIds
from .masks import MaskBlocks, ModifierInputs
from .selection import Selection

# A window's side that leaves the window open. Positions can be added to it within int32.
UNBOUNDED = 2**30
# The largest head size that the backends are built and tested for.
LARGEST_HEAD = 1024

AXES = {"query": "btnd", "key": "Bskd", "value": "Bske", "bias": "BNTS", "scale": "bn"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Operands:
    """A dataclass rather than a tuple, so that a backend's subclass can add fields."""

    query: Array
    key: Array
    # None if `key` holds the values too. They are then the first `value_size` entries of each head,
    # as in latent attention, or in an interleaved pool the second half of a head of twice the size.
    value: Array | None
    value_size: int | None = dataclasses.field(default=None, metadata={"static": True})
    is_interleaved: bool = dataclasses.field(default=False, metadata={"static": True})
    bias: Array | None = None
    # A softmax scale that is run-time data, in `stats_dtype`.
    scale: Array | None = None
    # A window's left and right side as run-time data, up to UNBOUNDED. The config's band applies
    # too. Only on a part of a sharded sequence may a side be negative, and then there are lengths.
    window: Array | None = None
    lengths: Lengths | None = None
    segment_ids: SegmentIds | None = None
    mask: Array | None = None
    mask_mod: ModifierInputs | None = None
    # Covers the mask array and the mask_mod together. An array that flash cannot serve is left out.
    block_mask: MaskBlocks | None = None
    selection: Selection | None = None
    score_mod: ModifierInputs | None = None
    dropout: Dropout | None = None
    paging: Paging | None = None
    kv_scales: KvScales | None = None
    draft: Draft | None = None
    # Only where there is no derivative, in `stats_dtype`. They shrink the output, but the logsumexp
    # stays that of the keys.
    sinks: Array | None = None
    # Set below the lowering, for a bias that only some examples share, and for keys and values that
    # any examples share.
    bias_sharing: Sharing | None = None
    key_sharing: Sharing | None = None

    def _replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def axes(self) -> dict[str, str]:
        pools = {"key": "B..kd", "value": "B..ke"} if self.paging else {}
        return AXES | {"mask": "BNTS", "window": "B.", "sinks": "Bn"} | pools

    @property
    def sizes(self) -> Sizes:
        *_, b, t, n, d = (1, *self.query.shape)
        s, k, e = (self.key if self.value is None else self.value).shape[-3:]
        pages = self.paging.table.shape[-1] if self.paging else 1
        return Sizes(b, t, pages * s, n, k, d, self.value_size or e)

    @property
    def scores_shape(self) -> tuple[int, ...]:
        """[..., N, T, S]."""
        _, t, s, n, *_ = self.sizes
        return *self.query.shape[:-3], n, t, s

    @property
    def is_latent(self) -> bool:
        return self.value is None and not self.is_interleaved

    @property
    def qkv(self) -> tuple[Array, Array, Array]:
        """Values are sliced out of `key` here. Kernels read them in place instead."""
        if self.value_size is None:
            return self.query, self.key, cast(Array, self.value)
        d, e = self.sizes[-2:]
        return self.query, self.key[..., :d], self.key[..., d * self.is_interleaved :][..., :e]

    @property
    def captures(self) -> tuple[Array, ...]:
        """The arrays that the score_mod closes over, which can get gradients."""
        return self.score_mod.captures if self.score_mod else ()

    @property
    def dropout_mask(self) -> Array | None:
        return self.dropout.mask if self.dropout else None

    @property
    def dropout_seed(self) -> Array | None:
        return self.dropout.seed if self.dropout else None

    @property
    def query_starts(self) -> Array | None:
        """None unless the queries are ragged."""
        return self.paging.query_starts if self.paging else None

    @property
    def has_mask_bits(self) -> bool:
        return self.block_mask is not None and self.block_mask.query_bits is not None

    @property
    def needs_offset(self) -> bool:
        """Whether `Outputs.offset` is set. Only a backend's own subclass may do without it."""
        return True


def wide_dtype(dtype: Any) -> jnp.dtype:
    """The dtype in which floats of this dtype are summed."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def stats_dtype(operands: Operands) -> jnp.dtype:
    """The dtype of scores, sums and the logsumexp."""
    return wide_dtype(operands.query.dtype)
