"""Where cuDNN is right but slow, and the adapters that make it faster."""

from jax_cudnn_fmha._backends.cudnn.adapters import band, bias_gradient, split_kv, varlen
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
