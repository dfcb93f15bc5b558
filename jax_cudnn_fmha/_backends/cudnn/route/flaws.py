"""Why the default passes cuDNN over: results that may be worse than promised, or a slow detour."""

import jax.numpy as jnp

from jax_cudnn_fmha._backends.cudnn.route import conditions
from jax_cudnn_fmha._backends.cudnn.route.call import Call
from jax_cudnn_fmha._backends.shared.added_terms import added_terms
from jax_cudnn_fmha._backends.shared.long_sums import LONGEST_SUM, longest_sum
from jax_cudnn_fmha._core.kv_cache import page_size
from jax_cudnn_fmha._core.problem import SCORE, Config


def _only_adds(config: Config) -> bool:
    assert config.score_mod is not None
    return added_terms(config)[0] is config.score_mod.jaxpr.invars[SCORE]


def _less_accurate(call: Call) -> dict[str, bool]:
    config, operands = call.config, call.operands
    return {
        "cuDNN's forward pass drops digits of the output that derivatives need": (
            config.keeps_remainder and not call.is_backward
        ),
        "cuDNN's dropout mask would tie the gradients to its forward pass": call.draws_dropout,
        "cuDNN's arithmetic in a score_mod is not JAX's in every case": call.has_score_mod
        and not (call.is_backward and _only_adds(config) and not config.fine_delta),
        "cuDNN would round a traced scale into the query": operands.scale is not None,
        "cuDNN's float16 gradients underflow on long rows": (
            call.is_backward and operands.query.dtype == jnp.float16
        ),
        "cuDNN's sums over so many tokens fade": max(
            longest_sum(config, call.sizes, False),
            longest_sum(config, call.sizes, True) * call.is_backward,
        )
        > LONGEST_SUM,
    }


def _distrusted(call: Call) -> dict[str, bool]:
    """What other projects keep from cuDNN on GPUs that this package has not run on."""
    (sm, version, _), config, (_, t, s, *_) = call.target, call.config, call.sizes
    is_consumer = sm in conditions.CONSUMER_BLACKWELL
    reads_cache = not call.is_backward and (
        call.is_paged or (t < s and (config.bottom_right or t <= 128))
    )
    return {
        "TransformerEngine turns cuDNN off for KV caches on this GPU": (
            reads_cache and (sm == 89 or is_consumer)
        ),
        "TransformerEngine turns cuDNN off for deterministic gradients on this GPU": (
            call.is_backward and config.deterministic and (sm // 10 == 8 or is_consumer)
        ),
        "TransformerEngine turns cuDNN off for this window at this head size on this GPU": (
            sm in conditions.DATACENTRE_BLACKWELL
            and conditions.head_size(call) > 192
            and config.left is not None
            and config.right != 0
        ),
        "PyTorch turns this cuDNN off on this GPU for one query, which it gets wrong": (
            100 <= sm < 120 and version <= 92500 and version != 92401 and t == 1
        ),
    }


def flaw(call: Call) -> str | None:
    """Why the default must keep a call, which no adapter has changed yet, from cuDNN, or None."""
    causes = _less_accurate(call) | _distrusted(call)
    return next((cause for cause, holds in causes.items() if holds), None)


def detour(call: Call) -> str | None:
    """Why cuDNN would be slow on a call, which no adapter has changed yet, or None."""
    config, operands = call.config, call.operands
    is_dense = "cuDNN would read {} as a dense bias, and skip no tiles".format
    causes = {
        is_dense("a mask"): operands.mask is not None or config.mask_mod is not None,
        is_dense("a selection"): operands.selection is not None,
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
