"""Blockwise attention serves every call."""

from jax_cudnn_fmha._backends.blockwise import passes
from jax_cudnn_fmha._backends.shared import fp8
from jax_cudnn_fmha._core.offers import Call, Offer, Route


def offer(call: Call) -> Offer:
    backend = passes.backend(call.platform)
    backend = fp8.round_inputs(backend) if call.config.fp8 else backend
    return Offer(Route("blockwise", 'implementation="xla" asks for it'), backend)
