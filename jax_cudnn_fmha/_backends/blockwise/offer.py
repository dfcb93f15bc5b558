"""Blockwise attention serves every call."""

import functools

from jax_cudnn_fmha._backends.blockwise import chosen, passes, strips
from jax_cudnn_fmha._backends.shared import fp8
from jax_cudnn_fmha._backends.shared.chunks import offer_in_chunks
from jax_cudnn_fmha._backends.shared.selection_masks import selection_as_mask_mod
from jax_cudnn_fmha._core.offers import Call, Offer, Route
from jax_cudnn_fmha._core.problem import Backend


def _offer(call: Call, backend: Backend, reason: str) -> Offer:
    backend = fp8.round_inputs(backend) if call.config.fp8 else backend
    own = Offer(Route("xla", reason), backend)
    if call.operands.selection is None or chosen.pays(call.platform, call.config, call.operands):
        return own
    return own.wrapped(selection_as_mask_mod, "gathering each query's keys would not pay")


def offer(call: Call) -> Offer:
    backend, reason = passes.backend(call.platform), 'implementation="xla" asks for it'
    return offer_in_chunks(lambda chunked: _offer(chunked, backend, reason), call)


def differentiable_offer(call: Call) -> Offer:
    """For a tangent or backward pass that JAX differentiates in turn."""
    backend = passes.backend(call.platform)._replace(
        backward=functools.partial(strips.backward, call.platform),
        tangent=functools.partial(strips.tangent, call.platform),
    )
    return _offer(call, backend, "no kernel gives higher derivatives")
