"""The adapter that gives latent attention to kernels which take keys and values apart."""

from jax_cudnn_fmha._backends.shared.rewriting import rewriting
from jax_cudnn_fmha._core.problem import Config, Operands

REASON = "the values are sliced out of the keys, and their gradient is added to the keys'"


def with_values(operands: Operands) -> Operands:
    """Gives dense latents an array of values. Other operands stay as they are."""
    if not operands.is_latent:
        return operands
    scales = operands.kv_scales and operands.kv_scales._replace(value=operands.kv_scales.key)
    return operands._replace(value=operands.qkv[2], value_size=None, kv_scales=scales)


@rewriting
def slice_values(config: Config, operands: Operands) -> tuple[Config, Operands]:
    return config, with_values(operands)
