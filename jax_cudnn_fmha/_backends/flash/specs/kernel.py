"""A kernel as it is compiled and launched: a spec with its tiling."""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from jax_cudnn_fmha._backends.flash.specs.backward import BackwardSpec
from jax_cudnn_fmha._backends.flash.specs.features import Constants, Spec
from jax_cudnn_fmha._backends.flash.specs.forward import DecodeSpec
from jax_cudnn_fmha._backends.flash.tiling import BackwardTiling, DecodeTiling, Tiling
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Launch

S = TypeVar("S", bound=Spec, covariant=True)
T = TypeVar("T", bound=Tiling, covariant=True)


class Kernel(NamedTuple, Generic[S, T]):
    spec: S
    tiling: T

    def constants(self) -> Constants:
        fields = {k: x for k, x in vars(self.tiling).items() if k not in ("is_portable", "tile")}
        return self.spec.constants() | self.tiling.tile._asdict() | fields

    def launch(self, name: str, blocks: int, arguments: Mapping[str, Any]) -> Launch:
        return Launch(name, blocks, self.tiling.threads, arguments, self.tiling.shared_bytes)

    def most_blocks(self, gpu: Gpu) -> int:
        """Hopper's thread blocks are persistent. A portable one takes a single piece of work."""
        return 2**31 - 1 if self.tiling.is_portable else gpu.sms


AnyKernel = Kernel[Spec, Tiling]
DecodeKernel = Kernel[DecodeSpec, DecodeTiling]
BackwardKernel = Kernel[BackwardSpec, BackwardTiling]
