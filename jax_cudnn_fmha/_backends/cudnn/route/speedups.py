"""Where cuDNN is right but slow, and the adapters that make it faster."""

from jax_cudnn_fmha._backends.cudnn.adapters import (
    band,
    bias,
    bias_gradient,
    masks,
    split_kv,
    varlen,
)
from jax_cudnn_fmha._backends.cudnn.route import conditions
from jax_cudnn_fmha._backends.cudnn.route.conditions import HOPPER
from jax_cudnn_fmha._backends.cudnn.route.rule import MEASURED, Rule

SPLIT_KV = Rule(
    "a few queries leave most of the GPU idle, and NaN in a cache's padding reaches the output",
    conditions.reads_kv_cache,
    split_kv.split_kv_cache,
    MEASURED,
)

OWN_BIAS_GRADIENT = Rule(
    "cuDNN rounds each term of a bias gradient and stores them all, so a kernel of ours computes "
    "that gradient",
    conditions.own_bias_gradient_pays,
    bias_gradient.sum_in_own_kernel,
    MEASURED,
    gpus=HOPPER,
)

OWN_BIAS_GRADIENT_UNEXAMINED = OWN_BIAS_GRADIENT._replace(
    condition=lambda call: (
        conditions.own_bias_gradient_pays(call) and not conditions.examines_mask(call)
    )
)

MASK_AS_VARLEN = Rule(
    "a dense mask skips no tiles; at run time, causality, padding or documents replace it",
    lambda call: conditions.examines_mask(call) and conditions.can_pack(call),
    masks.recognise_documents,
    MEASURED,
)

MASK_AS_BAND = Rule(
    "a dense mask skips no tiles; at run time, causality replaces it",
    lambda call: conditions.examines_mask(call) and not conditions.can_pack(call),
    masks.recognise_band,
    MEASURED,
)

LENGTHS_AS_VARLEN = Rule(
    "in the dense layout cuDNN reads the padding, which would have to be cleared",
    conditions.lengths_can_be_varlen,
    varlen.lengths_as_spans,
    MEASURED,
    gpus=HOPPER,
)

BAND_OFF_DIAGONAL = Rule(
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
)

RAGGED_BAND_OFF_DIAGONAL = Rule(
    "the ragged backward pass skips no tiles of a two-sided band",
    lambda call: (
        call.is_backward
        and not (call.draws_dropout or call.has_score_mod)
        and conditions.segments_have_two_sided_band(call)
    ),
    varlen.shift_segments_to_diagonal,
    MEASURED,
)

SHARED_BIAS = Rule(
    "a large bias that the examples share is read from memory again for each of them",
    conditions.rereads_bias,
    bias.swap_batch_and_heads,
    MEASURED,
    gpus=HOPPER,
)
