"""Launches kernels/mask/examine.cuh, and hands a mask's arrays to the passes."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.flash.codegen import mask_mod as generator
from jax_cudnn_fmha._backends.flash.codegen import terms
from jax_cudnn_fmha._backends.flash.codegen.source import program
from jax_cudnn_fmha._backends.flash.specs import AnyKernel
from jax_cudnn_fmha._backends.shared.dense_mask import keys_kept_by_rule
from jax_cudnn_fmha._core.block_mask import MASK_BLOCK, MASK_BLOCK_WORDS, Pair, block_counts
from jax_cudnn_fmha._core.problem import Config, MaskBlocks, MaskSource, Modifier, Operands
from jax_cudnn_fmha._core.sharing import spread
from jax_cudnn_fmha._core.visibility import indices
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Launch, Plan, Pointer, present
from jax_cudnn_fmha._runtime.nvrtc import Program

# As in kernels/mask/examine.cuh.
_WARPS = 4
# Warps of flash_classify for each SM. This fills it several times over, and more would each reuse
# their keys' terms less.
_WARPS_PER_SM = 64
# GEMMs of entries up to this size stay finite.
_LARGEST_HARMLESS = 2.0**32


def grid(name: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The members of a Grid."""
    data, shape = (Pointer(name), arrays[name].shape) if name in arrays else (None, (0,) * 4)
    axes = "batch", "heads", "rows", "columns"
    return {"data": data, **dict(zip(axes, shape[:4], strict=True))}


def _program(mask_mod: Modifier | None) -> Program:
    return program("bfloat16", generator.lines(mask_mod), "mask/examine")


def packing_plan(mask: Array) -> Plan:
    b, n, t, s = mask.shape
    rows, columns = block_counts((t, s))
    outputs = {
        "kinds": jax.ShapeDtypeStruct((b, n, rows, columns), jnp.int8),
        "query_bits": jax.ShapeDtypeStruct((b, n, rows, columns, MASK_BLOCK_WORDS), jnp.uint32),
        "key_bits": jax.ShapeDtypeStruct((b, n, columns, rows, MASK_BLOCK_WORDS), jnp.uint32),
    }
    inputs = {"mask": mask}
    arguments = {"mask": grid("mask", inputs), **{name: grid(name, outputs) for name in outputs}}
    blocks = math.ceil(outputs["kinds"].size / _WARPS)
    launch = Launch("flash_pack", blocks, 32 * _WARPS, arguments)
    return Plan(_program(None), inputs, outputs, {}, [launch])


def classifying_plan(gpu: Gpu, mask_mod: Modifier, source: MaskSource, size: Pair) -> Plan:
    assert source.mask_mod
    inputs = generator.term_arrays(mask_mod, source.mask_mod, size)
    rows, columns = block_counts(size)
    b, n = source.along_heads(jnp.shape)
    outputs = {"kinds": jax.ShapeDtypeStruct((b, n, rows, columns), jnp.int8)}
    splits = min(math.ceil(gpu.sms * _WARPS_PER_SM / (b * n * columns)), rows)
    arguments = {
        "kinds": grid("kinds", outputs),
        "terms": terms.arguments("terms", inputs),
        "queries": size[0],
        "keys": size[1],
        "splits": splits,
    }
    blocks = math.ceil(b * n * columns * splits / _WARPS)
    launch = Launch("flash_classify", blocks, 32 * _WARPS, arguments)
    return Plan(_program(mask_mod), inputs, outputs, {}, [launch])


def pack(gpu: Gpu, mask: Array) -> MaskBlocks:
    return MaskBlocks(**launches.run("forward", packing_plan(mask), gpu))


def classify(gpu: Gpu, mask_mod: Modifier, source: MaskSource, size: Pair) -> MaskBlocks:
    return MaskBlocks(**launches.run("forward", classifying_plan(gpu, mask_mod, source, size), gpu))


