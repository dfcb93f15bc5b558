"""Launches the kernels of kernels/by_query/, each of which takes a query's heads as its rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.features import (
    caches,
    float32,
    masks,
    scores,
    sums,
    term_sums,
    tokens,
)
from jax_cudnn_fmha._backends.flash.heuristics import by_query
from jax_cudnn_fmha._backends.flash.launch import common
from jax_cudnn_fmha._backends.flash.launch.prepare_finish import with_prepare
from jax_cudnn_fmha._backends.flash.schedule import key_lists
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES
from jax_cudnn_fmha._backends.flash.specs import ByQueryKernel, score_hook
from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS
from jax_cudnn_fmha._core.kv_cache import stored_arrays
from jax_cudnn_fmha._core.partials import Partial, merge
from jax_cudnn_fmha._core.problem import (
    Config,
    Cotangents,
    Gradients,
    Operands,
    Outputs,
    blank_outputs,
    map_arrays,
)
from jax_cudnn_fmha._core.sinks import after_sinks
from jax_cudnn_fmha._core.token_lists import packed_heads
from jax_cudnn_fmha._runtime import launches, nvrtc
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Plan, Pointer, pointers, present, view_members

# The two warpgroups of the backward kernel take half a tile's keys each.
_HALF_TILE = 32


def by_unit(array: Array, axes: str, packed: int) -> Array:
    """Makes each query's sets of packed heads the batch, and those heads the tokens of one head."""
    by_token = array.swapaxes(1, 2) if axes.startswith("bnt") else array
    units = by_token.reshape(-1, packed, 1, *array.shape[3:])
    return units.swapaxes(1, 2) if axes.startswith("bnt") else units


def _by_token(array: Array, axes: str, operands: Operands) -> Array:
    """The inverse of `by_unit`."""
    by_token = array.reshape(*operands.query.shape[:3], *array.shape[3:])
    return by_token.swapaxes(1, 2) if axes.startswith("bnt") else by_token


def queries(kernel: ByQueryKernel) -> Array:
    return by_unit(kernel.operands.query, "btnd", kernel.spec.packed_heads)


def key_maps(kernel: ByQueryKernel) -> dict[str, Any]:
    """A KeyMap and a ValueMap, over the buffers of `stored_arrays`."""
    views = caches.views(kernel.config, kernel.operands)

    def members(name: str) -> dict[str, Any]:
        scales = views.get(f"{name}_scale")
        return {
            "entries": view_members(views[name]),
            "scales": view_members(scales and scales.broadcasting()),
        }

    return {name: members(name) for name in ("key", "value")}


def _blank_lists(config: Config, operands: Operands) -> tuple[Plan, dict[str, Array]]:
    listing = key_lists.plan(config, operands)
    return listing, {name: jnp.zeros(x.shape, x.dtype) for name, x in listing.outputs.items()}


def _run(pass_name: str, plans: list[Plan], gpu: Gpu) -> dict[str, Array]:
    """The lists are a call of their own, which XLA shares among passes and layers."""
    nvrtc.compile_together([x.program for x in plans], gpu)
    listing, main = plans
    lists = launches.run("forward", listing, gpu)
    return launches.run(pass_name, main._replace(inputs={**main.inputs, **lists}), gpu)


def forward_plans(gpu: Gpu, config: Config, operands: Operands) -> list[Plan]:
    kernel, splits = (
        by_query.forward_kernel(gpu, config, operands),
        by_query.splits(gpu, config, operands),
    )
    listing, lists = _blank_lists(config, operands)
    arrays = {"query": queries(kernel), **stored_arrays(operands), **lists}
    of_splits = operands._replace(query=jnp.repeat(arrays["query"], splits, axis=0))
    outputs = present(**jax.eval_shape(lambda: blank_outputs(of_splits, config))._asdict())
    arguments = {
        "query": tokens.operand(kernel, "query", arrays),
        **key_maps(kernel),
        "out": tokens.for_threads("out", outputs),
        "remainders": tokens.remainders(outputs),
        **pointers(outputs, "lse", "offset"),
        "scales": float32.all_scales(arrays),
        "key_units": masks.grid("key_units", arrays),
        "schedule": key_lists.arguments(kernel, arrays, splits),
        "group": 1,
        "first_column": 0,
        **scores.arguments(kernel, arrays),
    }
    launch = kernel.launch(
        "flash_by_query_forward", arguments, key_lists.unit_tiles(operands) * splits
    )
    program = common.program_of(kernel, "forward", folder="by_query")
    return [listing, Plan(program, arrays, outputs, WORKSPACES, [launch])]


def forward(gpu: Gpu, config: Config, operands: Operands) -> Outputs:
    parts = Outputs(**_run("forward", forward_plans(gpu, config, operands), gpu))
    if (splits := by_query.splits(gpu, config, operands)) > 1:
        each = (jax.tree.map(lambda x, i=i: x[i::splits], parts) for i in range(splits))
        parts = merge(*map(Partial.of, each)).outputs
    outputs = after_sinks(
        map_arrays(functools.partial(_by_token, operands=operands), parts), operands.sinks
    )
    return outputs._replace(out=outputs.out.astype(operands.query.dtype))


def backward_plans(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> list[Plan]:
    kernel, (listing, lists) = (
        by_query.backward_kernel(gpu, config, operands),
        _blank_lists(config, operands),
    )
    in_units = functools.partial(by_unit, packed=packed_heads(operands))
    outputs = map_arrays(in_units, outputs)
    cotangents = map_arrays(in_units, cotangents)
    arrays = {"query": queries(kernel), "d_out": cotangents.out, **stored_arrays(operands), **lists}
    factor = max(config.scale, 1.0)
    each = sums.of_keys(kernel, factor, factor)
    own = {name: x for name, x in each.items() if name.removeprefix("d_") in arrays}
    results = {
        f"d_{x}": jax.ShapeDtypeStruct(arrays[x].shape, arrays[x].dtype)
        for x in tokens.QKV
        if x in arrays
    }
    arguments = {
        **{name: tokens.operand(kernel, name, arrays) for name in ("query", "d_out")},
        **key_maps(kernel),
        "stats": Pointer("stats"),
        "d_query": tokens.for_threads("d_query", results),
        **{name: Pointer(own[name].name) if name in own else None for name in ("d_key", "d_value")},
        "schedule": key_lists.arguments(kernel, arrays),
        "of_d_scores": config.scale / factor,
        "of_probs": 1 / factor,
        "of_gradients": factor,
        "hook": score_hook(config, operands).members,
    }
    steps = [
        *(term_sums.clearing(x.name, x.buffer) for x in own.values()),
        kernel.launch("flash_by_query_backward", arguments, key_lists.unit_tiles(operands)),
        *(sums.finish(kernel, *x, results) for x in own.items()),
    ]
    widths = [
        _HALF_TILE,
        max(kernel.spec.tokens.head_size // (2 * PANEL_COLUMNS) * PANEL_COLUMNS, _HALF_TILE),
    ]
    program = common.program_of(kernel, "backward", widths, folder="by_query")
    workspaces = WORKSPACES | {x.name: x.buffer for x in own.values()}
    main = Plan(program, arrays, results, workspaces, steps)
    return [listing, with_prepare(main, kernel, outputs, cotangents)]


def backward(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    found = _run("backward", backward_plans(gpu, config, operands, outputs, cotangents), gpu)
    return Gradients(
        found["d_query"].reshape(operands.query.shape), found["d_key"], found.get("d_value")
    )
