"""The rules for a whole call, in order from the outermost adapter. The last ones slice the call.

Each condition sees the problem as the adapters before it have left it.
"""

import math

import jax.numpy as jnp

from jax_cudnn_fmha._backends.cudnn.adapters import (
    band,
    bias_gradient,
    logsumexp,
    padding,
    scale,
    score_mod,
    segments,
    slicing,
    split_kv,
)
from jax_cudnn_fmha._backends.cudnn.route import conditions, rule
from jax_cudnn_fmha._backends.cudnn.route.conditions import DATACENTRE_BLACKWELL, HOPPER, NOT_HOPPER
from jax_cudnn_fmha._backends.cudnn.route.rule import Limit, Lowering, Speedup, Workaround
from jax_cudnn_fmha._backends.shared import dense_mask, fp8, selection_masks
from jax_cudnn_fmha._backends.shared.alignment import ALIGNMENT
from jax_cudnn_fmha._core.kv_cache import page_size
from jax_cudnn_fmha._core.problem import LARGEST_HEAD

# The limits that hold however the batch and the heads are sharded.
LASTING_LIMITS = (
    Limit(
        "cuDNN's kernels take only bfloat16 and float16; cast query, key and value to use them "
        "(in Flax, give the module dtype=jnp.bfloat16)",
        lambda call: call.operands.query.dtype not in (jnp.bfloat16, jnp.float16),
        rule.MEASURED,
    ),
    Limit(
        "cuDNN does not give the largest logits, for return_max_logits",
        lambda call: call.config.max_logits and not call.is_backward,
        rule.PRECAUTION,
    ),
    Limit(
        "cuDNN's kernels cannot keep the digits that accurate_grad needs",
        lambda call: call.config.accurate,
        rule.MEASURED,
    ),
    Limit(
        f"head sizes above {LARGEST_HEAD} are not supported: cuDNN takes up to 256, and the "
        f"other backends are tuned and tested only up to {LARGEST_HEAD}",
        lambda call: conditions.head_size(call) > LARGEST_HEAD,
        rule.MEASURED,
    ),
    Limit(
        "cuDNN has no fast kernel for head sizes above 256",
        lambda call: conditions.head_size(call) > 256,
        rule.MEASURED,
    ),
    Limit(
        "on this GPU cuDNN's backward pass takes head sizes only up to 128",
        lambda call: call.is_backward and conditions.head_size(call) > 128,
        rule.FRONTEND,
        gpus=NOT_HOPPER - frozenset(DATACENTRE_BLACKWELL),
    ),
    Limit(
        "cuDNN takes no key_scale or value_scale, and needs value_pages",
        lambda call: (
            call.operands.kv_scales is not None or (call.is_paged and call.operands.value is None)
        ),
        rule.PRECAUTION,
    ),
    Limit(
        "over a paged cache, cuDNN takes no selection",
        lambda call: call.is_paged and call.operands.selection is not None,
        rule.PRECAUTION,
    ),
)

OWN_BIAS_GRADIENT = Speedup(
    "cuDNN rounds each term of a bias gradient and stores them all, so a kernel of ours computes "
    "that gradient",
    conditions.own_bias_gradient_pays,
    bias_gradient.sum_in_own_kernel,
    rule.MEASURED,
    gpus=HOPPER,
)

