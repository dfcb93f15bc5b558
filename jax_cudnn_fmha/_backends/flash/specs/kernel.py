"""A kernel as it is compiled and launched: a spec with its tiling, and the problem they serve."""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from jax_cudnn_fmha._backends.flash.specs.backward import BackwardSpec
from jax_cudnn_fmha._backends.flash.specs.by_query import ByQuerySpec
from jax_cudnn_fmha._backends.flash.specs.features import Constants, Spec
from jax_cudnn_fmha._backends.flash.specs.forward import DecodeSpec, ForwardSpec
from jax_cudnn_fmha._backends.flash.specs.small import SmallSpec
from jax_cudnn_fmha._backends.flash.specs.sparse import (
    SparseBackwardSpec,
    SparseForwardSpec,
    SparseSpec,
)
from jax_cudnn_fmha._backends.flash.tiling import BackwardTiling, DecodeTiling, SmallTiling, Tiling
from jax_cudnn_fmha._core.block_mask import Pair
from jax_cudnn_fmha._core.problem import Config, Operands, Sizes
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Launch

S = TypeVar("S", bound=Spec, covariant=True)
T = TypeVar("T", bound=Tiling, covariant=True)

_LARGEST_GRID = 2**31 - 1


class Kernel(NamedTuple, Generic[S, T]):
    gpu: Gpu
    config: Config
    operands: Operands
    spec: S
    tiling: T

    @property
    def sizes(self) -> Sizes:
        return self.operands.sizes

    @property
    def tile_tokens(self) -> Pair:
        """The queries and the keys of a tile."""
        rows, columns = self.tiling.tile
        return (columns, rows) if self.spec.is_key_stationary else (rows, columns)

    def constants(self) -> Constants:
        fields = {k: x for k, x in vars(self.tiling).items() if k not in ("is_portable", "tile")}
        return self.spec.constants() | self.tiling.tile._asdict() | fields

    def launch(self, name: str, arguments: Mapping[str, Any], most: int = _LARGEST_GRID) -> Launch:
        """Of up to `most` thread blocks. Hopper's are persistent, so each SM gets only one."""
        blocks = most if self.tiling.is_portable else min(most, self.gpu.sms)
        return Launch(name, blocks, self.tiling.threads, arguments, self.tiling.shared_bytes)


AnyKernel = Kernel[Spec, Tiling]
ForwardKernel = Kernel[ForwardSpec, Tiling]
DecodeKernel = Kernel[DecodeSpec, DecodeTiling]
BackwardKernel = Kernel[BackwardSpec, BackwardTiling]
SmallKernel = Kernel[SmallSpec, SmallTiling]
ByQueryKernel = Kernel[ByQuerySpec, Tiling]
SparseKernel = Kernel[SparseSpec, Tiling]
SparseForwardKernel = Kernel[SparseForwardSpec, Tiling]
SparseBackwardKernel = Kernel[SparseBackwardSpec, BackwardTiling]
