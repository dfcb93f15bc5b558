"""Turns a `mask_mod` into an array, for a backend that cannot run it."""

import math

from jax import Array

from jax_cudnn_fmha._backends.shared.rewriting import rewriting
from jax_cudnn_fmha._core.modifiers.grid import inputs_read, kept_by, varying_axes
from jax_cudnn_fmha._core.problem import ROW, Config, Operands
from jax_cudnn_fmha._core.visibility import indices

MOST_ENTRIES = 2**30
TOO_LARGE = "as an array it would have over 2^30 entries"


def is_too_large(config: Config, operands: Operands) -> bool:
    """Whether the array would be so large that the blockwise backend, which needs none, is best."""
    assert config.mask_mod and operands.mask_mod
    b, t, s, n, *_ = operands.sizes
    varies = varying_axes(inputs_read(config.mask_mod), operands.mask_mod)
    given = (1,) * 4 if operands.mask is None else operands.mask.shape
    sizes = zip((b, n, t, s), varies, given, strict=True)
    return math.prod(full if moves else size for full, moves, size in sizes) > MOST_ENTRIES


def keys_kept_by_rule(config: Config, operands: Operands) -> Array | None:
    """[B or 1, S], for a mask_mod that ignores the query. The keys that it hides are padding."""
    if not (config.mask_mod and operands.mask_mod) or ROW in inputs_read(config.mask_mod):
        return None
    kept = kept_by(config.mask_mod, operands.mask_mod, indices(1), indices(operands.sizes.s))
    return kept.any(axis=(1, 2))


@rewriting
def mask_mod_as_array(config: Config, operands: Operands) -> tuple[Config, Operands]:
    assert config.mask_mod and operands.mask_mod
    _, t, s, *_ = operands.sizes
    mask = kept_by(config.mask_mod, operands.mask_mod, indices(t), indices(s))
    mask = mask if operands.mask is None else mask & operands.mask
    operands = operands._replace(mask=mask, mask_mod=None, block_mask=None)
    return config.replace(mask_mod=None), operands
