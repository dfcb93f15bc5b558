"""The arrays and arguments of kernels/score/scores.cuh: a hook, a score_mod, a bias and dropout."""

from collections.abc import Mapping
from typing import Any

from jax import Array

from jax_cudnn_fmha._backends.flash.codegen import terms
from jax_cudnn_fmha._backends.flash.features import masks
from jax_cudnn_fmha._backends.flash.specs import AnyKernel, bias, score_hook
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._core.block_mask import Pair
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Pointer


def reach(kernel: AnyKernel, operands: Operands) -> Pair:
    """The numbers of queries and keys, rounded up to whole tiles."""
    tile = kernel.tiling.tile[:: -1 if kernel.spec.is_key_stationary else 1]
    queries, keys = map(aligned, (operands.sizes.t, operands.sizes.s), tile)
    return queries, keys


def term_arrays(kernel: AnyKernel, operands: Operands) -> list[Array]:
    size, inputs = (operands.sizes.t, operands.sizes.s), operands.score_mod
    if inputs is None:
        return []
    return [
        terms.computed(x, inputs, size, reach(kernel, operands)) for x in kernel.spec.scores.terms
    ]


def arrays(gpu: Gpu, kernel: AnyKernel, operands: Operands) -> dict[str, Array]:
    in_tiles = kernel.tiling.bias_stages > 0
    found = {
        "bias": bias.as_read(operands) if in_tiles else operands.bias,
        "head_scales": None if operands.scale is None else operands.scale[..., None, None],
        "dropout_keys": operands.dropout and operands.dropout.keys,
    }
    if operands.dropout_mask is not None:
        blocks = masks.pack(gpu, operands.dropout_mask)
        found["dropout_bits"] = (
            blocks.key_bits if kernel.spec.is_key_stationary else blocks.query_bits
        )
    given = {name: x for name, x in found.items() if x is not None}
    return given | terms.named("score_terms", term_arrays(kernel, operands))


def arguments(
    kernel: AnyKernel, config: Config, operands: Operands, given: Mapping[str, Array]
) -> dict[str, Any]:
    """The members `scores` and `bias`, which come last in a kernel's arguments."""
    starts = [
        terms.origin(x.side, reach(kernel, operands)) * x.entries for x in kernel.spec.scores.terms
    ]
    bias_map, (spec, tiling) = None, kernel
    if spec.scores.bias and tiling.bias_stages:
        bias_map = spec.scores.bias.tma_map(given["bias"], tiling.tile, spec.is_key_stationary)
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
        "bias": bias_map,
    }
