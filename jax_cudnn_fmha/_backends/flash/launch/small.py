"""Launches kernels/small/forward.cuh and backward.cuh."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.features import caches, masks, scores, tokens
from jax_cudnn_fmha._backends.flash.heuristics import small
from jax_cudnn_fmha._backends.flash.launch import common, decode_plan
from jax_cudnn_fmha._backends.flash.launch.prepare_finish import with_prepare
from jax_cudnn_fmha._backends.flash.schedule import tables
from jax_cudnn_fmha._backends.flash.schedule.order import band_of
from jax_cudnn_fmha._backends.flash.specs import SmallKernel
from jax_cudnn_fmha._core.kv_cache import stored_arrays
from jax_cudnn_fmha._core.problem import Cotangents, Outputs, blank_outputs
from jax_cudnn_fmha._runtime.launches import (
    Launch,
    Plan,
    Pointer,
    Shapes,
    pointers,
    present,
    view_members,
)


def _arrays(kernel: SmallKernel) -> dict[str, Array]:
    _, config, operands, spec, _ = kernel
    arrays = present(query=operands.query, mask=operands.mask) | stored_arrays(operands)
    arrays |= tables.copies(operands)
    if spec.masks.has_bands:
        arrays["bands"] = jnp.concatenate(tables.bands(config, operands, kernel.sizes.b), axis=1)
    return arrays | decode_plan.rule_arrays(config, operands) | scores.arrays(kernel)


def _inputs(kernel: SmallKernel, arrays: Mapping[str, Array]) -> dict[str, Any]:
    """The members of SmallInputs."""
    cache = caches.views(kernel.config, kernel.operands)
    return {
        "query": tokens.for_threads("query", arrays),
        **{name: view_members(cache[name]) for name in ("key", "value")},
        **pointers(arrays, "bands", "bias_copies"),
        "band": band_of(kernel.config, kernel.sizes)._asdict(),
        "mask": masks.grid("mask", arrays),
        "rule": decode_plan.rule_arguments(arrays),
        "packed_tiles": small.packed_tiles(kernel.sizes),
        "row_tiles": small.row_tiles(kernel.sizes),
    }


def _plan(
    kernel: SmallKernel, pass_name: str, own: Mapping[str, Any], outputs: Shapes, **more: Array
) -> Plan:
    """`own` has the arguments between the inputs and the scores."""
    arrays, splits, warps = _arrays(kernel), kernel.tiling.splits, kernel.tiling.threads // 32
    launch = Launch(
        f"flash_small_{pass_name}",
        math.ceil(small.packed_tiles(kernel.sizes) * splits / warps),
        kernel.tiling.threads,
        {"in": _inputs(kernel, arrays), **own, **scores.arguments(kernel, arrays)},
        kernel.tiling.shared_bytes,
        cluster=math.ceil(splits / warps),
    )
    program = common.program_of(kernel, pass_name, folder="small")
    return Plan(program, arrays | more, outputs, {}, [launch])


def forward_plan(kernel: SmallKernel) -> Plan:
    blank = jax.eval_shape(lambda: blank_outputs(kernel.operands, kernel.config))
    outputs = present(**blank._asdict())
    own = {"out": tokens.for_threads("out", outputs), "remainders": tokens.remainders(outputs)}
    sinks = kernel.operands.sinks
    more = {} if sinks is None else {"sinks": sinks[..., None, None]}
    rest = pointers(outputs, "lse", "offset") | {"sinks": masks.grid("sinks", more)}
    return _plan(kernel, "forward", own | rest, outputs, **more)


def backward_plan(kernel: SmallKernel, outputs: Outputs, cotangents: Cotangents) -> Plan:
    gradients = common.gradient_buffers(kernel, kernel.sizes.k)
    given, prepares = {"d_out": cotangents.out}, kernel.spec.stored != "float32"
    if not prepares:
        given |= present(**outputs._asdict(), d_lse=cotangents.lse)
    own = {
        **{name: tokens.for_threads(name, given) for name in ("d_out", "out")},
        **{name: view_members(tokens.view_of(kernel, name, gradients)) for name in gradients},
        "stats": Pointer("stats") if prepares else None,
        **pointers(given, "lse", "offset", "d_lse"),
        "scale": kernel.config.scale,
    }
    plan = _plan(kernel, "backward", own, gradients, **given)
    return with_prepare(plan, kernel, outputs, cotangents) if prepares else plan