CALL_RULES = (
    *LASTING_LIMITS,
    Workaround(
        "the rounding of the output would show in the gradients of dominated rows",
        lambda call: call.is_backward and call.config.keeps_remainder,
        logsumexp.exact_delta,
        rule.MEASURED,
    ),
    Workaround(
        "cuDNN's fp8 kernels lose weight over long rows, and give wrong key gradients in some "
        "runs, so this pass runs in 16 bits",
        lambda call: call.config.fp8,
        fp8.round_inputs,
        rule.MEASURED,
    ),
    Lowering(
        "a graph fixes its scale, so a traced one is rounded into the query",
        lambda call: call.operands.scale is not None,
        scale.traced_scale_into_query,
        rule.FRONTEND,
    ),
    Limit(
        "a paged cache needs head sizes that are multiples of 8",
        lambda call: call.is_paged and math.gcd(call.sizes.d, call.sizes.e) % ALIGNMENT != 0,
        rule.FRONTEND,
    ),
    Limit(
        "too many queries over a paged cache for the launch grid or 32-bit offsets",
        lambda call: call.is_paged and conditions.too_many_rows(call),
        rule.MEASURED,
    ),
    Limit(
        "over a paged cache, cuDNN takes no draft_mask and no score_mod",
        lambda call: call.is_paged and (call.operands.draft is not None or call.has_score_mod),
        rule.PRECAUTION,
    ),
    Limit(
        "over a paged cache, cuDNN is causal and takes no mask_mod",
        lambda call: (
            call.is_paged and (call.config.mask_mod is not None or conditions.sees_later_keys(call))
        ),
        rule.PRECAUTION,
    ),
    Limit(
        "over a paged cache, cuDNN needs the sides of local_window_size as Python ints",
        lambda call: call.is_paged and call.operands.window is not None,
        rule.FRONTEND,
    ),
    Limit(
        f"cuDNN cannot run a selection, and {dense_mask.TOO_LARGE}",
        lambda call: (
            call.operands.selection is not None
            and math.prod(selection_masks.mask_shape(call.operands)) > dense_mask.MOST_ENTRIES
        ),
        rule.FRONTEND,
    ),
    Lowering(
        "cuDNN cannot run a selection, so it becomes a dense mask",
        lambda call: call.operands.selection is not None,
        selection_masks.selection_as_array,
        rule.FRONTEND,
    ),
    Limit(
        f"cuDNN cannot run a mask_mod, and {dense_mask.TOO_LARGE}",
        lambda call: (
            call.config.mask_mod is not None and dense_mask.is_too_large(call.config, call.operands)
        ),
        rule.FRONTEND,
    ),
    Lowering(
        "cuDNN cannot run a mask_mod, so it becomes a dense mask",
        lambda call: call.config.mask_mod is not None,
        dense_mask.mask_mod_as_array,
        rule.FRONTEND,
    ),
    Workaround(
        "NaN in a key that the mask hides from every query reaches the output and the gradients",
        lambda call: call.operands.mask is not None,
        padding.clear_hidden_keys,
        rule.MEASURED,
    ),
    Lowering(
        "a graph fixes its band, so a traced window becomes a dense mask",
        lambda call: call.operands.window is not None,
        band.window_as_mask,
        rule.FRONTEND,
    ),
    Lowering(
        "cuDNN refuses a page size that is no power of two, so each page counts as several",
        lambda call: page_size(call.operands).bit_count() != 1,
        split_kv.subdivide_pages,
        rule.FRONTEND,
    ),
    Lowering(
        "cuDNN may read only full pages, so a large page counts as several",
        lambda call: page_size(call.operands) > split_kv.largest_page(call.operands),
        split_kv.subdivide_pages,
        rule.MEASURED,
    ),
    Lowering(
        "a cache is read without a mask, so keys that only some rows of a chunk see are gathered",
        lambda call: (
            conditions.reads_kv_cache(call)
            and call.config.bottom_right
            and call.sizes.t > split_kv.FEW_QUERIES
        ),
        split_kv.split_off_edges,
        rule.MEASURED,
    ),
    Speedup(
        "a few queries leave most of the GPU idle, and NaN in a cache's padding reaches the output",
        conditions.reads_kv_cache,
        split_kv.split_kv_cache,
        rule.MEASURED,
    ),
    Lowering(
        "score_mod adds a term that cuDNN cannot compute, so it becomes a bias",
        lambda call: (
            call.has_score_mod and bool(score_mod.causes_of_a_bias(call.config, call.operands))
        ),
        score_mod.added_terms_as_bias,
        rule.MEASURED,
        causes=score_mod.causes_of_a_bias,
    ),
    Limit(
        "only on Hopper does cuDNN run a score_mod, or the backward pass of logits_soft_cap",
        lambda call: call.has_score_mod or (call.is_backward and call.modifies_scores),
        rule.PRECAUTION,
        gpus=NOT_HOPPER,
    ),
    Lowering(
        "cuDNN takes pointwise steps, not a Python function",
        lambda call: call.has_score_mod,
        score_mod.translate_score_mod,
        rule.MEASURED,
        causes=score_mod.causes_of_inputs,
    ),
    Lowering(
        "segment ids cannot use the ragged layout beside these options, or on this GPU",
        lambda call: (
            call.operands.segment_ids is not None
            and (call.operands.mask is not None or not conditions.can_pack(call))
        ),
        segments.segments_as_mask,
        rule.FRONTEND,
    ),
    # Our kernel for a bias gradient needs no workspace, so ahead of slicing it spares the slices.
    OWN_BIAS_GRADIENT,
    Limit(
        "a single head is too large for cuDNN's 32-bit offsets, or needs over 16 GiB of workspace",
        lambda call: not slicing.fits(call.config, call.operands, 1, 1, slicing.QUADRATIC_LIMIT),
        rule.FRONTEND,
    ),
    Workaround(
        "too many heads for the launch grid, 32-bit offsets or a bounded workspace",
        lambda call: slicing.heads_per_slice(call.config, call.operands) < call.sizes.n,
        slicing.slice_heads,
        rule.MEASURED,
    ),
    Workaround(
        "too many examples for the launch grid, 32-bit offsets or a bounded workspace",
        lambda call: slicing.batch_per_slice(call.config, call.operands) < call.sizes.b,
        slicing.slice_batch,
        rule.MEASURED,
    ),
)
