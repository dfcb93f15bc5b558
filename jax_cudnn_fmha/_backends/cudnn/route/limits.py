"""What cuDNN cannot do. A call that meets one of these goes to another backend."""

import math

import jax.numpy as jnp

from jax_cudnn_fmha._backends.cudnn.adapters import slicing
from jax_cudnn_fmha._backends.cudnn.route import conditions
from jax_cudnn_fmha._backends.cudnn.route.conditions import DATACENTRE_BLACKWELL, NOT_HOPPER
from jax_cudnn_fmha._backends.cudnn.route.rule import (
    ALL_VERSIONS,
    FRONTEND,
    MEASURED,
    PRECAUTION,
    Rule,
)
from jax_cudnn_fmha._backends.shared import dense_mask
from jax_cudnn_fmha._backends.shared.alignment import ALIGNMENT
from jax_cudnn_fmha._core.problem import LARGEST_HEAD

DTYPE = Rule(
    "cuDNN's kernels take only bfloat16 and float16; cast query, key and value to use them "
    "(in Flax, give the module dtype=jnp.bfloat16)",
    lambda call: call.operands.query.dtype not in (jnp.bfloat16, jnp.float16),
    None,
    MEASURED,
)

MAX_LOGITS = Rule(
    "cuDNN does not give the largest logits, for return_max_logits",
    lambda call: call.config.max_logits and not call.is_backward,
    None,
    PRECAUTION,
)

ACCURATE_GRAD = Rule(
    "cuDNN's kernels cannot keep the digits that accurate_grad needs",
    lambda call: call.config.accurate,
    None,
    MEASURED,
)

UNTESTED_HEAD_SIZE = Rule(
    f"head sizes above {LARGEST_HEAD} are not supported: cuDNN takes up to 256, and the "
    f"other backends are tuned and tested only up to {LARGEST_HEAD}",
    lambda call: conditions.head_size(call) > LARGEST_HEAD,
    None,
    MEASURED,
)

HEAD_SIZE = Rule(
    "cuDNN has no fast kernel for head sizes above 256",
    lambda call: conditions.head_size(call) > 256,
    None,
    MEASURED,
)

BACKWARD_HEAD_SIZE = Rule(
    "on this GPU cuDNN's backward pass takes head sizes only up to 128",
    lambda call: call.is_backward and conditions.head_size(call) > 128,
    None,
    FRONTEND,
    gpus=NOT_HOPPER - frozenset(DATACENTRE_BLACKWELL),
)

PAGED_HEAD_SIZE = Rule(
    "a paged cache needs head sizes that are multiples of 8",
    lambda call: call.is_paged and math.gcd(call.sizes.d, call.sizes.e) % ALIGNMENT != 0,
    None,
    FRONTEND,
)

PAGED_OPTIONS = Rule(
    "over a paged cache, cuDNN takes no draft_mask and no score_mod",
    lambda call: call.is_paged and (call.operands.draft is not None or call.has_score_mod),
    None,
    PRECAUTION,
)

PAGED_FORMATS = Rule(
    "cuDNN takes no scales for pages, and needs value_pages",
    lambda call: call.operands.kv_scales is not None or call.operands.is_latent,
    None,
    PRECAUTION,
)

PAGED_WINDOW = Rule(
    "over a paged cache, cuDNN needs the sides of local_window_size as Python ints",
    lambda call: call.is_paged and call.operands.window is not None,
    None,
    FRONTEND,
)

PAGED_QUERIES = Rule(
    "too many queries over a paged cache for the launch grid or 32-bit offsets",
    lambda call: call.is_paged and conditions.too_many_rows(call),
    None,
    MEASURED,
)

LARGE_MASK_MOD = Rule(
    f"cuDNN cannot run a mask_mod, and {dense_mask.TOO_LARGE}",
    lambda call: (
        call.config.mask_mod is not None and dense_mask.is_too_large(call.config, call.operands)
    ),
    None,
    FRONTEND,
)

SCORE_MOD_OFF_HOPPER = Rule(
    "only on Hopper does cuDNN run a score_mod, or the backward pass of logits_soft_cap",
    lambda call: call.has_score_mod or (call.is_backward and call.modifies_scores),
    None,
    PRECAUTION,
    gpus=NOT_HOPPER,
)

SINGLE_HEAD = Rule(
    "a single head is too large for cuDNN's 32-bit offsets, or needs over 16 GiB of workspace",
    lambda call: not slicing.fits(call.config, call.operands, 1, 1, slicing.QUADRATIC_LIMIT),
    None,
    FRONTEND,
)

BLACKWELL_BIAS = Rule(
    "with this cuDNN a float32 bias or a dropout mask may crash the kernel",
    lambda call: (
        conditions.bias_dtype_outside(call, call.operands.query.dtype)
        or call.operands.dropout_mask is not None
    ),
    None,
    FRONTEND,
    gpus=DATACENTRE_BLACKWELL,
    versions=range(92800, ALL_VERSIONS.stop),
)

OFFSETS = Rule(
    "an array in the form that cuDNN needs has over 2^31 elements",
    conditions.outgrew_32_bits,
    None,
    FRONTEND,
)
