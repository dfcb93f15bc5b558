"""Picks a schedule for a strategy and a band, and lays the tokens out for it."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._context import exchange, schedules
from jax_cudnn_fmha._context.autodiff import Plan, differentiable
from jax_cudnn_fmha._context.blocks import Shared
from jax_cudnn_fmha._context.layout import Layout
from jax_cudnn_fmha._context.modifiers import Captures, with_modifiers
from jax_cudnn_fmha._context.tokens import Runs
from jax_cudnn_fmha._core.partials import by_token
from jax_cudnn_fmha._core.problem import HEAD, Config, Operands
from jax_cudnn_fmha._core.seeds import with_derived_seed
from jax_cudnn_fmha._ops.attend import attend
from jax_cudnn_fmha._ops.manual_axes import vary_together

Strategy = Literal["ring", "all_gather", "all_to_all"]
# The output, the logsumexp [..., T, N, 1], and the largest logits [..., N] of this device's work.
_Result = tuple[Array, Array | None, Array | None]


class Split(NamedTuple):
    """How the caller's sequence is split among the devices, and how they share the work."""

    axis_name: Any
    strategy: Strategy
    is_balanced: bool


def _largest(row_max: Array) -> Array:
    return row_max.max(axis=-1, initial=-jnp.inf)


def _by_blocks(
    config: Config,
    operands: Operands,
    captures: Captures,
    sinks: Array | None,
    with_lse: bool,
    split: Split,
) -> _Result:
    axis_name, strategy, is_balanced = split
    operands, captures, sinks, rank = vary_together(
        operands, captures, sinks, lax.axis_index(axis_name)
    )
    band, ring = (config.left, config.right), strategy == "ring"
    if operands.selection:
        schedule = schedules.chosen_gather
    elif band == (None, 0):
        schedule = schedules.causal_ring if ring else schedules.causal_gather
    elif band == (None, None):
        schedule = schedules.full_ring if ring else schedules.full_gather
        # Unless something reads a position, the tokens' order does not matter.
        is_balanced &= any((operands.lengths, config.score_mod, config.mask_mod))
    else:
        schedule = schedules.window

    def laid_out(arrays: Any, ids: Any, size: int, exchanges: bool) -> tuple[Layout, Runs]:
        layout = Layout(axis_name, size, is_balanced or exchanges)
        tokens = arrays, None if ids is None else ids[..., None, None]
        return layout, layout.runs(layout.parts(tokens, exchanges), rank)

    _, t, s, *_ = operands.sizes
    q_ids, kv_ids = operands.segment_ids or (None, None)
    exchanges = band == (None, 0) and not (is_balanced or operands.selection)
    of_rows, rows = laid_out(operands.query, q_ids, t, exchanges)
    of_keys, keys = laid_out((operands.key, operands.value), kv_ids, s, exchanges and ring)
    choices = zip(rows, of_rows.parts(operands.selection), strict=True)
    rows = tuple(run._replace(selection=own) for run, own in choices)

    has_filler = exchanges and t % 2 == 1
    plan = Plan(config, of_keys, schedule, has_filler, with_lse, operands.value_size)
    shared = Shared(operands.lengths, operands.dropout_seed, operands.scale, captures)
    results = differentiable(plan, (rows, keys, shared, sinks))
    out, lse = of_rows.joined([x[:2] for x in results], exchanges)
    if not config.max_logits:
        return out, lse, None
    return out, lse, functools.reduce(jnp.maximum, (_largest(x[2]) for x in results))


def _by_heads(
    config: Config,
    operands: Operands,
    captures: Captures,
    sinks: Array | None,
    with_lse: bool,
    split: Split,
) -> _Result:
    layout, heads = Layout(split.axis_name, operands.sizes.t, split.is_balanced), operands.sizes.n
    operands = exchange.by_heads(operands, layout)
    first = layout.rank * operands.sizes.n
    operands = with_derived_seed(operands, first)
    sinks, scale = jax.tree.map(
        lambda x: lax.dynamic_slice_in_dim(x, first, operands.sizes.n, -1), (sinks, operands.scale)
    )
    operands = operands._replace(scale=scale)
    config, operands = with_modifiers(config, operands, captures, {HEAD: first})
    out, lse, row_max, _ = attend(config, operands, sinks, with_lse)
    results = out, None if lse is None else by_token(lse)
    out, lse = jax.tree.map(lambda x: exchange.by_tokens(x, layout), results)
    if row_max is None:
        return out, lse, None
    own = jnp.concatenate([_largest(row_max)] * layout.devices, axis=-1)
    is_own = lax.broadcast_to_rank(jnp.arange(heads) // operands.sizes.n == layout.rank, own.ndim)
    return out, lse, jnp.where(is_own, own, -jnp.inf)


def _over_devices(largest: Array, axis_name: Any) -> Array:
    """The maximum over the devices. NaN shows, which `pmax` alone does not promise."""
    largest = lax.stop_gradient(largest)
    largest, is_nan = lax.pmax((largest, jnp.isnan(largest).astype(largest.dtype)), axis_name)
    return jnp.where(is_nan > 0, jnp.nan, largest)


@functools.partial(jax.jit, static_argnums=(0, 4, 5))
def attend_across(
    config: Config,
    operands: Operands,
    captures: Captures,
    sinks: Array | None,
    with_lse: bool,
    split: Split,
) -> Array | tuple[Array, ...]:
    """Attends from one device's tokens. Band, lengths and modifiers are the whole sequence's."""
    by_strategy = _by_heads if split.strategy == "all_to_all" else _by_blocks
    out, lse, largest = by_strategy(config, operands, captures, sinks, with_lse, split)
    more = [] if lse is None else [lse[..., 0]]
    more += [] if largest is None else [_over_devices(largest, split.axis_name)]
    return (out, *(x.astype(jnp.float32) for x in more)) if more else out
