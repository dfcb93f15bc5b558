"""Launches kernels/examine.cuh, and hands a mask's arrays to the passes."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.generator import mask_mod as generator
from jax_cudnn_fmha._backends.flash.generator import terms
from jax_cudnn_fmha._backends.flash.source import KERNELS
from jax_cudnn_fmha._core.cells import CELL_WORDS, Pair, cell_counts
from jax_cudnn_fmha._core.problem import Cells, Config, MaskSource, Modifier, Operands
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Launch, Plan, Pointer
from jax_cudnn_fmha._runtime.nvrtc import Program

# As in kernels/examine.cuh.
_WARPS = 4
# So many warps fill an SM several times over. With fewer, each reuses its keys' terms for longer.
_WARPS_PER_SM = 64


def grid(name: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The members of a Grid."""
    data, shape = (Pointer(name), arrays[name].shape) if name in arrays else (None, (0,) * 4)
    return {
        "data": data,
        **dict(zip(("batch", "heads", "rows", "columns"), shape[:4], strict=True)),
    }


def _term_arguments(given: Mapping[str, Array]) -> dict[str, Any]:
    return terms.named("terms", terms.arguments("terms", given))


def _program(mask_mod: Modifier | None) -> Program:
    lines = ['#define FMHA_ELEMENT "bf16"', *generator.lines(mask_mod), '#include "examine.cuh"']
    return Program("\n".join(lines), KERNELS)


def packing_plan(mask: Array) -> Plan:
    b, n, t, s = mask.shape
    rows, columns = cell_counts((t, s))
    outputs = {
        "kinds": jax.ShapeDtypeStruct((b, n, rows, columns), jnp.int8),
        "query_bits": jax.ShapeDtypeStruct((b, n, rows, columns, CELL_WORDS), jnp.uint32),
        "key_bits": jax.ShapeDtypeStruct((b, n, columns, rows, CELL_WORDS), jnp.uint32),
    }
    inputs = {"mask": mask}
    arguments = {"mask": grid("mask", inputs), **{name: grid(name, outputs) for name in outputs}}
    blocks = math.ceil(outputs["kinds"].size / _WARPS)
    launch = Launch("flash_pack", blocks, 32 * _WARPS, arguments)
    return Plan(_program(None), inputs, outputs, {}, [launch])


def classifying_plan(gpu: Gpu, mask_mod: Modifier, source: MaskSource, size: Pair) -> Plan:
    inputs, (rows, columns) = generator.term_arrays(mask_mod, source, size), cell_counts(size)
    b, n = source.along_heads(jnp.shape)
    outputs = {"kinds": jax.ShapeDtypeStruct((b, n, rows, columns), jnp.int8)}
    splits = min(math.ceil(gpu.sms * _WARPS_PER_SM / (b * n * columns)), rows)
    arguments = {
        "kinds": grid("kinds", outputs),
        **_term_arguments(inputs),
        "queries": size[0],
        "keys": size[1],
        "splits": splits,
    }
    launch = Launch(
        "flash_classify", math.ceil(b * n * columns * splits / _WARPS), 32 * _WARPS, arguments
    )
    return Plan(_program(mask_mod), inputs, outputs, {}, [launch])


def pack(gpu: Gpu, mask: Array) -> Cells:
    return Cells(*launches.run("forward", packing_plan(mask), gpu))


def classify(gpu: Gpu, mask_mod: Modifier, source: MaskSource, size: Pair) -> Cells:
    return Cells(*launches.run("forward", classifying_plan(gpu, mask_mod, source, size), gpu))


def arrays(config: Config, operands: Operands, owns_keys: bool) -> dict[str, Array]:
    """What the kernels of a pass read in their partial tiles."""
    bits = operands.key_bits if owns_keys else operands.query_bits
    found = {} if bits is None else {"cell_bits": bits}
    if config.mask_mod is None or operands.cell_kinds is None:
        return found
    _, t, s, *_ = operands.sizes
    found["kinds"] = operands.cell_kinds
    return found | generator.term_arrays(config.mask_mod, operands.mask_mod_source, (t, s))


def arguments(given: Mapping[str, Array]) -> dict[str, Any]:
    """The members of Masks."""
    return {
        "kinds": grid("kinds", given),
        "bits": grid("cell_bits", given),
        **_term_arguments(given),
    }
