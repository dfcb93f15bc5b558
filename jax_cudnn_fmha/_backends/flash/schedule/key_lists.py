"""Each query's list of keys, for the schedule of kernels/by_query/schedule.cuh."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.codegen.source import program
from jax_cudnn_fmha._backends.flash.schedule import tables
from jax_cudnn_fmha._backends.flash.schedule.order import Band, Schedule
from jax_cudnn_fmha._backends.flash.specs import ByQueryKernel
from jax_cudnn_fmha._backends.flash.specs.by_query import listed_keys
from jax_cudnn_fmha._backends.flash.tiling import WARPGROUP_ROWS
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._core.kv_cache import by_sequence
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._core.token_lists import packed_heads, selection_of
from jax_cudnn_fmha._core.visibility import band_edges, indices, key_range, lengths
from jax_cudnn_fmha._runtime.launches import Int64, Launch, Plan, pointers

STEP_KEYS = 64
# As in kernels/by_query/key_lists.cuh. It marks a window of so many keys at a time, and has room
# for so many that are chosen. A longer list takes windows of that size.
_THREADS, _WINDOW, _MOST_IN_WINDOW = 256, 2**16, 2**14


def list_length(operands: Operands) -> int:
    return aligned(listed_keys(operands), STEP_KEYS)


def unit_tiles(operands: Operands) -> int:
    """The tiles of rows in the whole call, which are its tasks unless lists are split."""
    (b, t, _, n, *_), packed = operands.sizes, packed_heads(operands)
    return b * t * n // packed * math.ceil(packed / WARPGROUP_ROWS)


def ranges(config: Config, operands: Operands) -> dict[str, Array]:
    """For each query, [B, T]: its sequence, and the range of keys that it sees there."""
    b, t, *_ = operands.sizes
    sequences = jnp.broadcast_to(indices(b)[:, None], (b, t))
    if (starts := operands.query_starts) is None:
        firsts, ends = key_range(config, operands, indices(t))
    else:
        own = (starts[:, None] <= indices(t)[None, :, None]).sum(axis=-1, dtype=jnp.int32) - 1
        rows = indices(t)[None] - jnp.take_along_axis(starts, own, axis=1, mode="clip")
        sequences, flat = sequences * starts.shape[1] + own, by_sequence(operands)
        low, high = (jnp.take(x, sequences, mode="clip") for x in band_edges(config, flat))
        keys = jnp.take(lengths(flat).key, sequences, mode="clip")
        firsts, ends = jnp.maximum(rows + low, 0), jnp.minimum(rows + high + 1, keys)
    if operands.segment_ids:
        ends = jnp.where(operands.segment_ids.query >= 0, ends, 0)
    firsts, ends = (jnp.broadcast_to(x, (b, t)) for x in (firsts, ends))
    return {"firsts": firsts, "ends": ends, "sequences": sequences}


def plan(config: Config, operands: Operands) -> Plan:
    """It gives "rows", the lists, and "counts"."""
    selection, (b, t, s, *_), paging = selection_of(operands), operands.sizes, operands.paging
    inputs = {"indices": selection.indices, **ranges(config, operands)}
    if paging:
        inputs["table"] = paging.table
    else:
        del inputs["sequences"]
    if operands.segment_ids:
        inputs["query_ids"], inputs["key_ids"] = tables.ids_in_32_bits(*operands.segment_ids)
    lists, length = b * t * selection.groups, list_length(operands)
    outputs = {
        "rows": jax.ShapeDtypeStruct((lists, length), jnp.int32),
        "counts": jax.ShapeDtypeStruct((lists,), jnp.int32),
    }
    arguments = {
        **pointers(
            inputs, "indices", "firsts", "ends", "query_ids", "key_ids", "sequences", "table"
        ),
        **pointers(outputs, *outputs),
        "count": selection.count,
        "groups": selection.groups,
        "queries": t,
        "keys": s,
        "pages": paging.table.shape[-1] if paging else 0,
        "length": length,
    }
    constants = {
        "kBlockSize": min(selection.block_size, s),
        "kPageSize": operands.key.shape[-3] if paging else 0,
        "kWindow": _WINDOW if length <= _MOST_IN_WINDOW else _MOST_IN_WINDOW,
        "kMostInWindow": min(1 << (length - 1).bit_length(), _MOST_IN_WINDOW),
    }
    lines = [f"constexpr int {name} = {x};" for name, x in constants.items()]
    launch = Launch("flash_key_lists", lists, _THREADS, arguments)
    return Plan(program("bfloat16", lines, "by_query/key_lists"), inputs, outputs, {}, [launch])


def arguments(kernel: ByQueryKernel, buffers: Mapping[str, Any], splits: int = 1) -> dict[str, Any]:
    """The members of a ListSchedule, over the buffers "rows" and, if there is one, "counts"."""
    (_, t, _, n, k, *_), packed = kernel.sizes, kernel.spec.packed_heads
    units, length = n // packed, buffers["rows"].shape[-1]
    dense = Schedule(Band(packed, length, -packed, length), kernel.tiling.tile, 1, 1)
    lists, counts = pointers(buffers, "rows", "counts").values()
    return dense.arguments({}) | {
        "lists": lists,
        "list_counts": counts,
        "length": Int64(length),
        "tasks": unit_tiles(kernel.operands) * splits,
        "splits": splits,
        "list_units": units // selection_of(kernel.operands).groups,
        "head_units": units // k,
        "query_units": units,
        "batch_units": t * units,
    }
