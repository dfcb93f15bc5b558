"""Asks the backends for offers in order, picks one, and keeps the reasons against the others.

A backend's `offer(call)` returns an `Offer`, or raises UnsupportedError with the reason. The first
offer without a drawback wins, or else the first offer. If all refuse, the blockwise backend runs.
"""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._backends.blockwise import block_mask as plain_block_mask
from jax_cudnn_fmha._backends.blockwise import offer as blockwise
from jax_cudnn_fmha._backends.blockwise import weights as plain_weights
from jax_cudnn_fmha._backends.cudnn import offer as cudnn
from jax_cudnn_fmha._backends.flash import offer as flash
from jax_cudnn_fmha._core import problem
from jax_cudnn_fmha._core.block_mask import Pair
from jax_cudnn_fmha._core.errors import UnsupportedError
from jax_cudnn_fmha._core.offers import Call, Offer, Route
from jax_cudnn_fmha._core.problem import (
    Config,
    Cotangents,
    MaskBlocks,
    MaskSource,
    Normaliser,
    Operands,
)
from jax_cudnn_fmha._core.token_lists import selection_of

# The fused backends in order of preference, under their values of `implementation`.
_FUSED = {"flash": flash, "cudnn": cudnn}

# Gives results of the right types without computing anything.
NOTHING = problem.Backend(
    lambda config, operands: problem.blank_outputs(operands, config),
    lambda config, operands, *_: jax.tree.map(
        jnp.zeros_like, problem.differentiated(config, operands)
    ),
    lambda _, __, outputs, ___: Cotangents(*map(jnp.zeros_like, outputs[:2])),
)


def _candidates(call: Call) -> list[str]:
    """The fused backends to ask. Only flash has a kernel for tangents."""
    if (asked := call.config.implementation) is not None:
        return [name for name in _FUSED if name == asked]
    return ["flash"] if call.pass_name == "tangent" else [*_FUSED]


def choose(call: Call) -> Offer:
    """The offer that runs a pass, whose arrays have one batch dimension."""
    if 0 in call.operands.sizes:
        return Offer(Route("none", "an array is empty"), NOTHING)
    if call.pass_name == "tangent":
        check_repeatable(call)
    best = fallback = blockwise.offer(call)
    reasons: dict[str, str] = {}
    for name in _candidates(call):
        call = call._replace(fallback=fallback.backend, rival=best)
        try:
            _check_both_passes(call)
            offer = _FUSED[name].offer(call)
        except UnsupportedError as refusal:
            reasons[name] = str(refusal)
            continue
        if best is fallback or offer.drawback is None:
            best = offer
        if offer.drawback is None:
            break
        reasons[name] = offer.drawback
    if best is fallback and reasons:
        # The first backend takes the most calls, so its refusal says best what to change.
        best = best.with_route(reason=reasons.pop(next(iter(reasons))))
    reasons.pop(best.route.implementation, None)
    return best.with_route(passed_over=tuple(reasons.items()))


def choose_differentiable(call: Call) -> Offer:
    """The offer for a tangent or backward pass that is differentiated in turn."""
    check_repeatable(call)
    return choose(call) if 0 in call.operands.sizes else blockwise.differentiable_offer(call)


# The rule for dropout. Flash and blockwise draw the same mask from a seed, and cuDNN another. So
# cuDNN draws only when asked for by name, and then it must serve every pass of the call.


def _cudnn_draws(call: Call) -> bool:
    return call.config.implementation == "cudnn" and call.operands.dropout_seed is not None


def _check_both_passes(call: Call) -> None:
    """Refuses either pass if cuDNN draws the mask and would refuse the other."""
    if _cudnn_draws(call):
        forward = call._replace(config=call.config.for_forward(), outputs=None, vector=None)
        outputs = problem.blank_outputs(call.operands, call.config)
        cudnn.offer(forward)
        cudnn.offer(forward._replace(outputs=outputs, vector=Cotangents(outputs.out)))


def check_repeatable(call: Call) -> None:
    """Refuses forward mode and second derivatives, which cuDNN lacks, if cuDNN draws the mask."""
    if _cudnn_draws(call) and 0 not in call.operands.sizes:
        raise UnsupportedError(
            "cuDNN draws this call's dropout mask, which nothing else can repeat, so the call has "
            "no forward mode and no second derivatives. Leave implementation unset, or pass a "
            "dropout_mask."
        )


def lasting_refusal(call: Call) -> Route | None:
    """The blockwise route, if the fused backend asked for can serve no shard of the call."""
    backend = _FUSED.get(call.config.implementation or "")
    if backend is None or 0 in (*call.operands.query.shape, *call.operands.key.shape):
        return None
    try:
        backend.check_limits(call)
    except UnsupportedError as refusal:
        return Route("xla", str(refusal))
    return None


def library_versions(platform: str) -> list[Any]:
    """The versions of NVRTC and cuDNN, on which the routes depend. A missing library gives None."""

    def version(backend: Any) -> Any:
        with contextlib.suppress(UnsupportedError):
            return backend.version(platform)
        return None

    return [*map(version, _FUSED.values())]


def may_read_bits(config: Config, operands: Operands) -> bool:
    """Whether flash, which reads a mask array as bits, could serve. It is known at trace time."""
    return config.implementation in (None, "flash") and not flash.refusal(config, operands)


def examine(platform: str, config: Config, source: MaskSource, size: Pair) -> MaskBlocks:
    """Computes a block mask, with flash's kernels if they serve. Arrays have one batch dimension.

    The results may have size 1 along the batch and the heads.
    """
    if config.implementation != "xla" and 0 not in (*size, *source.along_heads(jnp.shape)):
        with contextlib.suppress(UnsupportedError):
            return flash.examine(platform, config, source, size)
    return plain_block_mask.examine(config, source, size)


def weigh(platform: str, config: Config, operands: Operands, normaliser: Normaliser) -> jax.Array:
    """The weights of a selection's entries, float32 [B, T, G, count], under any `implementation`.

    Arrays have one batch dimension. The normaliser already counts any `operands.sinks`.
    """
    if 0 in operands.sizes:
        return jnp.zeros(selection_of(operands).indices.shape, jnp.float32)
    if config.implementation in (None, "flash"):
        with contextlib.suppress(UnsupportedError):
            return flash.weigh(platform, config, operands, normaliser)
    return plain_weights.weigh(platform, config, operands, normaliser)
