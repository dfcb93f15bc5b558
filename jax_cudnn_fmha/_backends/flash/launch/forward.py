"""Launches kernels/passes/forward.cuh."""

import jax
from jax import Array

from jax_cudnn_fmha._backends.flash.codegen.source import program_of
from jax_cudnn_fmha._backends.flash.features import masks, scores, tokens
from jax_cudnn_fmha._backends.flash.features.bias import with_sharers_together
from jax_cudnn_fmha._backends.flash.heuristics.choice import forward_variant
from jax_cudnn_fmha._backends.flash.heuristics.tiling import Tile
from jax_cudnn_fmha._backends.flash.schedule import tables
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES, Schedule, band_of
from jax_cudnn_fmha._backends.flash.variant import Variant
from jax_cudnn_fmha._core.problem import Config, Operands, Outputs, blank_outputs
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Plan, Pointer

# The keys and values of the last section take up to a third of an H100's L2 cache.
_LAST_SECTION_BYTES = 2**24


def schedule_of_queries(config: Config, operands: Operands, tile: Tile) -> Schedule:
    b, _, s, n, k, d, e = operands.sizes
    last_key_heads = _LAST_SECTION_BYTES // (s * (d + e) * operands.key.dtype.itemsize)
    sections = n // k, last_key_heads * n // k
    schedule = Schedule(band_of(config, operands.sizes), tile, b, n, *sections)
    return with_sharers_together(schedule, operands)


def arrays_for_queries(
    gpu: Gpu, variant: Variant, config: Config, operands: Operands, schedule: Schedule
) -> dict[str, Array]:
    """All that a block which owns queries reads of the operands."""
    arrays = tokens.as_read(
        gpu, variant, query=operands.query, key=operands.key, value=operands.qkv[2]
    )
    if variant.has_tables:
        arrays |= tables.build(gpu.sms, config, operands, schedule, False)
    arrays |= masks.arrays(config, operands, owns_keys=False) | tables.copies(operands)
    return arrays | scores.arrays(gpu, variant, operands)


def plan(gpu: Gpu, config: Config, operands: Operands) -> Plan:
    variant, (_, _, _, n, k, _, e) = forward_variant(gpu, config, operands), operands.sizes
    tile, blank = variant.tile, jax.eval_shape(lambda: blank_outputs(operands, config))
    outputs = {name: x for name, x in blank._asdict().items() if x is not None}
    schedule = schedule_of_queries(config, operands, tile)
    arrays = arrays_for_queries(gpu, variant, config, operands, schedule)
    arrays |= tokens.in_8_bits(operands) if variant.is_fp8 else {}
    arguments = {
        "query": tokens.operand_map(variant, "query", arrays, tile.rows),
        **{x: tokens.operand_map(variant, x, arrays, tile.columns) for x in ("key", "value")},
        "out": tokens.result_map(variant, "out", blank.out.shape),
        "remainders": tokens.remainders(outputs),
        "lse": Pointer("lse"),
        "offset": Pointer("offset"),
        "scales": tokens.all_scales(arrays),
        "key_units": masks.grid("key_units", arrays),
        "schedule": schedule.arguments(arrays, masks.arguments(arrays)),
        "group": n // k,
        "first_column": 0,
        **scores.arguments(variant, config, operands, arrays),
    }
    launch = variant.launch("flash_forward", variant.resident_blocks(gpu), arguments)
    slices = (
        launch._replace(arguments=arguments | {"first_column": first})
        for first in range(0, e, variant.value_size)
    )
    steps = [step for x in slices for step in schedule.launches(x)]
    return Plan(program_of(variant), arrays, outputs, WORKSPACES, steps)


def run(gpu: Gpu, config: Config, operands: Operands) -> Outputs:
    planned = plan(gpu, config, operands)
    return Outputs(**dict(zip(planned.outputs, launches.run("forward", planned, gpu), strict=True)))
