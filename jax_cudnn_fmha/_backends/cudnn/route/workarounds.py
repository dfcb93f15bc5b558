"""Where cuDNN accepts a graph and then miscomputes or crashes, and the adapters that avoid it.

docs/cudnn.md also lists the reported faults that no route can reach.
"""

import jax.numpy as jnp

from jax_cudnn_fmha._backends.cudnn.adapters import (
    bias,
    dropout,
    logsumexp,
    padding,
    scale,
    score_mod,
    shapes,
    slicing,
    varlen,
)
from jax_cudnn_fmha._backends.cudnn.route import conditions
from jax_cudnn_fmha._backends.cudnn.route.conditions import DATACENTRE_BLACKWELL, HOPPER, NOT_HOPPER
from jax_cudnn_fmha._backends.cudnn.route.rule import FRONTEND, MEASURED, PRECAUTION, Rule
from jax_cudnn_fmha._backends.shared import fp8
from jax_cudnn_fmha._backends.shared.scale import make_scale_positive

FP8 = Rule(
    "cuDNN's fp8 kernels lose weight over long rows, and give wrong key gradients in some "
    "runs, so this pass runs in 16 bits",
    lambda call: call.config.fp8,
    fp8.round_inputs,
    MEASURED,
)

ROUNDED_DELTA = Rule(
    "the rounding of the output would show in the gradients of dominated rows",
    lambda call: call.is_backward and call.config.keeps_remainder,
    logsumexp.exact_delta,
    MEASURED,
)

NAN_IN_HIDDEN_KEYS = Rule(
    "NaN in a key that the mask hides from every query reaches the output and the gradients",
    lambda call: call.operands.mask is not None,
    padding.clear_hidden_keys,
    MEASURED,
)

TOO_MANY_HEADS = Rule(
    "too many heads for the launch grid, 32-bit offsets or a bounded workspace",
    lambda call: slicing.heads_per_slice(call.config, call.operands) < call.sizes.n,
    slicing.slice_heads,
    MEASURED,
)

TOO_LARGE_A_BATCH = Rule(
    "too many examples for the launch grid, 32-bit offsets or a bounded workspace",
    lambda call: slicing.batch_per_slice(call.config, call.operands) < call.sizes.b,
    slicing.slice_batch,
    MEASURED,
)

SCALE_NOT_POSITIVE = Rule(
    "a scale that is not positive turns masked scores into NaN",
    lambda call: call.config.scale <= 0,
    make_scale_positive,
    MEASURED,
    reaches_split_kv=True,
)

ROWS_EMPTY_BY_POSITION = Rule(
    "the output of a padded or keyless row is undefined",
    lambda call: not call.is_backward and conditions.has_rows_without_keys(call),
    padding.define_rows_empty_by_position,
    MEASURED,
)

ROWS_EMPTY_BY_BIAS = Rule(
    "the output of a row that a mask or bias hides entirely is undocumented",
    lambda call: not call.is_backward and call.has_bias_or_mask,
    padding.define_rows_empty_by_bias,
    PRECAUTION,
    gpus=NOT_HOPPER,
)

GRADIENTS_OF_EMPTY_ROWS = Rule(
    "a logsumexp of -inf gives NaN gradients",
    lambda call: (
        call.is_backward
        and (call.has_bias_or_mask or call.has_score_mod or conditions.has_rows_without_keys(call))
    ),
    padding.silence_empty_rows,
    FRONTEND,
)

NAN_IN_PADDING = Rule(
    "NaN in padding reaches the output and the gradients",
    lambda call: call.has_lengths,
    padding.clear_padding,
    MEASURED,
)

NAN_BETWEEN_SEGMENTS = Rule(
    "NaN in the padding between segments may reach the output and the gradients",
    lambda call: call.is_packed,
    varlen.clear_gaps,
    PRECAUTION,
    gpus=NOT_HOPPER,
)

RAGGED_NARROW_VALUES = Rule(
    "ragged gradients are wrong for head sizes above 192 with values from 65 to 128",
    lambda call: (
        call.is_backward and call.is_packed and call.sizes.d > 192 and 64 < call.sizes.e <= 128
    ),
    shapes.equalize_head_sizes,
    FRONTEND,
    gpus=HOPPER,
    versions=range(92501),
)

