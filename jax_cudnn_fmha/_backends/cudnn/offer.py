"""Offers a call to cuDNN, through the adapters that the route's rules ask for."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._backends.cudnn import kernel, library
from jax_cudnn_fmha._backends.cudnn.adapters import sharing
from jax_cudnn_fmha._backends.cudnn.adapters.slices import one_seed_at_a_time
from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands
from jax_cudnn_fmha._backends.cudnn.route import flaws
from jax_cudnn_fmha._backends.cudnn.route.call import Call
from jax_cudnn_fmha._backends.cudnn.route.call_rules import CALL_RULES, LASTING_LIMITS
from jax_cudnn_fmha._backends.cudnn.route.rule import Rule
from jax_cudnn_fmha._backends.cudnn.route.slice_rules import SLICE_RULES
from jax_cudnn_fmha._backends.shared import latents
from jax_cudnn_fmha._backends.shared.chunks import offer_in_chunks
from jax_cudnn_fmha._backends.shared.large_logits import unless_coarse
from jax_cudnn_fmha._core import offers, problem
from jax_cudnn_fmha._core.errors import UnsupportedError
from jax_cudnn_fmha._core.offers import Offer, Route
from jax_cudnn_fmha._core.problem import Backend, Cotangents, Gradients, Outputs


def _applying(
    rule: Rule, inner: Backend, target: library.Target, on_use: Callable[[str, str], None]
) -> Backend:
    def pick(call: Call) -> Backend:
        if not rule.affects(call):
            return inner
        if rule.remedy is None:
            raise UnsupportedError(rule.symptom)
        on_use(rule.remedy.__name__, rule.report(call))
        return rule.remedy(inner)

    def forward(config: Config, operands: Operands) -> Outputs:
        return pick(Call(target, config, operands)).forward(config, operands)

    def backward(
        config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        chosen = pick(Call(target, config, operands, cotangents))
        return chosen.backward(config, operands, outputs, cotangents)

    return Backend(forward, backward)


def _in_own_types(
    config: problem.Config, operands: problem.Operands, **more: Any
) -> tuple[Config, Operands]:
    dropout = operands.dropout and operands.dropout._replace(keys=None)
    own = Operands(**vars(operands._replace(block_mask=None, sinks=None, dropout=dropout)))
    return Config(**vars(config), **more), own


def _entering(inner: Backend, **more: Any) -> Backend:
    def forward(config: problem.Config, operands: problem.Operands) -> Outputs:
        outputs = inner.forward(*_in_own_types(config, operands, **more))
        if outputs.offset is None:
            return outputs._replace(offset=jnp.zeros_like(outputs.lse))
        return outputs

    def backward(
        config: problem.Config, operands: problem.Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        config, operands = _in_own_types(config, operands, **more)
        if not operands.needs_offset:
            outputs = outputs._replace(lse=outputs.whole_lse, offset=None)
        return inner.backward(config, operands, outputs, cotangents)

    return Backend(forward, backward)


def _as_made(call: offers.Call, target: library.Target) -> Call:
    return Call(target, *_in_own_types(call.config, call.operands), call.cotangents)


def offer(call: offers.Call) -> Offer:
    """Unless cuDNN is asked for by name, it also refuses what it would compute less accurately."""
    if call.pass_name == "tangent":
        raise UnsupportedError("cuDNN has no kernel for tangents")
    if call.config.implementation == "cudnn":
        return offer_in_chunks(_unshared_offer, call)
    check_limits(call)
    if flaw := flaws.flaw(_as_made(call, library.find(call.platform).target)):
        raise UnsupportedError(flaw)
    own = offer_in_chunks(_unshared_offer, call)
    if call.pass_name == "forward" or (rival := call.rival) is None:
        return own
    # cuDNN's backward pass takes the logsumexp as one float, too coarse beside very large logits.
    reason = f"at run time, a call with very large logits goes to {rival.route.implementation}"
    return own.wrapped(unless_coarse, reason, rival.backend)


def _unshared_offer(call: offers.Call) -> Offer:
    """Gives each example its own keys, values and bias."""
    operands = call.operands
    if operands.is_latent and not operands.paging:
        inner = _unshared_offer(call._replace(operands=latents.with_values(operands)))
        return inner.wrapped(latents.slice_values, latents.REASON)
    if not (operands.key_sharing or operands.bias_sharing):
        return _traced_offer(call)
    inner = _traced_offer(call._replace(operands=sharing.repeated(operands)))
    drawback = inner.drawback or (sharing.REASON if operands.bias_sharing else None)
    return inner.wrapped(sharing.repeat_shared_arrays, sharing.REASON)._replace(drawback=drawback)


def _traced_offer(call: offers.Call) -> Offer:
    """Traces the pass through the adapters, which shows whether cuDNN takes the final graphs."""
    cudnn = library.find(call.platform)
    adapters: dict[tuple[str, str], None] = {}
    plans: list[library.Plan] = []
    backend = kernel.backend(cudnn, plans.append)
    for rule in reversed(CALL_RULES + SLICE_RULES):
        backend = _applying(rule, backend, cudnn.target, lambda *entry: adapters.setdefault(entry))
    backend = _entering(backend, sms=cudnn.target.sms, fallback=call.fallback)
    if (seeds := call.operands.dropout_seed) is not None and len(seeds) > 1:
        backend = one_seed_at_a_time(backend)
    jax.eval_shape(functools.partial(getattr(backend, call.pass_name), call.config), *call.arrays)

    engines = tuple(dict.fromkeys(x.engine for x in plans if x.engine is not None))
    workspace_bytes = max(plan.workspace_bytes for plan in plans)
    reason = f"{cudnn.target}{cudnn.caveat}"
    route = Route("cudnn", reason, tuple(adapters), engines, workspace_bytes)
    return Offer(route, backend, flaws.detour(_as_made(call, cudnn.target)))


def version(platform: str) -> int:
    return library.find(platform).target.version


def check_limits(call: offers.Call) -> None:
    """Refuses what `offer` would, however the batch and the heads were split."""
    own = _as_made(call, library.find(call.platform).target)
    for rule in LASTING_LIMITS:
        if rule.affects(own):
            raise UnsupportedError(rule.symptom)
