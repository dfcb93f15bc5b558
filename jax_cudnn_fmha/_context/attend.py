"""Picks a schedule for a strategy and a band, and lays the tokens out for it."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._context import exchange, schedules
from jax_cudnn_fmha._context.autodiff import Plan, differentiable
from jax_cudnn_fmha._context.blocks import Shared
from jax_cudnn_fmha._context.modifiers import Captures, with_modifiers
from jax_cudnn_fmha._context.schedules import Runs
from jax_cudnn_fmha._context.tokens import TOKENS, Run, from_zigzag, to_zigzag
from jax_cudnn_fmha._core.problem import HEAD, Config, Operands
from jax_cudnn_fmha._core.seeds import with_derived_seed
from jax_cudnn_fmha._ops.attend import attend
from jax_cudnn_fmha._ops.manual_axes import vary_together

Strategy = Literal["ring", "all_gather", "all_to_all"]


def _shard(arrays: Any, ids: Array | None, rank: Array) -> Run:
    size = jax.tree.leaves(arrays)[0].shape[TOKENS]
    return Run(
        arrays, None if ids is None else ids[..., None, None], rank * size, (rank + 1) * size
    )


def _by_blocks(
    config: Config,
    operands: Operands,
    captures: Captures,
    sinks: Array | None,
    with_lse: bool,
    axis_name: Any,
    ring: bool,
) -> tuple[Array, Array | None]:
    operands, captures, sinks, rank = vary_together(
        operands, captures, sinks, lax.axis_index(axis_name)
    )
    q_ids, kv_ids = operands.segment_ids or (None, None)
    rows: Runs = (_shard(operands.query, q_ids, rank),)
    keys: Runs = (_shard((operands.key, operands.value), kv_ids, rank),)

    band, size = (config.left, config.right), operands.sizes.t
    if band == (None, 0):
        schedule = schedules.causal_ring if ring else schedules.causal_gather
        rows = to_zigzag(rows[0], axis_name)
        keys = to_zigzag(keys[0], axis_name) if ring else keys
    elif band == (None, None):
        schedule = schedules.full_ring if ring else schedules.full_gather
    else:
        schedule = schedules.window

    zigzag = len(rows) == 2
    plan = Plan(config, axis_name, schedule, zigzag and size % 2 == 1, with_lse)
    shared = Shared(operands.lengths, operands.dropout_seed, operands.scale, captures)
    results = differentiable(plan, (rows, keys, shared, sinks))
    return from_zigzag(results, axis_name, size) if zigzag else results[0]


def _by_heads(
    config: Config,
    operands: Operands,
    captures: Captures,
    sinks: Array | None,
    with_lse: bool,
    axis_name: Any,
) -> tuple[Array, Array | None]:
    operands = exchange.by_heads(operands, axis_name)
    first = lax.axis_index(axis_name) * operands.sizes.n
    operands = with_derived_seed(operands, first)
    sinks, scale = jax.tree.map(
        lambda x: lax.dynamic_slice_in_dim(x, first, operands.sizes.n, -1), (sinks, operands.scale)
    )
    operands = operands._replace(scale=scale)
    config, operands = with_modifiers(config, operands, captures, {HEAD: first})
    out, lse, _ = attend(config, operands, sinks, with_lse)
    results = out, None if lse is None else lse.swapaxes(-1, -2)[..., None]
    return jax.tree.map(lambda x: exchange.by_tokens(x, axis_name), results)


@functools.partial(jax.jit, static_argnums=(0, 4, 5, 6))
def attend_across(
    config: Config,
    operands: Operands,
    captures: Captures,
    sinks: Array | None,
    with_lse: bool,
    axis_name: Any,
    strategy: Strategy,
) -> Array | tuple[Array, Array]:
    """Attends from one device's tokens. Band, lengths and modifiers are the whole sequence's."""
    problem = config, operands, captures, sinks, with_lse, axis_name
    if strategy == "all_to_all":
        out, lse = _by_heads(*problem)
    else:
        out, lse = _by_blocks(*problem, strategy == "ring")
    return out if lse is None else (out, lse[..., 0].astype(jnp.float32))
