"""Asks the backends for offers, picks one, and keeps the reasons."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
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
    for_gradients,
)

# By the value of `implementation`.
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


def _forward_of(call: Call) -> Call:
    return call._replace(config=call.config.for_forward(), outputs=None, vector=None)


def _possible_passes(call: Call) -> list[Call]:
    """In a form that is the same whichever of them `call` is."""
    forward, outputs = _forward_of(call), blank_outputs(call.operands, call.config.accurate)
    configs = {forward.config: None}
    if not call.config.implementation:
        traced = call.config.score_mod.traced if call.config.score_mod else ()
        configs[for_gradients(forward.config, call.operands, True, traced)] = None
    backward = forward._replace(outputs=outputs, vector=Cotangents(outputs.out))
    return [forward, *(backward._replace(config=config) for config in configs)]


def _with(offer: Offer, **changes: Any) -> Offer:
    return offer._replace(route=dataclasses.replace(offer.route, **changes))


def _in_chunks(offer_for: Callable[[Call], Offer], call: Call) -> Offer:
    """For the backends that know no ragged queries."""
    if call.operands.q_starts is None:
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


def _obstacle(offers: Iterable[Offer | str], has_rival: bool) -> str | None:
    """A drawback counts only if another fused backend would serve."""
    causes = (x if isinstance(x, str) else x.drawback if has_rival else None for x in offers)
    return next(filter(None, causes), None)


def _compared(call: Call, for_cudnn: Sequence[Call]) -> tuple[Offer | None, dict[str, str]]:
    """The better fused offer, and why one that comes first does not run, or neither does.

    cuDNN must serve all of `for_cudnn`, and its offer is for the first.
    """
    ours = _offer_of("flash", call)
    weakness = ours if isinstance(ours, str) else ours.drawback or _cudnn_is_faster(call)
    if not isinstance(ours, str) and weakness is None:
        return ours, {}
    theirs = [_offer_of("cudnn", x) for x in for_cudnn]
    if cause := _obstacle(theirs, has_rival=isinstance(ours, Offer)):
        if isinstance(ours, Offer):
            return ours, {"cudnn": cause}
        return None, {"flash": ours, "cudnn": cause}
    assert isinstance(theirs[0], Offer) and weakness is not None
    return theirs[0], {"flash": weakness}


def _under_dropout_rng(call: Call) -> tuple[Offer | None, dict[str, str]]:
    """cuDNN draws a mask of its own, so it serves all passes or none."""
    first, reasons = _compared(_forward_of(call), _possible_passes(call))
    if call.pass_name == "forward":
        return first, reasons
    if first and first.route.implementation == "cudnn":
        # A refusal here must reach the user.
        return cudnn.offer(call), reasons
    cause = reasons.get("cudnn", "cuDNN cannot repeat the dropout mask of the forward pass")
    if isinstance(ours := _offer_of("flash", call), str):
        return None, {"flash": ours, "cudnn": cause}
    return ours, reasons


def _as_asked(name: str, call: Call) -> tuple[Offer | None, dict[str, str]]:
    if name == "cudnn" and call.operands.dropout_seed is not None:
        offers = (_offer_of(name, x) for x in _possible_passes(call))
        cause = _obstacle(offers, has_rival=False)
        return (None, {name: cause}) if cause else (cudnn.offer(call), {})
    offer = _offer_of(name, call)
    return (None, {name: offer}) if isinstance(offer, str) else (offer, {})


def _kept_out_of_export(call: Call) -> str | None:
    """See `Config.is_exported`. Options that 0.1.0 lacked are in no such program."""
    config, operands = call.config, call.operands
    is_newer = config.accurate or config.max_logits or config.mask_mod is not None
    if not config.is_exported or is_newer or operands.page_table is not None:
        return None
    draws = operands.dropout_seed is not None
    passes = _possible_passes(call)[:2] if draws else [_forward_of(call)]
    cause = _obstacle((_offer_of("cudnn", x) for x in passes), has_rival=False)
    return cause and f'{cause}, and an export then holds kernels only if it asks for "flash"'


def _best_offer(call: Call) -> Offer:
    fallback = _in_chunks(blockwise.offer, call)
    if (asked := call.config.implementation) == "xla":
        return fallback
    call = call._replace(fallback=fallback.backend)
    if asked:
        offer, passed_over = _as_asked(asked, call)
    elif cause := _kept_out_of_export(call):
        offer, passed_over = None, {"cudnn": cause}
    elif call.operands.dropout_seed is not None:
        offer, passed_over = _under_dropout_rng(call)
    else:
        offer, passed_over = _compared(call, [call])
    if offer is None:
        offer = _with(fallback, reason=passed_over.pop(asked or "cudnn"))
    return _with(offer, passed_over=tuple(passed_over.items()))


def check_repeatable(call: Call) -> None:
    """For a derivative other than the backward pass, which cuDNN lacks."""
    if call.operands.dropout_seed is None or 0 in call.operands.sizes:
        return
    if _best_offer(_forward_of(call)).route.implementation == "cudnn":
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
