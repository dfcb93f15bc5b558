"""The arrays and arguments of kernels/score/scores.cuh: a hook, a score_mod, a bias and dropout."""

from collections.abc import Mapping
from typing import Any

from jax import Array

from jax_cudnn_fmha._backends.flash.codegen import terms
from jax_cudnn_fmha._backends.flash.features import bias, masks
from jax_cudnn_fmha._backends.flash.variant import Variant, score_hook
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._core.block_mask import Pair
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Pointer


def reach(variant: Variant, operands: Operands) -> Pair:
    """Of the queries and the keys that the tiles hold."""
    tile = variant.tile[:: -1 if variant.gives.owns_keys else 1]
    queries, keys = map(aligned, (operands.sizes.t, operands.sizes.s), tile)
    return queries, keys


def term_arrays(variant: Variant, operands: Operands) -> list[Array]:
    if (inputs := operands.score_mod) is None:
        return []
    size = operands.sizes.t, operands.sizes.s
    return [terms.computed(x, inputs, size, reach(variant, operands)) for x in variant.terms]


def arrays(gpu: Gpu, variant: Variant, operands: Operands) -> dict[str, Array]:
    in_tiles = variant.bias is not None and variant.bias.tile_entry_bytes > 0
    found = {
        "bias": bias.as_read(operands) if in_tiles else operands.bias,
        "head_scales": None if operands.scale is None else operands.scale[..., None, None],
        "dropout_keys": operands.dropout and operands.dropout.keys,
    }
    if operands.dropout_mask is not None:
        blocks = masks.pack(gpu, operands.dropout_mask)
        found["dropout_bits"] = blocks.key_bits if variant.gives.owns_keys else blocks.query_bits
    given = {name: x for name, x in found.items() if x is not None}
    return given | terms.named("score_terms", term_arrays(variant, operands))


def arguments(
    variant: Variant, config: Config, operands: Operands, given: Mapping[str, Array]
) -> dict[str, Any]:
    """The last two members of a kernel's arguments."""
    starts = [terms.origin(x.side, reach(variant, operands)) * x.entries for x in variant.terms]
    dropout = {
        "bits": masks.grid("dropout_bits", given),
        "keys": Pointer("dropout_keys") if "dropout_keys" in given else None,
        "heads": operands.sizes.n,
        "factor": 1 / (1 - config.dropout_rate),
    }
    return {
        "scores": {
            **terms.named("terms", terms.arguments("score_terms", given, starts)),
            "bias": masks.grid("bias", given),
            "head_scales": masks.grid("head_scales", given),
            "dropout": dropout,
            "hook": score_hook(config, operands).members,
        },
        "bias": variant.bias and variant.bias.map(variant.tile, variant.gives.owns_keys),
    }
