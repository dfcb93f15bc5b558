"""Asks the backends for offers, picks one, and keeps the reasons."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._backends.blockwise import block_mask as plain_block_mask
from jax_cudnn_fmha._backends.blockwise import offer as blockwise
from jax_cudnn_fmha._backends.cudnn import offer as cudnn
from jax_cudnn_fmha._backends.flash import offer as flash
from jax_cudnn_fmha._backends.shared import chunks
from jax_cudnn_fmha._backends.shared.large_logits import unless_coarse
from jax_cudnn_fmha._core.block_mask import Pair
from jax_cudnn_fmha._core.errors import UnsupportedError
from jax_cudnn_fmha._core.offers import Call, Offer, Route
from jax_cudnn_fmha._core.problem import (
    Backend,
    Config,
    Cotangents,
    MaskBlocks,
    MaskSource,
    Operands,
    blank_outputs,
    differentiated,
)

# By the value of `implementation`.
_FUSED = {"flash": flash, "cudnn": cudnn}
_SHORT_CACHE, _MANY_HEADS = 256, 512

_NOTHING = Backend(
    lambda config, operands: blank_outputs(operands, config),
    lambda config, operands, *_: jax.tree.map(jnp.zeros_like, differentiated(config, operands)),
    lambda _, __, outputs, ___: Cotangents(*map(jnp.zeros_like, outputs[:2])),
)


def _cudnn_is_faster(call: Call) -> str | None:
    """docs/performance.md has a measurement."""
    config, operands, sizes = call.config, call.operands, call.operands.sizes
    options: tuple[Any, ...] = operands.segment_ids, operands.window, operands.dropout
    options += operands.mask, operands.bias, operands.paging, config.mask_mod, config.score_mod
    is_plain = call.pass_name == "forward" and all(x is None for x in options)
    if is_plain and sizes.t == 1 and sizes.s <= _SHORT_CACHE and sizes.b * sizes.n >= _MANY_HEADS:
        return "for one query each over many short KV caches, flash starts its tiles too slowly"
    return None


def _forward_of(call: Call) -> Call:
    return call._replace(config=call.config.for_forward(), outputs=None, vector=None)


def _both_passes(call: Call) -> list[Call]:
    """In a form that is the same whichever of them `call` is."""
    forward, outputs = _forward_of(call), blank_outputs(call.operands, call.config)
    return [forward, forward._replace(outputs=outputs, vector=Cotangents(outputs.out))]


def _with(offer: Offer, **changes: Any) -> Offer:
    return offer._replace(route=dataclasses.replace(offer.route, **changes))


def _in_chunks(offer_for: Callable[[Call], Offer], call: Call) -> Offer:
    """For the backends that know no ragged queries."""
    if call.operands.query_starts is None:
        return offer_for(call)
    route, backend, _ = offer_for(call._replace(operands=chunks.chunks_of(call.operands).operands))
    adapters = (chunks.ragged_as_chunks.__name__, chunks.REASON), *route.adapters
    route = dataclasses.replace(route, adapters=adapters)
    return Offer(route, chunks.ragged_as_chunks(backend), chunks.REASON)


def _offer_of(name: str, call: Call) -> Offer | str:
    """Or the reason for its refusal."""
    try:
        return _in_chunks(cudnn.offer, call) if name == "cudnn" else flash.offer(call)
    except UnsupportedError as refusal:
        return str(refusal)


def _first_refusal(offers: Iterable[Offer | str]) -> str | None:
    return next((x for x in offers if isinstance(x, str)), None)


def _trusted_offer(call: Call) -> Offer | str:
    """That of cuDNN, or why the default cannot take it."""
    try:
        cudnn.check_limits(call)
        return cudnn.flaw(call) or _offer_of("cudnn", call)
    except UnsupportedError as refusal:
        return str(refusal)


def _beside_large_logits(offer: Offer, rival: Offer) -> Offer:
    """cuDNN's backward pass takes the logsumexp as one float."""
    reason = f"at run time, a call with very large logits goes to {rival.route.implementation}"
    offer = _with(offer, adapters=((unless_coarse.__name__, reason), *offer.route.adapters))
    return offer._replace(backend=unless_coarse(offer.backend, rival.backend))


