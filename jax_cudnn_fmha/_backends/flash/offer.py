"""Which calls the flash kernels take, and the few adapters around them."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jax_cudnn_fmha._backends.flash import backward, forward
from jax_cudnn_fmha._backends.flash.variant import ELEMENTS, score_hook
from jax_cudnn_fmha._backends.shared.alignment import ALIGNMENT, with_aligned_heads
from jax_cudnn_fmha._backends.shared.fp8 import round_inputs
from jax_cudnn_fmha._backends.shared.rewriting import rewriting
from jax_cudnn_fmha._backends.shared.scale import make_scale_positive
from jax_cudnn_fmha._core.errors import UnsupportedError
from jax_cudnn_fmha._core.offers import Call, Offer, Route
from jax_cudnn_fmha._core.problem import Adapter, Backend, Config, Operands
from jax_cudnn_fmha._runtime import gpus, nvrtc

_HOPPER = 90
_LARGEST_HEAD = 256
# The kernels add up to three positions, and count rows, in 32 bits.
_MOST_TOKENS, _MOST_ROWS = 2**29, 2**31 - 1
# They turn logits into base 2 in float32.
_LARGEST_FACTOR = float(np.finfo(np.float32).max) / 2


def _missing_features(call: Call) -> list[str]:
    config, operands = call.config, call.operands
    wanted = {
        "paged KV cache": operands.page_table is not None,
        "bias": operands.bias is not None,
        "dense mask": operands.mask is not None,
        "score_mod": config.score_mod is not None,
        "dropout": operands.dropout_seed is not None or operands.dropout_mask is not None,
    }
    return [feature for feature, is_wanted in wanted.items() if is_wanted]


def _usable_gpu(platform: str) -> gpus.Gpu:
    gpu = gpus.find(platform, "flash")
    if gpu.sm != _HOPPER:
        raise UnsupportedError(f"flash needs a Hopper GPU, and the {gpu.name} is SM{gpu.sm}")
    nvrtc.version(gpu)
    return gpu


def check_limits(call: Call) -> None:
    """Refuses what `offer` would, however the batch and the heads were split."""
    _usable_gpu(call.platform)
    (_, t, s, _, _, d, e), dtype = call.operands.sizes, call.operands.query.dtype.name
    if dtype not in ELEMENTS:
        raise UnsupportedError(f"flash takes only bfloat16 and float16, not {dtype}")
    if (size := max(d, e)) > _LARGEST_HEAD:
        raise UnsupportedError(f"flash takes head sizes up to {_LARGEST_HEAD}, not {size}")
    if missing := _missing_features(call):
        raise UnsupportedError(f"flash takes no {' and no '.join(missing)}")
    if max(t, s) > _MOST_TOKENS:
        raise UnsupportedError("flash takes sequences of at most 2^29 tokens")
    if max(map(abs, score_hook(call.config).members.values())) > _LARGEST_FACTOR:
        raise UnsupportedError("flash takes no scale, or scale over soft cap, beyond 1.7e38")


@rewriting
def align_head_sizes(config: Config, operands: Operands) -> tuple[Config, Operands]:
    return config, with_aligned_heads(operands)


def _adapters(call: Call) -> Iterator[tuple[Adapter, str]]:
    """From the outermost to the innermost."""
    if call.config.fp8:
        yield round_inputs, "there is no 8-bit kernel, so this pass runs in 16 bits"
    if call.config.scale <= 0:
        yield make_scale_positive, "the kernels find a row's peak before they scale its scores"
    if math.gcd(*call.operands.sizes[-2:]) % ALIGNMENT:
        yield align_head_sizes, f"TMA moves head sizes that are multiples of {ALIGNMENT}"


def _workspace_bytes(gpu: gpus.Gpu, call: Call) -> int:
    sizes: list[int] = []

    def measure(*arrays: Any) -> None:
        if call.pass_name == "forward":
            sizes.append(forward.plan(gpu, call.config, *arrays).workspace_bytes)
        else:
            sizes.extend(x.workspace_bytes for x in backward.plans(gpu, call.config, *arrays))

    jax.eval_shape(measure, *call.arrays)
    return max(sizes)


def offer(call: Call) -> Offer:
    check_limits(call)
    gpu, (b, t, s, n, *_) = _usable_gpu(call.platform), call.operands.sizes
    if b * n * max(t, s) > _MOST_ROWS:
        raise UnsupportedError("flash takes fewer than 2^31 tokens, counted over batch and heads")

    backend = Backend(functools.partial(forward.run, gpu), functools.partial(backward.run, gpu))
    adapters = [*_adapters(call)]
    for adapter, _reason in reversed(adapters):
        backend = adapter(backend)
    route = Route(
        "cudnn",
        f"our own kernels on SM{gpu.sm}",
        tuple((adapter.__name__, reason) for adapter, reason in adapters),
        workspace_bytes=_workspace_bytes(gpu, call),
        implementation="flash",
    )
    return Offer(route, backend)
