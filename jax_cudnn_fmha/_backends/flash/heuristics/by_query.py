"""The tiles and splits of the kernels that go by queries."""

from jax_cudnn_fmha._backends.flash import specs
from jax_cudnn_fmha._backends.flash.heuristics import sm90
from jax_cudnn_fmha._backends.flash.schedule.key_lists import STEP_KEYS, list_length, unit_tiles
from jax_cudnn_fmha._backends.flash.specs import Kernel
from jax_cudnn_fmha._backends.flash.tiling import GradientTiling
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._runtime.gpus import Gpu

# XLA merges the splits of a list, each of which has at least so many steps.
_MOST_SPLITS, _SPLIT_STEPS = 16, 2


def forward_kernel(gpu: Gpu, config: Config, operands: Operands) -> specs.ByQueryKernel:
    spec = specs.ByQueryForwardSpec.of(config, operands)
    return Kernel(gpu, config, operands, spec, sm90.by_query_forward(spec))


def backward_kernel(
    gpu: Gpu, config: Config, operands: Operands
) -> Kernel[specs.ByQueryBackwardSpec, GradientTiling]:
    spec = specs.ByQueryBackwardSpec.of(config, operands)
    return Kernel(gpu, config, operands, spec, sm90.by_query_backward(spec))


def weights_kernel(gpu: Gpu, config: Config, operands: Operands) -> specs.ByQueryKernel:
    spec = specs.ByQueryWeightsSpec.of(config, operands)
    return Kernel(gpu, config, operands, spec, sm90.by_query_weights(spec))


def splits(gpu: Gpu, config: Config, operands: Operands) -> int:
    """Of each list, to fill the SMs in decoding. Their rounded outputs would lose a remainder."""
    most = min(_MOST_SPLITS, list_length(operands) // (_SPLIT_STEPS * STEP_KEYS))
    return 1 if config.keeps_remainder else max(min(gpu.sms // unit_tiles(operands), most), 1)
