"""Every known way in which cuDNN refuses, miscomputes or crawls, and the adapter that avoids it.

cuDNN accepting a graph proves nothing about its result. The table runs from the outermost adapter
to the innermost, and each condition sees the problem as the adapters before it have left it.
docs/faults.md also lists the reported faults that no route can reach.
"""

import math

import jax.numpy as jnp

from jax_cudnn_fmha._backends.cudnn.adapters import (
    band,
    bias,
    bias_gradient,
    dropout,
    logsumexp,
    masks,
    padding,
    scale,
    score_mod,
    segments,
    shapes,
    slicing,
)
from jax_cudnn_fmha._backends.cudnn.adapters import split_kv as decoding
from jax_cudnn_fmha._backends.cudnn.adapters import varlen as spans
from jax_cudnn_fmha._backends.cudnn.route import conditions
from jax_cudnn_fmha._backends.cudnn.route.conditions import DATACENTRE_BLACKWELL, HOPPER, NOT_HOPPER
from jax_cudnn_fmha._backends.cudnn.route.rule import (
    ALL_VERSIONS,
    FRONTEND,
    MEASURED,
    PRECAUTION,
    Fault,
)
from jax_cudnn_fmha._backends.shared import fp8
from jax_cudnn_fmha._core.kv_cache import page_size
from jax_cudnn_fmha._core.problem import LARGEST_HEAD
from jax_cudnn_fmha._core.visibility import may_have_empty_rows

# These hold whatever the batch, the heads and the options.
LIMITS = (
    Fault(
        "cuDNN's kernels take only bfloat16 and float16; cast query, key and value to use them "
        "(in Flax, give the module dtype=jnp.bfloat16)",
        lambda call: call.operands.query.dtype not in (jnp.bfloat16, jnp.float16),
        None,
        MEASURED,
    ),
    Fault(
        f"head sizes above {LARGEST_HEAD} are not supported: cuDNN takes up to 256, and the "
        f"blockwise backend is tuned and tested only up to {LARGEST_HEAD}",
        lambda call: conditions.head_size(call) > LARGEST_HEAD,
        None,
        MEASURED,
    ),
    Fault(
        "cuDNN has no fast kernel for head sizes above 256",
        lambda call: conditions.head_size(call) > 256,
        None,
        MEASURED,
    ),
    Fault(
        "on this GPU cuDNN's backward pass takes head sizes only up to 128",
        lambda call: call.is_backward and conditions.head_size(call) > 128,
        None,
        FRONTEND,
        gpus=NOT_HOPPER - frozenset(DATACENTRE_BLACKWELL),
    ),
)

_STORED_BIAS_TERMS = Fault(
    "cuDNN rounds each term of a bias gradient and stores them all, so a kernel of ours computes "
    "that gradient",
    conditions.own_bias_gradient_pays,
    bias_gradient.sum_in_own_kernel,
    MEASURED,
    gpus=HOPPER,
)

