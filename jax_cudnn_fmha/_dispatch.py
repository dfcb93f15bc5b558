"""Asks the backends for offers, picks one, and keeps the reasons."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._backends.blockwise import cells as plain_cells
from jax_cudnn_fmha._backends.blockwise import offer as blockwise
from jax_cudnn_fmha._backends.cudnn import offer as cudnn
from jax_cudnn_fmha._backends.flash import offer as flash
from jax_cudnn_fmha._backends.shared import chunks
from jax_cudnn_fmha._core.cells import Pair
from jax_cudnn_fmha._core.errors import UnsupportedError
from jax_cudnn_fmha._core.offers import Call, Offer, Route
from jax_cudnn_fmha._core.problem import (
    Backend,
    Cells,
    Config,
    Cotangents,
    MaskSource,
    Operands,
    blank_outputs,
    differentiated,
)

# By the value of `implementation`, in the order in which they are asked.
_FUSED = {"flash": flash, "cudnn": cudnn}
_SHORT_CACHE, _MANY_HEADS = 256, 512

_NOTHING = Backend(
    lambda config, operands: blank_outputs(operands, config.accurate),
    lambda config, operands, *_: jax.tree.map(jnp.zeros_like, differentiated(config, operands)),
    lambda _, __, outputs, ___: Cotangents(*map(jnp.zeros_like, outputs[:2])),
)


def _cudnn_is_faster(call: Call) -> str | None:
    """docs/performance.md has a measurement."""
    config, operands, sizes = call.config, call.operands, call.operands.sizes
    options: tuple[Any, ...] = (
        operands.q_segments,
        operands.window,
        operands.dropout_seed,
        operands.dropout_mask,
    )
    options += operands.mask, operands.bias, operands.page_table, config.mask_mod, config.score_mod
    is_plain = call.pass_name == "forward" and all(x is None for x in options)
    if is_plain and sizes.t == 1 and sizes.s <= _SHORT_CACHE and sizes.b * sizes.n >= _MANY_HEADS:
        return "for one query each over many short KV caches, flash starts its tiles too slowly"
    return None


def _both_passes(call: Call) -> list[Call]:
    """In a form that is the same whichever of them `call` is."""
    outputs = blank_outputs(call.operands, call.config.accurate)
    forward = call._replace(config=call.config.for_forward(), outputs=None, vector=None)
    return [forward, forward._replace(outputs=outputs, vector=Cotangents(outputs.out))]


def _with(offer: Offer, **changes: Any) -> Offer:
    return offer._replace(route=dataclasses.replace(offer.route, **changes))


def _in_chunks(offer_for: Callable[[Call], Offer], call: Call) -> Offer:
    """For the backends that know no ragged queries."""
    if call.operands.q_starts is None:
        return offer_for(call)
    route, backend = offer_for(call._replace(operands=chunks.chunks_of(call.operands).operands))
    adapters = (chunks.ragged_as_chunks.__name__, chunks.REASON), *route.adapters
    return Offer(dataclasses.replace(route, adapters=adapters), chunks.ragged_as_chunks(backend))


def _offer_of(name: str, call: Call) -> Offer | str:
    """Or the reason for its refusal."""
    # cuDNN draws a dropout mask of its own, so it serves both passes or neither.
    draws = name == "cudnn" and call.operands.dropout_seed is not None
    may_follow_flash = draws and call.pass_name == "backward" and not call.config.implementation
    if may_follow_flash and isinstance(_offer_of("flash", _both_passes(call)[0]), Offer):
        return "cuDNN cannot repeat the dropout mask that flash drew in the forward pass"
    try:
        if name == "cudnn" and not draws:
            return _in_chunks(cudnn.offer, call)
        offers = [_FUSED[name].offer(x) for x in (_both_passes(call) if draws else [call])]
    except UnsupportedError as refusal:
        return str(refusal)
    # A refusal here must reach the user: the forward pass has drawn this backend's mask.
    return _FUSED[name].offer(call) if draws else offers[0]


def _best_offer(call: Call) -> Offer:
    fallback = _in_chunks(blockwise.offer, call)
    if (asked := call.config.implementation) == "xla":
        return fallback
    call, passed_over = call._replace(fallback=fallback.backend), dict[str, str]()
    for name in [asked] if asked else _FUSED:
        offer = _offer_of(name, call)
        if isinstance(offer, str):
            passed_over[name] = offer
            continue
        if name == "flash" and not asked and (reason := _cudnn_is_faster(call)):
            faster = _offer_of("cudnn", call)
            if isinstance(faster, Offer):
                offer, passed_over[name] = faster, reason
        return _with(offer, passed_over=tuple(passed_over.items()))
    reason = passed_over.pop(asked or "cudnn")
    return _with(fallback, reason=reason, passed_over=tuple(passed_over.items()))


def check_repeatable(call: Call) -> None:
    """For a derivative other than the backward pass, which cuDNN lacks."""
    if call.operands.dropout_seed is None or 0 in call.operands.sizes:
        return
    if _best_offer(_both_passes(call)[0]).route.implementation == "cudnn":
        raise UnsupportedError(
            "cuDNN draws this call's dropout mask, which nothing else can repeat, so the call has "
            'no forward mode and no second derivatives. Pass implementation="flash" or "xla", or '
            "a dropout_mask."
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
    if call.pass_name != "forward" and operands.page_table is not None:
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
        return Route("blockwise", str(refusal))
    return None


def may_read_bits(config: Config, operands: Operands) -> bool:
    """Whether a backend that takes a mask array as bits could serve. It is known at trace time."""
    return config.implementation in (None, "flash") and not flash.refusal(config, operands)


def examine(platform: str, config: Config, source: MaskSource, size: Pair) -> Cells:
    """Takes arrays with one batch dimension. The results may broadcast along it and the heads."""
    if config.implementation != "xla" and 0 not in (*size, *source.along_heads(jnp.shape)):
        with contextlib.suppress(UnsupportedError):
            return flash.examine(platform, config, source, size)
    return plain_cells.examine(config, source, size)
