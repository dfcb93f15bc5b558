"""Brings a call's arrays into the form that `Operands` promises."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_fmha._api.arrays import broadcasts, checked_array, checked_tokens, clamped, with_rank
from jax_cudnn_fmha._api.keys_and_values import with_dense_keys
from jax_cudnn_fmha._api.options import HeadScales, dropout_rate, window_sides
from jax_cudnn_fmha._api.selections import KeySelection, with_selection
from jax_cudnn_fmha._core import problem
from jax_cudnn_fmha._core.problem import Dropout, Lengths, Operands, SegmentIds


def _over_scores(
    arguments: Mapping[str, Any], name: str, operands: Operands, kind: Any
) -> Array | None:
    if arguments[name] is None:
        return None
    array, shape = checked_array(name, arguments[name], kind), operands.scores_shape
    lacks_heads = array.ndim == 3 and broadcasts(array.shape, (*shape[:-3], *shape[-2:]))
    advice = f" If it is [B, T, S], pass {name}[:, None]." * lacks_heads
    return with_rank(name, array, shape, "[..., N, T, S]", advice)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _filled(shape: tuple[int, ...], value: int) -> Array:
    return jnp.full(shape, value, jnp.int32)


def checked_lengths(name: str, value: Any, batch: tuple[int, ...], size: int) -> Array:
    """Lengths from 0 to `size` for each example. None stands for `size`."""
    if value is None:
        return _filled(batch, size)
    lengths = with_rank(name, checked_array(name, value, jnp.integer), batch, "the batch shape")
    return jnp.broadcast_to(clamped(lengths, size), batch)


def make_lengths(
    arguments: Mapping[str, Any], batch: tuple[int, ...], queries: int, keys: int
) -> Lengths | None:
    sizes = {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
    if all(arguments[name] is None for name in sizes):
        return None
    return Lengths(*(checked_lengths(x, arguments[x], batch, size) for x, size in sizes.items()))


@functools.partial(jax.jit, static_argnums=1)
def _run_time_window(sides: list[Array | None], batch_rank: int) -> Array:
    widest = problem.UNBOUNDED
    pair = [_filled((), widest) if x is None else clamped(x, widest) for x in sides]
    return lax.broadcast_to_rank(jnp.stack(pair), batch_rank + 1)


def with_window(arguments: Mapping[str, Any], operands: Operands) -> Operands:
    """Adds the sides of the window that are run-time data. The config has the static ones."""
    sides = window_sides(arguments["local_window_size"])
    given = [side if isinstance(side, jax.Array) else None for side in sides]
    if all(side is None for side in given):
        return operands
    return operands._replace(window=_run_time_window(given, operands.query.ndim - 3))


def _is_listed_pair(value: Any, operands: Operands) -> bool:
    """A list of two is the query and key ids, unless it reads as one [..., T] array."""
    if not isinstance(value, list) or len(value) != 2:
        return False
    first, second = (checked_array("segment_ids", item, jnp.integer).shape for item in value)
    if not first and not second:
        return False
    is_one_array = first == second and broadcasts((2, *first), operands.query.shape[:-2])
    return not is_one_array or operands.sizes.t != operands.sizes.s


def _segment_ids(value: Any, operands: Operands) -> SegmentIds | None:
    if value is None:
        return None
    *batch, t, _, _ = operands.query.shape
    s = operands.sizes.s
    value = tuple(value) if _is_listed_pair(value, operands) else value
    if not isinstance(value, tuple) and t != s:
        raise ValueError(
            f"with {t} queries and {s} keys, segment_ids must be a tuple (query ids, key ids); "
            "got one array."
        )
    pair = value if isinstance(value, tuple) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"segment_ids must be an array or a tuple of two; got {len(pair)} items.")

    def checked(given: Any, length: int, meaning: str) -> Array:
        ids, shape = checked_array("segment_ids", given, jnp.integer), (*batch, length)
        # Narrowed to 32 bits, different ids would become one.
        on_host = (leaf for leaf in jax.tree.leaves(given) if not isinstance(leaf, jax.Array))
        largest = max((np.max(leaf, initial=0) for leaf in on_host), default=0)
        if largest > jnp.iinfo(ids.dtype).max:
            raise ValueError(f"segment_ids must fit {ids.dtype}; got {largest}.")
        if ids.shape[-1:] != (length,):
            raise ValueError(f"segment_ids must have shape {meaning} = {shape}; got {ids.shape}.")
        return jnp.broadcast_to(with_rank("segment_ids", ids, shape, meaning), shape)

    q_ids, kv_ids = checked(pair[0], t, "[..., T]"), checked(pair[1], s, "[..., S]")
    if q_ids.dtype != kv_ids.dtype:
        raise TypeError(f"segment_ids must share one dtype; got {q_ids.dtype} and {kv_ids.dtype}.")
    return SegmentIds(q_ids, kv_ids)


def _dropout_seed(key: Any, operands: Operands) -> Array:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not ((typed and shape == ()) or (not typed and dtype == jnp.uint32 and len(key.shape) == 1)):
        got = repr(key) if dtype is None else f"{dtype} of shape {shape}"
        raise TypeError(
            f"dropout_rng must be one JAX random key, as from jax.random.key; got {got}."
        )
    return jax.random.bits(key, (2,), jnp.uint32).reshape(*[1] * (operands.query.ndim - 3), 2)


def _dropout(arguments: Mapping[str, Any], operands: Operands) -> Dropout | None:
    mask = _over_scores(arguments, "dropout_mask", operands, jnp.bool_)
    if dropout_rate(arguments) > 0 and arguments["dropout_rng"] is not None:
        return Dropout(seed=_dropout_seed(arguments["dropout_rng"], operands))
    return None if mask is None else Dropout(mask)


def make_sinks(arguments: Mapping[str, Any], operands: Operands) -> Array | None:
    if arguments["sinks"] is None:
        return None
    sinks = checked_array("sinks", arguments["sinks"], jnp.floating)
    if sinks.shape != (operands.sizes.n,):
        raise ValueError(f"sinks must have shape [N] = ({operands.sizes.n},); got {sinks.shape}.")
    return sinks


@functools.partial(jax.jit, static_argnums=(1, 2))
def _by_head(scale: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jnp.broadcast_to(scale.astype(dtype), shape)


def with_traced_scale(operands: Operands, scale: Any) -> Operands:
    """Adds a traced scale, which the config cannot hold, with a copy for each example and head."""
    if not isinstance(scale, jax.core.Tracer | HeadScales):
        return operands
    scale = scale.values if isinstance(scale, HeadScales) else scale
    shape = operands.scores_shape[:-2]
    return operands._replace(scale=_by_head(scale, shape, problem.stats_dtype(operands)))


def make_operands(arguments: Mapping[str, Any], shards: int = 1) -> Operands:
    """Checks a dense call's arrays. The lengths count in a sequence of `shards` such arrays."""
    query = checked_tokens("query", arguments["query"], "..., T, N, D")
    operands = with_dense_keys(arguments, query)
    batch, sizes = query.shape[:-3], operands.sizes
    if isinstance(arguments["mask"], KeySelection):
        operands = with_selection(operands, arguments["mask"], shards)
        arguments = {**arguments, "mask": None}
    return with_window(arguments, operands)._replace(
        bias=_over_scores(arguments, "bias", operands, jnp.floating),
        mask=_over_scores(arguments, "mask", operands, jnp.bool_),
        segment_ids=_segment_ids(arguments["segment_ids"], operands),
        dropout=_dropout(arguments, operands),
        lengths=make_lengths(arguments, batch, shards * sizes.t, shards * sizes.s),
    )
