"""Whether a pass under a selection goes by keys, by queries, or as a mask on the dense kernels.

The rule reads only sizes, and expects scattered choices. A cost counts the scores that the masked
dense kernels compute in the same time. The factors come from Hopper.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from jax_cudnn_fmha._backends.flash import specs
from jax_cudnn_fmha._backends.flash.heuristics import by_query, sm80
from jax_cudnn_fmha._backends.flash.schedule.key_lists import STEP_KEYS, unit_tiles
from jax_cudnn_fmha._backends.flash.schedule.order import band_of
from jax_cudnn_fmha._backends.flash.specs.by_query import listed_keys
from jax_cudnn_fmha._backends.flash.tiling import Tile
from jax_cudnn_fmha._backends.shared import selection_masks
from jax_cudnn_fmha._backends.shared.alignment import ALIGNMENT
from jax_cudnn_fmha._backends.shared.latents import with_values
from jax_cudnn_fmha._core.block_mask import MASK_BLOCK_WORDS, block_counts
from jax_cudnn_fmha._core.offers import Call
from jax_cudnn_fmha._core.problem import Operands
from jax_cudnn_fmha._core.token_lists import (
    SMALLEST_BLOCK,
    block_count,
    chunk_tokens,
    packed_heads,
    selection_of,
)
from jax_cudnn_fmha._runtime.gpus import Gpu

Side = Literal["keys", "queries"]

_TILE_ROWS = 128
# By keys: the cost of a chosen score, of a row's partial result for one block, and of the lists.
_SCORE_COST, _PARTIAL_COST = {"forward": 1.0, "backward": 1.45}, 150
_LISTS_COST = {"forward": 2e7, "backward": 1.5e7}
# By queries: the cost of a key for a tile of heads. Latents move half as many bytes for each score.
_KEY_COST, _LATENT_COST = {"forward": 120, "backward": 170}, {"forward": 55, "backward": 80}
_WIDEST_VALUES = 512
# The kernel for weights gives a sum for each key, which for blocks is far more than is returned.
_MOST_KEY_SUMS = 2**29
# As a mask: the most words for the bits of each head, and the cost of a score under a mask_mod.
_MOST_MASK_WORDS, _MASK_MOD_COST = 2**28, 1.8


class Way(NamedTuple):
    # None for a mask, and `cause` then says why.
    by: Side | None
    cause: str = ""


def _first(lacks: dict[str, bool]) -> str | None:
    return next((name for name, is_asked in lacks.items() if is_asked), None)


def _lacking_option(call: Call) -> str | None:
    """An option of the pass that neither kind of gathering kernel has."""
    config, operands, is_backward = call.config, call.operands, call.pass_name == "backward"
    lacks = {
        "forward mode": call.pass_name == "tangent",
        "float32": operands.query.dtype.itemsize > 2,
        "bias or score_mod": operands.bias is not None or config.score_mod is not None,
        "further mask": any(
            x is not None for x in (operands.mask, config.mask_mod, operands.draft)
        ),
        "dropout": operands.dropout is not None,
        "traced scale": operands.scale is not None,
        "8-bit GEMM": config.fp8,
        "deterministic_grad": is_backward and config.deterministic,
        "accurate_grad": is_backward and config.accurate,
    }
    return _first(lacks)


def _lacking_by_keys(operands: Operands) -> str | None:
    lacks = {
        "pages or scales": operands.paging is not None or operands.kv_scales is not None,
        f"blocks under {SMALLEST_BLOCK}": selection_of(operands).block_size < SMALLEST_BLOCK,
        f"head size above {specs.WIDEST_NARROW}": specs.is_wide(operands),
        "selection whose blocks times entries reach 2^32": not chunk_tokens(operands),
    }
    return _first(lacks)


def keeps_latents(operands: Operands) -> bool:
    """Whether the kernels that go by queries read latent values in place. Other adapters slice."""
    multiple = 2 * ALIGNMENT // operands.key.dtype.itemsize
    return operands.key_sharing is None and math.gcd(*operands.sizes[-2:]) % multiple == 0


def _fits(gpu: Gpu, call: Call) -> bool:
    operands = call.operands if keeps_latents(call.operands) else with_values(call.operands)
    kernel = by_query.forward_kernel if call.pass_name == "forward" else by_query.backward_kernel
    return (
        operands.sizes.e <= _WIDEST_VALUES and kernel(gpu, call.config, operands).tiling.stages > 0
    )


def _lacking_by_queries(gpu: Gpu, call: Call) -> str | None:
    operands, scales = call.operands, call.operands.kv_scales
    if sm80.serves(gpu):
        return "GPU but Hopper"
    by_example = scales and operands.paging and not scales.go_by_token and len(scales.key) > 1
    lacks = {
        "scales beside 16 bits": scales is not None and operands.key.dtype.itemsize > 1,
        "pools that vmap maps with their scales": bool(by_example),
        "pool of 2^31 tokens": math.prod(operands.key.shape[:-2]) >= 2**31,
        "heads so wide": not _fits(gpu, call),
    }
    return _first(lacks)


def lacking_for_weights(gpu: Gpu, call: Call) -> str | None:
    """What the kernel for `return_weights` lacks. It runs without adapters."""
    operands = call.operands
    if sm80.serves(gpu):
        return "GPU but Hopper"
    chosen = selection_of(operands)
    sums = unit_tiles(operands) * chosen.count * min(chosen.block_size, operands.sizes.s)
    lacks = {
        "scales or shared keys": bool(operands.kv_scales or operands.key_sharing),
        "unaligned head size": operands.sizes.d % ALIGNMENT > 0,
        "heads so wide": by_query.weights_kernel(
            gpu, call.config, operands
        ).tiling.stationary_stages
        < 1,
        "blocks with so many keys": chosen.block_size > 1 and sums > _MOST_KEY_SUMS,
    }
    return _lacking_option(call) or _first(lacks)


def _visible(call: Call) -> float:
    """The keys that a query sees on average, if no length limits them."""
    return float(
        np.mean(band_of(call.config, call.operands.sizes).tile_counts(Tile(_TILE_ROWS, 1)))
    )


def _key_cost(call: Call) -> float:
    return (_LATENT_COST if call.operands.is_latent else _KEY_COST)[call.pass_name]


def takes_bits(operands: Operands) -> bool:
    """Whether the mask is bits. They are faster than a mask_mod, but larger than its bitmap."""
    b, n, t, s = selection_masks.mask_shape(operands)
    words = b * n * math.prod(block_counts((t, s))) * MASK_BLOCK_WORDS
    most = max(_MOST_MASK_WORDS, 2 * selection_masks.bitmap_size(operands))
    return operands.paging is None and words <= most


def cost_as_a_mask(call: Call) -> float:
    """Few queries are bound by reading their sequence's keys."""
    (b, t, _, n, k, *_), starts = call.operands.sizes, call.operands.query_starts
    sequences = 1 if starts is None else min(starts.shape[1], t)
    rows = t * n * (1 if takes_bits(call.operands) else _MASK_MOD_COST)
    return b * max(rows, sequences * k * _key_cost(call)) * _visible(call)


