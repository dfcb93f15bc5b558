"""What cuDNN computes only by a slow way round. Off Hopper, flash gets these calls."""

from jax_cudnn_fmha._backends.cudnn.route import conditions
from jax_cudnn_fmha._backends.cudnn.route.call import Call
from jax_cudnn_fmha._core.kv_cache import page_size


def detour(call: Call) -> str | None:
    """Why cuDNN would be slow on a call, which no adapter has changed yet, or None."""
    config, operands = call.config, call.operands
    is_dense = "cuDNN would read {} as a dense bias, and skip no tiles".format
    causes = {
        is_dense("a mask"): operands.mask is not None or config.mask_mod is not None,
        is_dense("a traced window"): operands.window is not None,
        is_dense("these segment ids"): operands.segment_ids is not None
        and not conditions.can_pack(call),
        is_dense("this band"): conditions.needs_score_program(call),
        "cuDNN would read this bias at the size of the scores": conditions.bias_lacks_entries(call),
        "cuDNN's route would copy this bias for each example": call.has_lengths
        and operands.bias is not None
        and len(operands.bias) < call.sizes.b,
        "cuDNN is several times slower under a dropout_mask": operands.dropout_mask is not None,
        "cuDNN would cut these pages into small ones": page_size(operands).bit_count() != 1,
        "cuDNN's backward pass would skip no tiles of this band": call.is_backward
        and bool(config.right)
        and (config.bias_grad or call.draws_dropout),
    }
    return next((cause for cause, holds in causes.items() if holds), None)