def _compared(call: Call, fallback: Offer) -> tuple[Offer | None, dict[str, str]]:
    """The better fused offer, and why one that comes first does not run, or neither does."""
    ours = _offer_of("flash", call)
    weakness = ours if isinstance(ours, str) else ours.drawback or _cudnn_is_faster(call)
    rival = None if isinstance(ours, str) else ours
    if weakness is None:
        return rival, {}
    if isinstance(theirs := _trusted_offer(call), str):
        return rival, ({} if rival else {"flash": weakness}) | {"cudnn": theirs}
    if rival and theirs.drawback:
        return rival, {"cudnn": theirs.drawback}
    if call.pass_name == "backward":
        theirs = _beside_large_logits(theirs, rival or fallback)
    return theirs, {"flash": weakness}


def _as_asked(name: str, call: Call) -> tuple[Offer | None, dict[str, str]]:
    # cuDNN draws a dropout mask of its own, so it serves both passes or none.
    if name == "cudnn" and call.operands.dropout_seed is not None:
        cause = _first_refusal(_offer_of(name, x) for x in _both_passes(call))
        return (None, {name: cause}) if cause else (cudnn.offer(call), {})
    offer = _offer_of(name, call)
    return (None, {name: offer}) if isinstance(offer, str) else (offer, {})


def _best_offer(call: Call) -> Offer:
    fallback = _in_chunks(blockwise.offer, call)
    if (asked := call.config.implementation) == "xla":
        return fallback
    call = call._replace(fallback=fallback.backend)
    if asked:
        offer, passed_over = _as_asked(asked, call)
    else:
        offer, passed_over = _compared(call, fallback)
    if offer is None:
        # Flash takes the most, so its refusal says best what to change.
        offer = _with(fallback, reason=passed_over.pop(next(iter(passed_over))))
    return _with(offer, passed_over=tuple(passed_over.items()))


def check_repeatable(call: Call) -> None:
    """For a derivative other than the backward pass, which cuDNN lacks."""
    if call.operands.dropout_seed is None or 0 in call.operands.sizes:
        return
    if call.config.implementation == "cudnn":
        raise UnsupportedError(
            "cuDNN draws this call's dropout mask, which nothing else can repeat, so the call has "
            "no forward mode and no second derivatives. Leave implementation unset, or pass a "
            "dropout_mask."
        )


def _tangent_offer(call: Call) -> Offer:
    check_repeatable(call)
    fallback = blockwise.offer(call)
    if (asked := call.config.implementation) == "xla":
        return fallback
    offer = "cuDNN has no kernel for tangents" if asked == "cudnn" else _offer_of("flash", call)
    return _with(fallback, reason=offer) if isinstance(offer, str) else offer


def choose_differentiable(call: Call) -> Offer:
    """For a tangent or backward pass that is differentiated in turn."""
    check_repeatable(call)
    return choose(call) if 0 in call.operands.sizes else blockwise.differentiable_offer(call)


def choose(call: Call) -> Offer:
    """Takes arrays with one batch dimension. Where all that were asked refuse, blockwise offers."""
    operands = call.operands
    if 0 in operands.sizes:
        return Offer(Route("none", "an array is empty"), _NOTHING)
    if call.pass_name != "forward" and operands.paging is not None:
        return Offer(Route("none", "paged_attention has no derivatives"), _NOTHING)
    return _tangent_offer(call) if call.pass_name == "tangent" else _best_offer(call)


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
    """Those of cuDNN and NVRTC, on which the routes depend. None stands for one that is missing."""

    def version(backend: Any) -> Any:
        with contextlib.suppress(UnsupportedError):
            return backend.version(platform)
        return None

    return [*map(version, _FUSED.values())]


def may_read_bits(config: Config, operands: Operands) -> bool:
    """Whether a backend that takes a mask array as bits could serve. It is known at trace time."""
    return config.implementation in (None, "flash") and not flash.refusal(config, operands)


def examine(platform: str, config: Config, source: MaskSource, size: Pair) -> MaskBlocks:
    """Takes arrays with one batch dimension. The results may broadcast along it and the heads."""
    if config.implementation != "xla" and 0 not in (*size, *source.along_heads(jnp.shape)):
        with contextlib.suppress(UnsupportedError):
            return flash.examine(platform, config, source, size)
    return plain_block_mask.examine(config, source, size)