def cost_by_keys(call: Call) -> float:
    operands, selection = call.operands, selection_of(call.operands)
    (b, t, _, n, *_), packed, chunk = operands.sizes, packed_heads(operands), chunk_tokens(operands)
    entries = chunk * min(selection.count, _visible(call) / selection.block_size + 1)
    # Each block's last tile of rows is half empty, or nearly all empty.
    rows = entries * packed + min(block_count(operands), entries) * _TILE_ROWS
    if call.pass_name == "forward":
        keys = selection.block_size + _PARTIAL_COST
    else:
        keys = math.ceil(selection.block_size / _TILE_ROWS) * _TILE_ROWS
    scores = b * n / packed * t / chunk * rows * keys
    return scores * _SCORE_COST[call.pass_name] + _LISTS_COST[call.pass_name]


def cost_by_queries(call: Call) -> float:
    """A task takes about one more step to begin and to end."""
    keys = min(listed_keys(call.operands), _visible(call)) + STEP_KEYS
    return unit_tiles(call.operands) * keys * _key_cost(call)


def way(gpu: Gpu, call: Call) -> Way:
    if option := _lacking_option(call):
        return Way(None, f"the kernels that gather take no {option}")
    of_keys, of_queries = _lacking_by_keys(call.operands), _lacking_by_queries(gpu, call)
    if of_keys and of_queries:
        return Way(None, f"going by keys takes no {of_keys}, and by queries no {of_queries}")
    costs = {Way(None, "at these sizes, gathering would not pay"): cost_as_a_mask(call)}
    costs |= {} if of_keys else {Way("keys"): cost_by_keys(call)}
    costs |= {} if of_queries else {Way("queries"): cost_by_queries(call)}
    return min(costs, key=costs.__getitem__)