FAULTS = (
    *LIMITS,
    Fault(
        "cuDNN's fp8 kernels lose weight over long rows, and give wrong key gradients in some "
        "runs, so this pass runs in 16 bits",
        lambda call: call.config.fp8,
        fp8.round_inputs,
        MEASURED,
    ),
    Fault(
        "a paged cache needs head sizes that are multiples of 8",
        lambda call: call.is_paged and math.gcd(call.sizes.d, call.sizes.e) % shapes.ALIGNMENT != 0,
        None,
        FRONTEND,
    ),
    Fault(
        "too many queries over a paged cache for the launch grid or 32-bit offsets",
        lambda call: call.is_paged and conditions.too_many_rows(call),
        None,
        MEASURED,
    ),
    Fault(
        "cuDNN refuses a page size that is no power of two, so each page counts as several",
        lambda call: page_size(call.operands).bit_count() != 1,
        decoding.subdivide_pages,
        FRONTEND,
    ),
    Fault(
        "cuDNN may read only full pages, so a large page counts as several",
        lambda call: page_size(call.operands) > decoding.largest_page(call.operands),
        decoding.subdivide_pages,
        MEASURED,
    ),
    Fault(
        "a cache is read without a mask, so keys that only some rows of a chunk see are gathered",
        lambda call: (
            conditions.reads_cache(call)
            and call.config.bottom_right
            and call.sizes.t > decoding.FEW_QUERIES
        ),
        decoding.split_off_edges,
        MEASURED,
    ),
    Fault(
        "a few queries leave most of the GPU idle, and NaN in a cache's padding reaches the output",
        conditions.reads_cache,
        decoding.read_in_pieces,
        MEASURED,
    ),
    Fault(
        "score_mod adds a term that cuDNN cannot compute, so it becomes a bias",
        lambda call: (
            call.has_score_mod and bool(score_mod.causes_of_a_bias(call.config, call.operands))
        ),
        score_mod.added_terms_as_bias,
        MEASURED,
        causes=score_mod.causes_of_a_bias,
    ),
    Fault(
        "only on Hopper does cuDNN run a score_mod, or the backward pass of logits_soft_cap",
        lambda call: call.has_score_mod or (call.is_backward and call.modifies_scores),
        None,
        PRECAUTION,
        gpus=NOT_HOPPER,
    ),
    Fault(
        "cuDNN takes pointwise steps, not a Python function",
        lambda call: call.has_score_mod,
        score_mod.translate_score_mod,
        MEASURED,
        causes=score_mod.causes_of_inputs,
    ),
    Fault(
        "segment ids cannot use the ragged layout beside these options, or on this GPU",
        lambda call: (
            call.operands.q_segments is not None
            and (call.operands.mask is not None or not conditions.can_pack(call))
        ),
        segments.segments_as_mask,
        FRONTEND,
    ),
    # Ahead of slicing, which it spares. A mask that is examined comes first, to skip tiles.
    _STORED_BIAS_TERMS._replace(
        condition=lambda call: (
            conditions.own_bias_gradient_pays(call) and not conditions.examines_mask(call)
        )
    ),
    Fault(
        "a single head is too large for cuDNN's 32-bit offsets, or needs over 16 GiB of workspace",
        lambda call: not slicing.fits(call.config, call.operands, 1, 1, slicing.QUADRATIC_LIMIT),
        None,
        FRONTEND,
    ),
    Fault(
        "too many heads for the launch grid, 32-bit offsets or a bounded workspace",
        lambda call: slicing.heads_per_slice(call.config, call.operands) < call.sizes.n,
        slicing.slice_heads,
        MEASURED,
    ),
    Fault(
        "too many examples for the launch grid, 32-bit offsets or a bounded workspace",
        lambda call: slicing.examples_per_slice(call.config, call.operands) < call.sizes.b,
        slicing.slice_batch,
        MEASURED,
    ),
    Fault(
        "a scale that is not positive turns masked scores into NaN",
        lambda call: call.config.scale <= 0,
        scale.make_scale_positive,
        MEASURED,
        reaches_pieces=True,
    ),
    Fault(
        "the bias must be float32 or of the query's dtype",
        lambda call: conditions.bias_dtype_outside(call, call.operands.query.dtype, jnp.float32),
        bias.widen_bias,
        FRONTEND,
    ),
    Fault(
        "cuDNN takes offsets, not segment ids; at run time, ids that come back in a row, average "
        "under 16 tokens or cut across the band become a dense mask or, in long rows, take the "
        "blockwise backend",
        lambda call: call.operands.q_segments is not None,
        segments.pack_segments,
        MEASURED,
    ),
    Fault(
        "a dense mask skips no tiles; at run time, causality, padding or documents replace it",
        lambda call: conditions.examines_mask(call) and conditions.can_pack(call),
        masks.recognise_documents,
        MEASURED,
    ),
    Fault(
        "a dense mask skips no tiles; at run time, causality replaces it",
        lambda call: conditions.examines_mask(call) and not conditions.can_pack(call),
        masks.recognise_band,
        MEASURED,
    ),
    _STORED_BIAS_TERMS,
    Fault(
        "in the dense layout cuDNN reads the padding, which would have to be cleared",
        conditions.lengths_can_be_spans,
        spans.lengths_as_spans,
        MEASURED,
    ),
    Fault(
        "the output of a padded or keyless row is undefined",
        lambda call: not call.is_backward and may_have_empty_rows(call.config, call.operands),
        padding.define_rows_empty_by_position,
        MEASURED,
    ),
    Fault(
        "the output of a row that a mask or bias hides entirely is undocumented",
        lambda call: not call.is_backward and call.has_bias_or_mask,
        padding.define_rows_empty_by_bias,
        PRECAUTION,
        gpus=NOT_HOPPER,
    ),
    Fault(
        "a logsumexp of -inf gives NaN gradients",
        lambda call: (
            call.is_backward
            and (
                call.has_bias_or_mask
                or call.has_score_mod
                or may_have_empty_rows(call.config, call.operands)
            )
        ),
        padding.silence_empty_rows,
        FRONTEND,
    ),
    Fault(
        "NaN in padding reaches the output and the gradients",
        lambda call: call.has_lengths,
        padding.clear_padding,
        MEASURED,
    ),
    Fault(
        "head sizes must be multiples of 8, and of 16 in the ragged layout",
        lambda call: (
            math.gcd(call.sizes.d, call.sizes.e) % shapes.head_alignment(call.operands) != 0
        ),
        shapes.align_head_sizes,
        FRONTEND,
        reaches_pieces=True,
    ),
    Fault(
        "the backward pass takes no cotangent for the logsumexp (bfloat16)",
        lambda call: call.has_lse_cotangent and call.operands.query.dtype == jnp.bfloat16,
        logsumexp.fold_into_output,
        FRONTEND,
    ),
    Fault(
        "the backward pass takes no cotangent for the logsumexp (float16)",
        lambda call: call.has_lse_cotangent,
        logsumexp.add_second_pass,
        FRONTEND,
    ),
    Fault(
        "ragged gradients are wrong for head sizes above 192 with values from 65 to 128",
        lambda call: (
            call.is_backward and call.is_packed and call.sizes.d > 192 and 64 < call.sizes.e <= 128
        ),
        shapes.equalize_head_sizes,
        FRONTEND,
        gpus=HOPPER,
        versions=range(92501),
    ),
    Fault(
        "the output is wrong when only the value's head size exceeds 128",
        lambda call: not call.is_backward and call.sizes.d <= 128 < call.sizes.e,
        shapes.equalize_head_sizes,
        FRONTEND,
        gpus=DATACENTRE_BLACKWELL,
        versions=range(92301, 92900),
        reaches_pieces=True,
    ),
    Fault(
        "a row whose bias is huge throughout, such as -1e9, gets wrong gradients or no output",
        lambda call: call.operands.needs_offset and not call.may_fill_rows,
        bias.offset_rows,
        MEASURED,
    ),
    Fault(
        "score_mod may fill a row with a huge finite number, and such a row takes more forward "
        "passes; masking with -inf is faster",
        lambda call: call.may_fill_rows,
        bias.offset_rows_by_trial,
        MEASURED,
    ),
    Fault(
        "a row that score_mod fills with a huge number that is known only at run time",
        lambda call: call.is_backward and call.has_score_mod and not call.may_fill_rows,
        score_mod.refuse_coarse_logsumexp,
        MEASURED,
    ),
    Fault(
        "the backward pass refuses a bias gradient beside the derivative of a score modifier",
        lambda call: call.config.bias_grad and conditions.has_gradient_program(call),
        bias.separate_bias_gradient,
        MEASURED,
    ),
    Fault(
        "a bias gradient is stored times the scale, which can underflow in float16",
        lambda call: (
            call.config.bias_grad
            and call.operands.query.dtype == jnp.float16
            and call.config.scale < 1
        ),
        scale.move_scale_into_query,
        MEASURED,
    ),
    Fault(
        "a bias gradient is stored times the scale, which rounds it twice",
        lambda call: (
            conditions.has_unsummed_bias_gradient(call)
            and call.config.scale != scale.power_of_two(call.config.scale)
        ),
        scale.move_scale_into_program,
        MEASURED,
        # The others run no score program in the backward pass.
        gpus=HOPPER,
    ),
    Fault(
        "cuDNN takes no boolean mask",
        lambda call: call.operands.mask is not None,
        bias.mask_as_bias,
        FRONTEND,
    ),
    Fault(
        "a dropout mask with a separate scale puts dQ and dK a few percent off",
        lambda call: call.operands.dropout_mask is not None,
        dropout.scale_dropout_mask,
        MEASURED,
    ),
    Fault(
        "the backward pass runs score programs only on Hopper",
        conditions.needs_score_program,
        bias.fold_into_bias,
        PRECAUTION,
        gpus=NOT_HOPPER,
    ),
    Fault(
        "with this cuDNN a float32 bias or a dropout mask may crash the kernel",
        lambda call: (
            conditions.bias_dtype_outside(call, call.operands.query.dtype)
            or call.operands.dropout_mask is not None
        ),
        None,
        FRONTEND,
        gpus=DATACENTRE_BLACKWELL,
        versions=range(92800, ALL_VERSIONS.stop),
    ),
    Fault(
        "the backward pass skips no tiles unless the band ends on the top-left diagonal",
        lambda call: (
            call.is_backward
            and not (call.config.bias_grad or call.is_packed or call.draws_dropout)
            # On the idle rows, a modifier could give NaN.
            and not call.has_score_mod
            and band.shift_pays(call.config, call.operands)
        ),
        band.shift_to_diagonal,
        MEASURED,
    ),
    Fault(
        "the ragged backward pass skips no tiles of a two-sided band",
        lambda call: (
            call.is_backward
            and not (call.draws_dropout or call.has_score_mod)
            and conditions.spans_have_two_sided_band(call)
        ),
        spans.spread_spans,
        MEASURED,
    ),
    Fault(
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
    ),
    Fault(
        "planning the backward pass of a single query with a single head crashes the process",
        lambda call: call.is_backward and call.sizes.b == call.sizes.n == call.sizes.t == 1,
        shapes.align_sequences,
        "cuDNN 9.27, without a device",
    ),
    Fault(
        "for a single query, the two passes draw different dropout masks",
        lambda call: call.draws_dropout and call.sizes.t == 1,
        shapes.align_sequences,
        MEASURED,
    ),
    Fault(
        "for a single query, a score_mod or the subtraction of a huge bias gives a wrong output",
        lambda call: (
            call.sizes.t == 1 and (call.has_score_mod or call.operands.row_offset is not None)
        ),
        shapes.align_sequences,
        MEASURED,
    ),
    Fault(
        "one causal query with grouped heads is a listed known issue",
        lambda call: (
            call.sizes.t == 1 and call.config.right is not None and call.sizes.n > call.sizes.k
        ),
        shapes.align_sequences,
        "cuDNN 9.18.1 release notes",
    ),
    Fault(
        "rows of a bias or dropout mask that are not 16-byte aligned",
        lambda call: (
            (call.operands.bias is not None or call.operands.dropout_mask is not None)
            and call.sizes.s % 8 != 0
        ),
        shapes.align_sequences,
        PRECAUTION,
        gpus=NOT_HOPPER,
    ),
    Fault(
        "a bias that broadcasts over queries or keys gives wrong gradients",
        conditions.bias_lacks_entries,
        bias.expand_bias,
        MEASURED,
    ),
    Fault(
        "an array in the form that cuDNN needs has over 2^31 elements",
        conditions.outgrew_32_bits,
        None,
        FRONTEND,
    ),
    Fault(
        "an example without keys leaves its outputs and gradients unwritten",
        lambda call: call.has_lengths,
        padding.avoid_empty_keys,
        MEASURED,
    ),
    Fault(
        "very negative logits give NaN gradients in a partial last tile",
        lambda call: (
            (call.is_backward or call.draws_dropout or call.has_score_mod)
            and conditions.lacks_lengths(call)
            and conditions.last_tile_is_partial(call)
        ),
        shapes.state_lengths,
        MEASURED,
    ),
    Fault(
        "with more queries than keys, a left bound or a bottom-right band needs lengths",
        lambda call: (
            conditions.lacks_lengths(call)
            and call.sizes.t > call.sizes.s
            and (call.config.left is not None or call.config.bottom_right)
        ),
        shapes.state_lengths,
        FRONTEND,
    ),
    Fault(
        "a large bias that the examples share is read from memory again for each of them",
        conditions.rereads_bias,
        bias.swap_batch_and_heads,
        MEASURED,
        gpus=HOPPER,
    ),
)
