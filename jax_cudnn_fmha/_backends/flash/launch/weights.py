"""Launches kernels/by_query/weights.cuh, for `return_weights`."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.features import tokens
from jax_cudnn_fmha._backends.flash.heuristics.by_query import weights_kernel
from jax_cudnn_fmha._backends.flash.launch import by_query, common
from jax_cudnn_fmha._backends.flash.schedule import key_lists
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES
from jax_cudnn_fmha._backends.flash.specs import score_hook
from jax_cudnn_fmha._core.problem import Config, Normaliser, Operands
from jax_cudnn_fmha._core.repeats import distinct
from jax_cudnn_fmha._core.token_lists import selection_of
from jax_cudnn_fmha._core.visibility import indices
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Plan, pointers


def _keys_in_place(config: Config, operands: Operands) -> Array:
    """[B, T, G, count, block size]: each entry's keys, or -1 for one that does not count."""
    selection, seen = distinct(selection_of(operands)), key_lists.ranges(config, operands)
    size = min(selection.block_size, operands.sizes.s)
    keys = selection.indices[..., None] * size + indices(size)[None, None, None, None]
    first, end = (seen[name][..., None, None, None] for name in ("firsts", "ends"))
    counts = (first <= keys) & (keys < end)
    if ids := operands.segment_ids:
        of_keys = jnp.take_along_axis(ids.key, keys.reshape(len(keys), -1), axis=1, mode="clip")
        counts &= of_keys.reshape(keys.shape) == ids.query[..., None, None, None]
    return jnp.where(counts, keys, -1)


def plan(gpu: Gpu, config: Config, operands: Operands, normaliser: Normaliser) -> Plan:
    kernel, keys = weights_kernel(gpu, config, operands), _keys_in_place(config, operands)
    rows = keys.reshape(-1, keys.shape[-2] * keys.shape[-1])
    stats = normaliser._asdict()
    arrays = {
        "query": by_query.queries(kernel),
        "key": operands.key,
        "rows": jnp.pad(
            rows, [(0, 0), (0, -rows.shape[1] % key_lists.STEP_KEYS)], constant_values=-1
        ),
        **{name: by_query.by_unit(x, "bnt", kernel.spec.packed_heads) for name, x in stats.items()},
    }
    tasks = key_lists.unit_tiles(operands)
    outputs = {"weights": jax.ShapeDtypeStruct((tasks, arrays["rows"].shape[1]), jnp.float32)}
    arguments = {
        "query": tokens.operand(kernel, "query", arrays),
        "key": by_query.key_maps(kernel)["key"],
        **pointers(arrays | outputs, *stats, "weights"),
        "schedule": key_lists.arguments(kernel, arrays),
        "hook": score_hook(config, operands).members,
    }
    launch = kernel.launch("flash_by_query_weights", arguments, tasks)
    program = common.program_of(kernel, "weights", folder="by_query")
    return Plan(program, arrays, outputs, WORKSPACES, [launch])


def run(gpu: Gpu, config: Config, operands: Operands, normaliser: Normaliser) -> Array:
    """[B, T, G, count]. The kernel gives a sum for each key and each tile of a group's heads."""
    found = launches.run("forward", plan(gpu, config, operands, normaliser), gpu)["weights"]
    keys = _keys_in_place(config, operands)
    *lists, count, size = keys.shape
    by_key = found[:, : count * size].reshape(*lists, -1, count, size).sum(axis=-3)
    return jnp.where(keys >= 0, by_key, 0).sum(axis=-1)
