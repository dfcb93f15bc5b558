"""Which calls the flash kernels take, and which kernels run them."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np

from jax_cudnn_fmha._backends.flash import specs
from jax_cudnn_fmha._backends.flash.adapters import has_whole_copies, needed, selection_as_a_mask
from jax_cudnn_fmha._backends.flash.codegen.mask_mod import obstacle
from jax_cudnn_fmha._backends.flash.codegen.source import ELEMENTS
from jax_cudnn_fmha._backends.flash.features import caches, masks, score_mods
from jax_cudnn_fmha._backends.flash.heuristics import selection, sm80
from jax_cudnn_fmha._backends.flash.heuristics.choice import decodes
from jax_cudnn_fmha._backends.flash.heuristics.drawbacks import drawback
from jax_cudnn_fmha._backends.flash.heuristics.small import small_kernel
from jax_cudnn_fmha._backends.flash.launch import tangent, weights
from jax_cudnn_fmha._backends.flash.launch.passes import KERNELS, Kernels
from jax_cudnn_fmha._backends.flash.specs import WIDEST_NARROW
from jax_cudnn_fmha._backends.shared.fp8 import round_inputs
from jax_cudnn_fmha._core import problem
from jax_cudnn_fmha._core.block_mask import Pair
from jax_cudnn_fmha._core.errors import UnsupportedError
from jax_cudnn_fmha._core.offers import Call, Offer, Route
from jax_cudnn_fmha._core.problem import Adapter, Backend, Config, Cotangents, Operands, Outputs
from jax_cudnn_fmha._runtime import gpus, launches, nvrtc

# The kernels add up to three positions, and count rows, in 32 bits.
_MOST_TOKENS, _MOST_ROWS = 2**29, 2**31 - 1
# The kernels multiply logits by log2(e) in float32, which must not overflow.
_LARGEST_FACTOR = float(np.finfo(np.float32).max) / 2


def _usable_gpu(platform: str) -> gpus.Gpu:
    gpu = gpus.find(platform, "flash")
    if gpu.sm < sm80.OLDEST_SM:
        raise UnsupportedError(f"flash needs Ampere or later, and the {gpu.name} is SM{gpu.sm}")
    if gpu.needs_binaries:
        nvrtc.require(gpu)
    return gpu


def version(platform: str) -> tuple[int, int]:
    """NVRTC's version."""
    return nvrtc.version(gpus.find(platform, "flash"))


def refusal(config: Config, operands: Operands) -> str | None:
    """Why flash takes the problem on no GPU, however the batch and heads are split, or None."""
    (_, t, s, _, _, d, e), dtype = operands.sizes, operands.query.dtype.name
    if dtype not in ELEMENTS:
        return f"flash takes only bfloat16, float16 and float32, not {dtype}"
    if (size := max(d, e)) > problem.LARGEST_HEAD:
        return f"flash takes head sizes up to {problem.LARGEST_HEAD}, not {size}"
    if specs.is_wide(operands) and (dtype == "float32" or config.accurate):
        return f"in float32 or with accurate_grad, flash takes head sizes up to {WIDEST_NARROW}"
    if operands.paging is not None and dtype == "float32":
        return "over a paged KV cache, flash takes only queries of 16 bits"
    if operands.paging is not None and not has_whole_copies(operands):
        return "over a paged KV cache, flash takes head sizes that fill multiples of 16 bytes"
    if max(t, s) > _MOST_TOKENS:
        return "flash takes sequences of at most 2^29 tokens"
    if max(map(abs, specs.score_hook(config, operands).members.values())) > _LARGEST_FACTOR:
        return "flash takes no scale, or scale over soft cap, beyond 1.7e38"
    return None


def _wide_refusal(call: Call) -> str | None:
    has_more_gradients = call.config.bias_grad or call.config.capture_grads
    if specs.is_wide(call.operands) and (call.pass_name == "tangent" or has_more_gradients):
        return (
            f"above head size {WIDEST_NARROW}, flash has no forward mode, and no gradient of a "
            "bias or of what score_mod reads"
        )
    return None


def _portable_refusal(gpu: gpus.Gpu, call: Call) -> str | None:
    copies = max(specs.float16_parts(call.config, call.operands), 1) * (
        1 + (call.pass_name == "tangent")
    )
    if not sm80.serves(gpu) or copies * max(call.operands.sizes[-2:]) <= sm80.WIDEST:
        return None
    kind = f"{call.operands.query.dtype}{' in forward mode' * (call.pass_name == 'tangent')}"
    return f"off Hopper, flash takes head sizes up to {sm80.WIDEST // copies} for {kind}"


def check_limits(call: Call) -> None:
    """Refuses what `offer` would, however the batch and the heads were split."""
    gpu = _usable_gpu(call.platform)
    if (
        reason := refusal(call.config, call.operands)
        or _portable_refusal(gpu, call)
        or _wide_refusal(call)
        or score_mods.refusal(call)
    ):
        raise UnsupportedError(reason)


