"""Launches kernels/backward.cuh, between the two kernels of kernels/query_rows.cuh."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_fmha._backends.flash.schedule import band_of, work_order
from jax_cudnn_fmha._backends.flash.variant import (
    CONSUMER_THREADS,
    SHARED_BYTES,
    THREADS,
    WARP_ROWS,
    choose_variant,
    panels_of,
    score_hook,
)
from jax_cudnn_fmha._core.problem import Config, Cotangents, Gradients, Operands, Outputs
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Launch, Plan, Pointer

# In steps: what a tile of keys costs besides its own, and what summing its dK and dV adds.
_TILE_STEPS, _SUM_STEPS = 3, 3
# Blocks of unequal length drift apart, and then miss the L2 cache. This share of the time is lost
# for each step between neighbours. Folding avoids it, but costs each tile about a step.
_LOSS_PER_STEP = 0.03


class Blocks(NamedTuple):
    """How the work on one key head is shared out."""

    # Among how many blocks its group of query heads is split.
    splits: int
    # Whether a block takes a tile of keys from each end.
    folded: bool


def _is_ramp(counts: np.ndarray) -> bool:
    """As under a causal mask."""
    return len(counts) > 1 and bool((np.diff(counts) < 0).all())


def choose_blocks(key_heads: int, group: int, counts: np.ndarray, sms: int) -> Blocks:
    """`counts` has the tiles of queries for each tile of keys. Few keys alone leave SMs idle."""

    def duration(blocks: Blocks) -> float:
        heads = group // blocks.splits
        steps = counts * heads + _TILE_STEPS + _SUM_STEPS * (blocks.splits > 1)
        if blocks.folded:
            steps = (steps + steps[::-1] + 2)[: math.ceil(len(steps) / 2)]
        elif _is_ramp(counts):
            steps = steps * (1 + _LOSS_PER_STEP * steps.mean() / sms)
        waves = key_heads * blocks.splits * len(steps) / sms
        # Short blocks fill the gaps that long ones leave, but equal blocks run in whole waves.
        idle = (math.ceil(waves) - waves) * np.quantile(steps, 0.1)
        return max(steps.max(), waves * steps.mean() + idle)

    splits = (x for x in range(1, group + 1) if group % x == 0)
    foldings = (False, True) if _is_ramp(counts) else (False,)
    return min(itertools.starmap(Blocks, itertools.product(splits, foldings)), key=duration)


def plan(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Plan:
    variant, dtype = choose_variant("backward", config, operands), operands.query.dtype
    b, t, s, n, k, d, e = operands.sizes
    band = band_of(config, operands.sizes).transposed()
    query_tiles, key_tiles = math.ceil(t / variant.queries), math.ceil(s / variant.keys)
    counts = band.tile_counts(variant.keys, variant.queries)
    splits, folded = choose_blocks(b * k, n // k, counts, gpu.sms)
    # Only unequal blocks need a last section, which then spans two waves.
    last_heads = 2 * gpu.sms // key_tiles if _is_ramp(counts) and not folded else 1
    order = work_order(b, k * splits, math.ceil(key_tiles / (1 + folded)), 1, last_heads)

    rows = {"tokens": t, "heads": n, "tiles": query_tiles}
    workspace = {"stats": Pointer("stats"), "sums": Pointer("sums")}
    prepare = {
        **{name: Pointer(name) for name in ("out", "d_out", "lse")},
        "d_lse": Pointer("lse" if cotangents.lse is None else "d_lse"),
        **workspace,
        "rows": rows,
        "has_d_lse": cotangents.lse is not None,
    }
    differentiate = {
        "query": panels_of("query", variant.queries),
        "key": panels_of("key", variant.keys),
        "value": panels_of("value", variant.keys),
        "d_out": panels_of("d_out", variant.queries),
        "d_key": panels_of("d_key", WARP_ROWS),
        "d_value": panels_of("d_value", WARP_ROWS),
        **workspace,
        "order": order._asdict(),
        "band": band._asdict(),
        "splits_per_group": splits,
        "heads_per_split": n // k // splits,
        "query_tiles": query_tiles,
        "key_tiles": key_tiles,
        "period": int(counts.max()),
        "scale": config.scale,
        "hook": score_hook(config).members,
    }
    finish = {
        "sums": Pointer("sums"),
        "d_query": Pointer("d_query"),
        "rows": rows,
        "scale": config.scale,
    }
    return Plan(
        variant.program,
        inputs={
            "query": operands.query,
            "key": operands.key,
            "value": operands.value,
            "out": outputs.out,
            "lse": outputs.lse,
            "d_out": cotangents.out,
            **({} if cotangents.lse is None else {"d_lse": cotangents.lse}),
        },
        outputs={
            "d_query": jax.ShapeDtypeStruct((b, t, n, d), dtype),
            "d_key": jax.ShapeDtypeStruct((b, s, k * splits, d), dtype),
            "d_value": jax.ShapeDtypeStruct((b, s, k * splits, e), dtype),
        },
        workspaces={
            "stats": jax.ShapeDtypeStruct((b, n, query_tiles, 2, variant.queries), jnp.float32),
            "sums": jax.ShapeDtypeStruct((b, n, query_tiles, variant.queries, d), jnp.float32),
        },
        launches=[
            Launch("flash_prepare", b * n * query_tiles, CONSUMER_THREADS, prepare),
            Launch("flash_backward", order.size, THREADS, differentiate, SHARED_BYTES),
            Launch("flash_finish", b * n * query_tiles, CONSUMER_THREADS, finish),
        ],
    )


def _summed_over_splits(parts: Array, primal: Array) -> Array:
    if parts.shape == primal.shape:
        return parts
    parts = parts.reshape(*primal.shape[:-1], -1, primal.shape[-1])
    return parts.sum(axis=-2, dtype=jnp.float32).astype(primal.dtype)


def run(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    results = launches.run("backward", plan(gpu, config, operands, outputs, cotangents), gpu)
    d_query, d_key, d_value = map(_summed_over_splits, results, operands.qkv)
    return Gradients(d_query, d_key, d_value)
