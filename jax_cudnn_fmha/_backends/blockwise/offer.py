"""Blockwise attention serves every call."""

import functools

from jax_cudnn_fmha._backends.blockwise import chosen, passes, strips
from jax_cudnn_fmha._backends.blockwise.sequences import few_sequences_at_a_time
from jax_cudnn_fmha._backends.shared import fp8, latents
from jax_cudnn_fmha._backends.shared.chunks import offer_in_chunks
from jax_cudnn_fmha._backends.shared.selection_masks import selection_as_mask_mod
from jax_cudnn_fmha._core.offers import Call, Offer, Route
from jax_cudnn_fmha._core.problem import Backend


def _offer(call: Call, backend: Backend, reason: str) -> Offer:
    backend = fp8.round_inputs(backend) if call.config.fp8 else backend
    own, operands = Offer(Route("xla", reason), backend), call.operands
    if operands.is_latent and call.pass_name != "forward":
        own = own.wrapped(latents.slice_values, latents.REASON)
    if operands.selection is None:
        return own
    if not chosen.pays(call.platform, call.config, operands):
        return own.wrapped(selection_as_mask_mod, "gathering each query's keys would not pay")
    if (
        operands.paging
        and (most := chosen.rows_at_once(call.platform, operands)) < operands.sizes.b
    ):
        return own.wrapped(few_sequences_at_a_time, "that bounds the gathered keys", most)
    return own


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
