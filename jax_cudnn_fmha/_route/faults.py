"""Every known way in which cuDNN refuses, miscomputes or crawls, and the adapter that avoids it.

cuDNN accepting a graph proves nothing about its result. The table runs from the outermost adapter
to the innermost, and each condition sees the problem as the adapters before it have left it.
docs/faults.md also lists the reported faults that no route can reach.
"""

from collections.abc import Callable, Container
from typing import NamedTuple

import jax.numpy as jnp

from jax_cudnn_fmha._adapters import band, bias, logsumexp, padding, shapes, slicing
from jax_cudnn_fmha._problem import Backend
from jax_cudnn_fmha._route.call import Call
from jax_cudnn_fmha._visibility import may_have_empty_rows

ALL_GPUS = range(1000)
HOPPER = range(90, 100)
DATACENTRE_BLACKWELL = range(100, 110)
NOT_HOPPER = frozenset(ALL_GPUS) - frozenset(HOPPER)
ALL_VERSIONS = range(10**6)

MEASURED = "measured on an H100"
FRONTEND = "cudnn-frontend 1.35.1"
PRECAUTION = "precaution: only Hopper was shown to be right"


class Fault(NamedTuple):
    symptom: str
    condition: Callable[[Call], bool]
    # None means that there is no remedy: the call goes to the blockwise backend.
    remedy: Callable[[Backend], Backend] | None
    source: str
    gpus: Container[int] = ALL_GPUS
    versions: Container[int] = ALL_VERSIONS

    def affects(self, call: Call) -> bool:
        sm, version = call.target
        return sm in self.gpus and version in self.versions and self.condition(call)


def _head_size(call: Call) -> int:
    return max(call.sizes.d, call.sizes.e)


def _bias_dtype_outside(call: Call, *dtypes: object) -> bool:
    return call.operands.bias is not None and call.operands.bias.dtype not in dtypes


def _bias_lacks_entries(call: Call) -> bool:
    if call.operands.bias is None:
        return False
    *_, rows, keys = call.operands.bias.shape
    follows_zero_stride = call.target.sm in HOPPER and not call.config.bias_grad
    return keys < call.sizes.s or (rows < call.sizes.t and not follows_zero_stride)


def _needs_score_program(call: Call) -> bool:
    with_band = call.operands.bias is not None and call.config.bottom_right
    return with_band or call.operands.row_offset is not None


def _last_tile_is_partial(call: Call) -> bool:
    return call.sizes.s % 128 != 0 or call.sizes.t % 64 != 0


FAULTS = (
    Fault(
        "cuDNN's kernels take only bfloat16 and float16; cast query, key and value to use them",
        lambda call: call.operands.query.dtype not in (jnp.bfloat16, jnp.float16),
        None,
        MEASURED,
    ),
    Fault(
        "cuDNN has no fast kernel for head sizes above 256",
        lambda call: _head_size(call) > 256,
        None,
        MEASURED,
    ),
    Fault(
        "on this GPU cuDNN's backward pass takes head sizes only up to 128",
        lambda call: call.is_backward and _head_size(call) > 128,
        None,
        FRONTEND,
        gpus=NOT_HOPPER - frozenset(DATACENTRE_BLACKWELL),
    ),
    Fault(
        "a single head needs over 2^31 elements, or over 16 GiB of workspace, in cuDNN",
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
        shapes.make_scale_positive,
        MEASURED,
    ),
    Fault(
        "the bias must be float32 or of the query's dtype",
        lambda call: _bias_dtype_outside(call, call.operands.query.dtype, jnp.float32),
        bias.widen_bias,
        FRONTEND,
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
            and (call.has_bias_or_mask or may_have_empty_rows(call.config, call.operands))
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
        "head sizes must be multiples of 8",
        lambda call: call.sizes.d % 8 != 0 or call.sizes.e % 8 != 0,
        shapes.align_head_sizes,
        FRONTEND,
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
        "the output is wrong when only the value's head size exceeds 128",
        lambda call: not call.is_backward and call.sizes.d <= 128 < call.sizes.e,
        shapes.equalize_head_sizes,
        FRONTEND,
        gpus=DATACENTRE_BLACKWELL,
        versions=range(92301, 92900),
    ),
    Fault(
        "a row whose bias is huge throughout, such as -1e9, gets wrong gradients or no output",
        lambda call: call.operands.bias is not None,
        bias.offset_rows,
        MEASURED,
    ),
    Fault(
        "cuDNN takes no boolean mask",
        lambda call: call.operands.mask is not None,
        bias.mask_as_bias,
        FRONTEND,
    ),
    Fault(
        "the backward pass runs score programs only on Hopper",
        _needs_score_program,
        bias.fold_into_bias,
        PRECAUTION,
        gpus=NOT_HOPPER,
    ),
    Fault(
        "with this cuDNN a float32 bias crashes the kernel; cast the bias to the query's dtype",
        lambda call: _bias_dtype_outside(call, call.operands.query.dtype),
        None,
        FRONTEND,
        gpus=DATACENTRE_BLACKWELL,
        versions=range(92800, ALL_VERSIONS.stop),
    ),
    Fault(
        "the backward pass skips no tiles unless the band ends on the top-left diagonal",
        lambda call: (
            call.is_backward
            and not call.config.bias_grad
            and band.shift_pays(call.config, call.operands)
        ),
        band.shift_to_diagonal,
        MEASURED,
    ),
    Fault(
        "the backward pass refuses one query with one key",
        lambda call: call.is_backward and call.sizes.t == call.sizes.s == 1,
        shapes.align_sequences,
        FRONTEND,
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
        "rows of the bias that are not 16-byte aligned",
        lambda call: call.operands.bias is not None and call.sizes.s % 8 != 0,
        shapes.align_sequences,
        PRECAUTION,
        gpus=NOT_HOPPER,
    ),
    Fault(
        "a bias that broadcasts over queries or keys gives wrong gradients",
        _bias_lacks_entries,
        bias.expand_bias,
        MEASURED,
    ),
    Fault(
        "an array in the form that cuDNN needs has over 2^31 elements",
        lambda call: any(x.size > slicing.MAX_ELEMENTS for x in call.operands if x is not None),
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
        lambda call: call.is_backward and not call.has_lengths and _last_tile_is_partial(call),
        shapes.state_lengths,
        MEASURED,
    ),
    Fault(
        "with more queries than keys, a left bound or a bottom-right band needs lengths",
        lambda call: (
            not call.has_lengths
            and call.sizes.t > call.sizes.s
            and (call.config.left is not None or call.config.bottom_right)
        ),
        shapes.state_lengths,
        FRONTEND,
    ),
)
