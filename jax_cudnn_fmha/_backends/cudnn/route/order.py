"""The one order in which the rules apply, from the outermost adapter to the innermost.

Each condition sees the problem as the adapters before it have left it.
"""

from jax_cudnn_fmha._backends.cudnn.route import limits, lowerings, speedups, workarounds

# These hold whatever the batch, the heads and the options.
LASTING_LIMITS = (
    limits.DTYPE,
    limits.UNTESTED_HEAD_SIZE,
    limits.HEAD_SIZE,
    limits.BACKWARD_HEAD_SIZE,
)

RULES = (
    *LASTING_LIMITS,
    workarounds.FP8,
    limits.PAGED_HEAD_SIZE,
    limits.PAGED_QUERIES,
    lowerings.ODD_PAGES,
    lowerings.LARGE_PAGES,
    lowerings.PREFILL_EDGES,
    speedups.SPLIT_KV,
    lowerings.SCORE_MOD_AS_BIAS,
    limits.SCORE_MOD_OFF_HOPPER,
    lowerings.SCORE_MOD,
    lowerings.SEGMENTS_AS_MASK,
    # Ahead of slicing, which it spares. A mask that is examined comes first, to skip tiles.
    speedups.OWN_BIAS_GRADIENT_UNEXAMINED,
    limits.SINGLE_HEAD,
    workarounds.TOO_MANY_HEADS,
    workarounds.TOO_LARGE_A_BATCH,
    workarounds.SCALE_NOT_POSITIVE,
    lowerings.BIAS_DTYPE,
    lowerings.SEGMENTS_AS_VARLEN,
    speedups.MASK_AS_VARLEN,
    speedups.MASK_AS_BAND,
    speedups.OWN_BIAS_GRADIENT,
    speedups.LENGTHS_AS_VARLEN,
    workarounds.ROWS_EMPTY_BY_POSITION,
    workarounds.ROWS_EMPTY_BY_BIAS,
    workarounds.GRADIENTS_OF_EMPTY_ROWS,
    workarounds.NAN_IN_PADDING,
    lowerings.HEAD_ALIGNMENT,
    lowerings.LSE_COTANGENT_IN_BFLOAT16,
    lowerings.LSE_COTANGENT,
    workarounds.RAGGED_NARROW_VALUES,
    workarounds.WIDE_VALUES,
    workarounds.HUGE_BIAS,
    workarounds.HUGE_FILL,
    workarounds.HUGE_FILL_AT_RUN_TIME,
    lowerings.BIAS_GRADIENT_BESIDE_PROGRAM,
    workarounds.BIAS_GRADIENT_UNDERFLOW,
    workarounds.BIAS_GRADIENT_ROUNDED_TWICE,
    lowerings.MASK_AS_BIAS,
    workarounds.DROPOUT_MASK_SCALE,
    lowerings.PROGRAM_AS_BIAS,
    limits.BLACKWELL_BIAS,
    speedups.BAND_OFF_DIAGONAL,
    speedups.RAGGED_BAND_OFF_DIAGONAL,
    lowerings.SINGLE_KEY,
    workarounds.SINGLE_QUERY_AND_HEAD,
    workarounds.SINGLE_QUERY_DROPOUT,
    workarounds.SINGLE_QUERY_PROGRAM,
    workarounds.SINGLE_QUERY_GQA,
    workarounds.UNALIGNED_BIAS_ROWS,
    workarounds.BROADCAST_BIAS,
    limits.OFFSETS,
    workarounds.NO_KEYS,
    workarounds.PARTIAL_LAST_TILE,
    lowerings.BAND_NEEDS_LENGTHS,
    speedups.SHARED_BIAS,
)