def examine(
    platform: str, config: Config, source: problem.MaskSource, size: Pair
) -> problem.MaskBlocks:
    gpu = _usable_gpu(platform)
    if source.mask is not None:
        return masks.pack(gpu, source.mask)
    assert config.mask_mod is not None
    if cause := obstacle(config.mask_mod):
        raise UnsupportedError(f"flash cannot compile {cause} in mask_mod")
    return masks.classify(gpu, config.mask_mod, source, size)


def weigh(
    platform: str, config: Config, operands: Operands, normaliser: problem.Normaliser
) -> jax.Array:
    gpu, call = _usable_gpu(platform), Call(platform, config, operands)
    if lacking := refusal(config, operands) or selection.lacking_for_weights(gpu, call):
        raise UnsupportedError(lacking)
    return weights.run(gpu, config, operands, normaliser)


def _wrapped(backend: Backend, adapters: Sequence[tuple[Adapter, str]]) -> Backend:
    for adapter, _ in reversed(adapters):
        backend = adapter(backend)
    return backend


def _workspace_bytes(
    gpu: gpus.Gpu, call: Call, kernels: Kernels, adapters: Sequence[tuple[Adapter, str]]
) -> int:
    sizes: list[int] = []

    def measure(plans: Sequence[launches.Plan]) -> None:
        sizes.extend(x.workspace_bytes for x in plans)

    def of_forward(config: Config, operands: Operands) -> Outputs:
        measure(kernels.forward_plans(gpu, config, operands))
        return problem.blank_outputs(operands, config)

    def of_backward(config: Config, operands: Operands, *rest: Any) -> problem.Gradients:
        measure(kernels.backward_plans(gpu, config, operands, *rest))
        return problem.differentiated(config, operands)

    def of_tangent(config: Config, operands: Operands, *rest: Any) -> Cotangents:
        measure([tangent.plan(gpu, config, operands, *rest)])
        return Cotangents(*rest[0][:2])

    measures = _wrapped(Backend(of_forward, of_backward, of_tangent), adapters)
    jax.eval_shape(functools.partial(getattr(measures, call.pass_name), call.config), *call.arrays)
    return max(sizes)


def _offer_as_a_mask(call: Call, cause: str) -> Offer:
    """The dense kernels' offer for a call with a selection. `cause` says why it is theirs."""
    adapters, inner = selection_as_a_mask(_usable_gpu(call.platform), call.operands), []

    def of_masked(config: Config, operands: Operands) -> Outputs:
        inner.append(offer(call._replace(config=config, operands=operands)))
        return problem.blank_outputs(operands)

    # Every pass gets the same operands from the adapters, so tracing the forward pass shows them.
    probe = _wrapped(Backend(of_masked, cast(Any, None)), adapters).forward
    jax.eval_shape(functools.partial(probe, call.config), call.operands)
    masked = functools.reduce(lambda x, step: x.wrapped(*step), reversed(adapters), inner[0])
    return masked.with_route(reason=f"{masked.route.reason}, as a mask: {cause}")


def _kind(gpu: gpus.Gpu, call: Call) -> str:
    """Which of the dense kernels run, if not the usual ones."""
    config, operands, is_backward = call.config, call.operands, call.pass_name == "backward"
    if call.pass_name != "tangent" and small_kernel(gpu, config, operands, is_backward):
        return " for small calls"
    return " for KV caches" * (call.pass_name == "forward" and decodes(config, operands))


def offer(call: Call) -> Offer:
    check_limits(call)
    gpu, (b, t, s, n, *_) = _usable_gpu(call.platform), call.operands.sizes
    by, cause = selection.way(gpu, call) if call.operands.selection else (None, "")
    if cause:
        return _offer_as_a_mask(call, cause)
    is_cached = call.pass_name == "forward" and decodes(call.config, call.operands)
    if b * n * (t if is_cached else max(t, s)) > _MOST_ROWS:
        raise UnsupportedError("flash takes fewer than 2^31 tokens, counted over batch and heads")
    if max(x.token_stride for x in caches.views(call.config, call.operands).values()) >= 2**31:
        raise UnsupportedError("flash needs neighbouring keys to lie within 2^31 entries")
    assert call.operands.mask is None or call.operands.has_mask_bits, "it was examined"

    kernels = KERNELS[by]
    passes: Any = kernels.forward, kernels.backward, tangent.run
    backend = Backend(*(functools.partial(x, gpu) for x in passes))
    kind = f" that go by {by}" if by else _kind(gpu, call)
    adapters = [*needed(gpu, call)]
    in_8_bits = call.config.fp8 and all(adapter is not round_inputs for adapter, _ in adapters)
    route = Route(
        "flash",
        f"our own {'portable ' * sm80.serves(gpu)}kernels{kind}"
        f"{' in 8 bits' * in_8_bits} on SM{gpu.sm}{gpu.caveat}",
        tuple((adapter.__name__, reason) for adapter, reason in adapters),
        workspace_bytes=_workspace_bytes(gpu, call, kernels, adapters),
    )
    return Offer(route, _wrapped(backend, adapters), drawback(gpu, call), takes_sinks=True)