def _seen_in_bits(key_bits: Array) -> Array:
    """Which keys some query sees, [B, keys in whole mask blocks]. It reads bits, not bytes."""
    words = lax.reduce_or(key_bits, (1, 3))
    # The axes are mask block, warp, row and lane of a quad. A word's halves are two rows.
    words = lax.reduce_or(words.reshape(len(words), -1, 1, 8, 4), (4,))
    return (jnp.concatenate([words & 0xFFFF, words >> 16], axis=2) != 0).reshape(len(words), -1)


def real_keys(config: Config, operands: Operands) -> Array | None:
    """[B or 1, S]: false for the keys that the masks hide from every query, which are padding."""
    mask, keys, seen = operands.mask, operands.sizes.s, []
    key_bits = operands.block_mask and operands.block_mask.key_bits
    if operands.block_mask and operands.block_mask.real_keys is not None:
        seen.append(operands.block_mask.real_keys)
    elif mask is not None and key_bits is not None:
        is_small = mask.shape[2] < MASK_BLOCK or mask.shape[3] == 1
        seen.append(mask.any(axis=(1, 2)) if is_small else _seen_in_bits(key_bits)[:, :keys])
    if (by_rule := keys_kept_by_rule(config, operands)) is not None:
        seen.append(by_rule)
    return functools.reduce(jnp.logical_and, seen, jnp.ones((1, keys), bool)) if seen else None


def harmless_keys(config: Config, operands: Operands) -> Array | None:
    """As `real_keys`, but also true for padding that is finite, which P = 0 keeps out of results.

    A mask by key may hide some keys in every tile. Beside many queries, reading all keys once costs
    less than clearing those tiles.
    """
    is_real, kinds = real_keys(config, operands), operands.block_mask and operands.block_mask.kinds
    if is_real is None or kinds is None or kinds.shape[2] > 1 or operands.sizes.t <= MASK_BLOCK:
        return is_real
    largest = min(_LARGEST_HARMLESS, float(jnp.finfo(operands.key.dtype).max))
    keys, values = ((jnp.abs(x) <= largest).all(axis=(2, 3)) for x in operands.qkv[1:])
    return is_real | spread(keys & values, operands.key_sharing)


def padded_tiles(is_real: Array, columns: int) -> Array:
    """[B or 1, tiles]: whether a tile holds a key that is padding."""
    hidden = jnp.pad(~is_real, [(0, 0), (0, -is_real.shape[1] % columns)])
    return hidden.reshape(len(hidden), -1, columns).any(axis=-1)


def bits_for(kernel: AnyKernel, blocks: MaskBlocks) -> Array | None:
    return blocks.key_bits if kernel.spec.is_key_stationary else blocks.query_bits


def _kinds_for_kernels(blocks: MaskBlocks) -> Array:
    """A block mask that has diagonals is read by those."""
    if blocks.diagonals is None:
        return blocks.kinds
    rows, diagonals = map(indices, blocks.diagonals.shape[-2:])
    return blocks.at(rows[:, None], rows[:, None] + diagonals[None] - len(diagonals) // 2)


def arrays(kernel: AnyKernel) -> dict[str, Array]:
    """The mask arrays that the kernel reads in its partial tiles."""
    config, operands, blocks = kernel.config, kernel.operands, kernel.operands.block_mask
    found = present(mask_bits=blocks and bits_for(kernel, blocks))
    if (is_real := real_keys(config, operands)) is not None:
        found["real_keys"] = is_real[:, None, None]
    if not (config.mask_mod and operands.mask_mod and blocks):
        return found
    _, t, s, *_ = operands.sizes
    found["kinds"] = _kinds_for_kernels(blocks)
    return found | generator.term_arrays(config.mask_mod, operands.mask_mod, (t, s))


def arguments(given: Mapping[str, Array]) -> dict[str, Any]:
    """The members of Masks."""
    return {
        "kinds": grid("kinds", given),
        "bits": grid("mask_bits", given),
        "real_keys": grid("real_keys", given),
        "terms": terms.arguments("terms", given),
    }