WIDE_VALUES = Rule(
    "the output is wrong when only the value's head size exceeds 128",
    lambda call: not call.is_backward and call.sizes.d <= 128 < call.sizes.e,
    shapes.equalize_head_sizes,
    FRONTEND,
    gpus=DATACENTRE_BLACKWELL,
    versions=range(92301, 92900),
    reaches_split_kv=True,
)

HUGE_BIAS = Rule(
    "a row whose bias is huge throughout, such as -1e9, gets wrong gradients or no output",
    lambda call: call.operands.needs_offset and not call.may_fill_rows,
    bias.offset_rows,
    MEASURED,
)

HUGE_FILL = Rule(
    "score_mod may fill a row with a huge finite number, and such a row takes more forward "
    "passes; masking with -inf is faster",
    lambda call: call.may_fill_rows,
    bias.offset_rows_by_trial,
    MEASURED,
)

HUGE_FILL_AT_RUN_TIME = Rule(
    "a row that score_mod fills with a huge number that is known only at run time",
    lambda call: call.is_backward and call.has_score_mod and not call.may_fill_rows,
    score_mod.refuse_coarse_logsumexp,
    MEASURED,
)

BIAS_GRADIENT_UNDERFLOW = Rule(
    "a bias gradient is stored times the scale, which can underflow in float16",
    lambda call: (
        call.config.bias_grad and call.operands.query.dtype == jnp.float16 and call.config.scale < 1
    ),
    scale.move_scale_into_query,
    MEASURED,
)

BIAS_GRADIENT_ROUNDED_TWICE = Rule(
    "a bias gradient is stored times the scale, which rounds it twice",
    lambda call: (
        conditions.has_unsummed_bias_gradient(call)
        and call.config.scale != scale.power_of_two(call.config.scale)
    ),
    scale.move_scale_into_program,
    MEASURED,
    # Other GPUs run no score program in the backward pass.
    gpus=HOPPER,
)

DROPOUT_MASK_SCALE = Rule(
    "a dropout mask with a separate scale puts dQ and dK a few percent off",
    lambda call: call.operands.dropout_mask is not None,
    dropout.scale_dropout_mask,
    MEASURED,
)

SINGLE_QUERY_AND_HEAD = Rule(
    "planning the backward pass of a single query with a single head crashes the process",
    lambda call: call.is_backward and call.sizes.b == call.sizes.n == call.sizes.t == 1,
    shapes.align_sequences,
    "cuDNN 9.27, without a device",
)

SINGLE_QUERY_DROPOUT = Rule(
    "for a single query, the two passes draw different dropout masks",
    lambda call: call.draws_dropout and call.sizes.t == 1,
    shapes.align_sequences,
    MEASURED,
)

SINGLE_QUERY_PROGRAM = Rule(
    "for a single query, a score_mod or the subtraction of a huge bias gives a wrong output",
    lambda call: call.sizes.t == 1 and (call.has_score_mod or call.operands.row_offset is not None),
    shapes.align_sequences,
    MEASURED,
)

SINGLE_QUERY_GQA = Rule(
    "one causal query with grouped heads is a listed known issue",
    lambda call: (
        call.sizes.t == 1 and call.config.right is not None and call.sizes.n > call.sizes.k
    ),
    shapes.align_sequences,
    "cuDNN 9.18.1 release notes",
)

UNALIGNED_BIAS_ROWS = Rule(
    "rows of a bias or dropout mask that are not 16-byte aligned",
    lambda call: (
        (call.operands.bias is not None or call.operands.dropout_mask is not None)
        and call.sizes.s % 8 != 0
    ),
    shapes.align_sequences,
    PRECAUTION,
    gpus=NOT_HOPPER,
)

BROADCAST_BIAS = Rule(
    "a bias that broadcasts over queries or keys gives wrong gradients",
    conditions.bias_lacks_entries,
    bias.expand_bias,
    MEASURED,
)

NO_KEYS = Rule(
    "an example without keys leaves its outputs and gradients unwritten",
    lambda call: call.has_lengths,
    padding.avoid_empty_keys,
    MEASURED,
)

PARTIAL_LAST_TILE = Rule(
    "very negative logits give NaN gradients in a partial last tile",
    lambda call: (
        (call.is_backward or call.draws_dropout or call.has_score_mod)
        and conditions.lacks_lengths(call)
        and conditions.last_tile_is_partial(call)
    ),
    shapes.state_lengths,
    MEASURED,
)
