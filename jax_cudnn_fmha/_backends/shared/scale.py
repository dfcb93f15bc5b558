"""The adapter for kernels that find a row's peak before they scale its scores."""

from jax_cudnn_fmha._backends.shared.rewriting import rewriting
from jax_cudnn_fmha._core.problem import Config, Operands


@rewriting
def make_scale_positive(config: Config, operands: Operands) -> tuple[Config, Operands]:
    """Moves the scale's sign, or its being zero, into the query, which is exact."""
    sign = -1 if config.scale < 0 else 0
    query = operands.query * sign
    return config.replace(scale=abs(config.scale) or 1.0), operands._replace(query=query)
