"""Picks a schedule, and makes its two passes one differentiable function."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._context import schedules
from jax_cudnn_fmha._context.blocks import Blocks, Returning, Shared
from jax_cudnn_fmha._context.schedules import Results, Runs
from jax_cudnn_fmha._context.tokens import TOKENS, Run, from_zigzag, to_zigzag
from jax_cudnn_fmha._core.partials import Partial
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._ops.manual_axes import vary_together
from jax_cudnn_fmha._ops.reverse_only import reverse_only
from jax_cudnn_fmha._ops.sinks import sinks_gradient, with_sinks

Strategy = Literal["ring", "all_gather"]


class _Plan(NamedTuple):
    config: Config
    axis_name: Any
    schedule: Callable[[Blocks, Any, Runs, Runs], Results]
    has_filler: bool
    with_lse: bool

    def run(self, is_backward: bool, rows: Runs, keys: Runs, shared: Shared) -> Results:
        blocks = Blocks(self.config, shared, is_backward, self.has_filler)
        return self.schedule(blocks, self.axis_name, rows, keys)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(plan: _Plan, rows: Runs, keys: Runs, shared: Shared, sinks: Array | None) -> Any:
    return _attend_forward(plan, rows, keys, shared, sinks)[0]


def _attend_forward(
    plan: _Plan, rows: Runs, keys: Runs, shared: Shared, sinks: Array | None
) -> tuple[Any, Any]:
    def finished(result: Partial) -> Partial:
        if sinks is not None:
            result = Partial.of(with_sinks(result.outputs, sinks))
        return result._replace(out=result.out.astype(rows[0].arrays.dtype))

    results = [finished(result) for result in plan.run(False, rows, keys, shared)[0]]
    returned = tuple((x.out, x.lse + x.offset if plan.with_lse else None) for x in results)
    return returned, (rows, keys, shared, sinks, results)


def _attend_backward(plan: _Plan, residuals: Any, cotangents: Any) -> tuple[Any, ...]:
    rows, keys, shared, sinks, results = residuals
    returning = tuple(
        run._replace(arrays=Returning(run.arrays, result, *cotangent))
        for run, result, cotangent in zip(rows, results, cotangents, strict=True)
    )

    def as_runs(gradients: Any) -> Any:
        narrow = jax.tree.map(lambda x: x.astype(rows[0].arrays.dtype), gradients)
        return tuple(Run(arrays, None, None, None) for arrays in narrow)  # type: ignore[arg-type]

    d_rows, d_keys = plan.run(True, returning, keys, shared)
    d_sinks = None
    if sinks is not None:
        sides = [run.arrays for run in returning]
        d_sinks = sum(sinks_gradient(x.result.outputs, x.cotangents, sinks) for x in sides)
    return as_runs(d_rows), as_runs(d_keys), None, d_sinks


_attend.defvjp(_attend_forward, _attend_backward)


def _shard(arrays: Any, ids: Array | None, rank: Array) -> Run:
    size = jax.tree.leaves(arrays)[0].shape[TOKENS]
    return Run(
        arrays, None if ids is None else ids[..., None, None], rank * size, (rank + 1) * size
    )


@functools.partial(jax.jit, static_argnums=(0, 3, 4, 5))
def attend_across(
    config: Config,
    operands: Operands,
    sinks: Array | None,
    with_lse: bool,
    axis_name: Any,
    strategy: Strategy,
) -> Array | tuple[Array, Array]:
    """Takes one device's tokens, with the band and the lengths of the whole sequence."""
    operands, sinks, rank = vary_together(operands, sinks, lax.axis_index(axis_name))
    operands, sinks = jax.tree.map(reverse_only, (operands, sinks))
    rows: Runs = (_shard(operands.query, operands.q_segments, rank),)
    keys: Runs = (_shard((operands.key, operands.value), operands.kv_segments, rank),)

    band, ring, size = (config.left, config.right), strategy == "ring", operands.sizes.t
    if band == (None, 0):
        schedule = schedules.causal_ring if ring else schedules.causal_gather
        rows = to_zigzag(rows[0], axis_name)
        keys = to_zigzag(keys[0], axis_name) if ring else keys
    elif band == (None, None):
        schedule = schedules.full_ring if ring else schedules.full_gather
    else:
        schedule = schedules.window

    zigzag = len(rows) == 2
    plan = _Plan(config, axis_name, schedule, zigzag and size % 2 == 1, with_lse)
    shared = Shared(operands.q_lengths, operands.kv_lengths, operands.dropout_seed)
    results = _attend(plan, rows, keys, shared, sinks)
    out, lse = from_zigzag(results, axis_name, size) if zigzag else results[0]
    return out if lse is None else (out, lse[..., 0].astype(jnp.float32))
