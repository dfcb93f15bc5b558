"""The calls that flash can run, but on which cuDNN should be faster."""

from jax_cudnn_fmha._backends.flash.heuristics.sm80 import HOPPER
from jax_cudnn_fmha._core.offers import Call
from jax_cudnn_fmha._core.token_view import BATCH_MAJOR
from jax_cudnn_fmha._runtime.gpus import Gpu


def drawback(gpu: Gpu, call: Call) -> str | None:
    if call.operands.selection:
        return None  # cuDNN would get it as a dense mask.
    if call.config.kv_order != BATCH_MAJOR:
        return None  # cuDNN would get a copy of the keys and values.
    return None if gpu.sm == HOPPER else "only cuDNN's kernels are tuned for this GPU"
