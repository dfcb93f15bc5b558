"""The features and shapes that cuDNN lacks, and the adapters that express them in those it has."""

import math

import jax.numpy as jnp

from jax_cudnn_fmha._backends.cudnn.adapters import (
    band,
    bias,
    logsumexp,
    scale,
    score_mod,
    segments,
    shapes,
    split_kv,
)
from jax_cudnn_fmha._backends.cudnn.route import conditions
from jax_cudnn_fmha._backends.cudnn.route.conditions import NOT_HOPPER
from jax_cudnn_fmha._backends.cudnn.route.rule import FRONTEND, MEASURED, PRECAUTION, Rule
from jax_cudnn_fmha._backends.shared.dense_mask import mask_mod_as_array
from jax_cudnn_fmha._core.kv_cache import page_size

MASK_MOD = Rule(
    "cuDNN cannot run a mask_mod, so it becomes a dense mask",
    lambda call: call.config.mask_mod is not None,
    mask_mod_as_array,
    FRONTEND,
)

RUN_TIME_SCALE = Rule(
    "a graph fixes its scale, so a traced one is rounded into the query",
    lambda call: call.operands.scale is not None,
    scale.traced_scale_into_query,
    FRONTEND,
)

RUN_TIME_WINDOW = Rule(
    "a graph fixes its band, so a traced window becomes a dense mask",
    lambda call: call.operands.window is not None,
    band.window_as_mask,
    FRONTEND,
)

ODD_PAGES = Rule(
    "cuDNN refuses a page size that is no power of two, so each page counts as several",
    lambda call: page_size(call.operands).bit_count() != 1,
    split_kv.subdivide_pages,
    FRONTEND,
)

LARGE_PAGES = Rule(
    "cuDNN may read only full pages, so a large page counts as several",
    lambda call: page_size(call.operands) > split_kv.largest_page(call.operands),
    split_kv.subdivide_pages,
    MEASURED,
)

PREFILL_EDGES = Rule(
    "a cache is read without a mask, so keys that only some rows of a chunk see are gathered",
    lambda call: (
        conditions.reads_kv_cache(call)
        and call.config.bottom_right
        and call.sizes.t > split_kv.FEW_QUERIES
    ),
    split_kv.split_off_edges,
    MEASURED,
)

SCORE_MOD_AS_BIAS = Rule(
    "score_mod adds a term that cuDNN cannot compute, so it becomes a bias",
    lambda call: (
        call.has_score_mod and bool(score_mod.causes_of_a_bias(call.config, call.operands))
    ),
    score_mod.added_terms_as_bias,
    MEASURED,
    causes=score_mod.causes_of_a_bias,
)

SCORE_MOD = Rule(
    "cuDNN takes pointwise steps, not a Python function",
    lambda call: call.has_score_mod,
    score_mod.translate_score_mod,
    MEASURED,
    causes=score_mod.causes_of_inputs,
)

SEGMENTS_AS_MASK = Rule(
    "segment ids cannot use the ragged layout beside these options, or on this GPU",
    lambda call: (
        call.operands.segment_ids is not None
        and (call.operands.mask is not None or not conditions.can_pack(call))
    ),
    segments.segments_as_mask,
    FRONTEND,
)

BIAS_DTYPE = Rule(
    "the bias must be float32 or of the query's dtype",
    lambda call: conditions.bias_dtype_outside(call, call.operands.query.dtype, jnp.float32),
    bias.widen_bias,
    FRONTEND,
)

SEGMENTS_AS_VARLEN = Rule(
    "cuDNN takes offsets, not segment ids; at run time, ids that come back in a row, average "
    "under 16 tokens or cut across the band become a dense mask or, in long rows, take the "
    "blockwise backend",
    lambda call: call.operands.segment_ids is not None,
    segments.segments_as_varlen,
    MEASURED,
)

HEAD_ALIGNMENT = Rule(
    "head sizes must be multiples of 8, and of 16 in the ragged layout",
    lambda call: math.gcd(call.sizes.d, call.sizes.e) % shapes.head_alignment(call.operands) != 0,
    shapes.align_head_sizes,
    FRONTEND,
    reaches_split_kv=True,
)

LSE_COTANGENT_IN_BFLOAT16 = Rule(
    "the backward pass takes no cotangent for the logsumexp (bfloat16)",
    lambda call: call.has_lse_cotangent and call.operands.query.dtype == jnp.bfloat16,
    logsumexp.fold_into_output,
    FRONTEND,
)

LSE_COTANGENT = Rule(
    "the backward pass takes no cotangent for the logsumexp (float16)",
    lambda call: call.has_lse_cotangent,
    logsumexp.add_second_pass,
    FRONTEND,
)

BIAS_GRADIENT_BESIDE_PROGRAM = Rule(
    "the backward pass refuses a bias gradient beside the derivative of a score modifier",
    lambda call: call.config.bias_grad and conditions.has_gradient_program(call),
    bias.separate_bias_gradient,
    MEASURED,
)

MASK_AS_BIAS = Rule(
    "cuDNN takes no boolean mask",
    lambda call: call.operands.mask is not None,
    bias.mask_as_bias,
    FRONTEND,
)

PROGRAM_AS_BIAS = Rule(
    "the backward pass runs score programs only on Hopper",
    conditions.needs_score_program,
    bias.fold_into_bias,
    PRECAUTION,
    gpus=NOT_HOPPER,
)

SINGLE_KEY = Rule(
    "the backward pass refuses a single key beside a single query, a bias or dropout",
    lambda call: (
        call.sizes.s == 1
        and (
            call.has_dropout
            or (
                call.is_backward
                and (call.sizes.t == 1 or call.has_bias_or_mask or call.modifies_scores)
            )
        )
    ),
    shapes.align_sequences,
    FRONTEND,
)

BAND_NEEDS_LENGTHS = Rule(
    "with more queries than keys, a left bound or a bottom-right band needs lengths",
    lambda call: (
        conditions.lacks_lengths(call)
        and call.sizes.t > call.sizes.s
        and (call.config.left is not None or call.config.bottom_right)
    ),
    shapes.state_lengths,
    FRONTEND,
)
