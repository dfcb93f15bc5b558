"""The spec of both kernels for small calls, in kernels/small/."""

import dataclasses
import math
from typing import Self

from jax_cudnn_fmha._backends.flash.specs import features
from jax_cudnn_fmha._backends.flash.specs.backward import has_dead_rows
from jax_cudnn_fmha._backends.flash.specs.features import MaskSpec, ScoreSpec, TokenSpec
from jax_cudnn_fmha._backends.flash.specs.forward import SoftmaxSpec
from jax_cudnn_fmha._backends.flash.tiling import WARP_ROWS
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._core.problem import Config, Operands, Sizes


def tile_heads(sizes: Sizes) -> int:
    """How many of an example's key heads fit one tile, with all their rows and keys."""
    fitting = max(WARP_ROWS // max(sizes.t * sizes.n // sizes.k, sizes.s), 1)
    return math.gcd(sizes.k, 1 << fitting.bit_length() - 1)


@dataclasses.dataclass(frozen=True)
class SmallSpec(SoftmaxSpec):
    # The arrays' dtype. The tensor cores take float32 as three bfloat16s.
    stored: str
    # A packed tile's query heads for each key head, its key heads, and those of an example.
    group: int
    tile_heads: int
    key_heads: int
    # Whether a packed tile has all rows of its heads, and one step all their keys.
    is_one_step: bool
    # Whether at most 8 packed rows exist, so that each thread can skip its second row.
    has_few_rows: bool
    # Whether those rows are float32, and each has a key head to itself.
    is_vector: bool
    has_dead_rows: bool
    has_sinks: bool

    @classmethod
    def of(cls, config: Config, operands: Operands, is_backward: bool) -> Self:
        (_, t, s, n, k, d, e), stored = operands.sizes, operands.query.dtype.name
        dtype, heads = "bfloat16" if stored == "float32" else stored, tile_heads(operands.sizes)
        has_few_rows = t * n // k * heads <= WARP_ROWS // 2
        return cls(
            TokenSpec(dtype, aligned(d, 16), aligned(e, 16), parts=0, shares_keys=False),
            MaskSpec.of(config, operands)._replace(masks_by_head=False, has_real_keys=False),
            ScoreSpec.of(config, operands, learned=() if is_backward else None),
            remainder_bytes=features.remainder_bytes(config),
            rounds_lse=config.rounds_lse,
            has_long_rows=False,
            park_tokens=0,
            stored=stored,
            group=n // k,
            tile_heads=heads,
            key_heads=k,
            is_one_step=max(t * n // k, s) <= WARP_ROWS,
            has_few_rows=has_few_rows,
            is_vector=has_few_rows and stored == "float32" and t * n == k,
            has_dead_rows=is_backward and has_dead_rows(config, operands),
            has_sinks=operands.sinks is not None,
        )
