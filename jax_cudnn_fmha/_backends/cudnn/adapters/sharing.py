"""The adapter for arrays that only some examples share."""

from jax import Array

from jax_cudnn_fmha._backends.shared.rewriting import rewriting
from jax_cudnn_fmha._core.problem import Config, Operands, wide_dtype
from jax_cudnn_fmha._core.sharing import Sharing, spread

REASON = "cuDNN cannot share keys among examples, or a bias among only some"


def _repeated(array: Array, sharing: Sharing | None) -> Array:
    """Repeats a shared array by way of float32, in which its gradient is then summed."""
    if sharing is None:
        return array
    return spread(array.astype(wide_dtype(array.dtype)), sharing).astype(array.dtype)


def repeated(operands: Operands) -> Operands:
    key, value = (_repeated(x, operands.key_sharing) for x in operands.qkv[1:])
    return operands._replace(
        key=key,
        value=value,
        bias=None if operands.bias is None else _repeated(operands.bias, operands.bias_sharing),
        key_sharing=None,
        bias_sharing=None,
    )


@rewriting
def repeat_shared_arrays(config: Config, operands: Operands) -> tuple[Config, Operands]:
    return config, repeated(operands)
