"""The specs of the kernels that go by keys, which gather the queries that chose a block."""

import dataclasses
from typing import Any, Self

from jax_cudnn_fmha._backends.flash.specs.backward import BackwardSpec, Gives
from jax_cudnn_fmha._backends.flash.specs.features import Constants, MaskSpec, Spec
from jax_cudnn_fmha._backends.flash.specs.forward import ForwardSpec
from jax_cudnn_fmha._backends.flash.tiling import WARPGROUP_ROWS, Tile
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._core.token_lists import packed_heads, selection_of


@dataclasses.dataclass(frozen=True)
class SparseSpec(Spec):
    block_size: int
    # The entries of each query and group.
    chosen: int
    # The query heads that share their keys and their choice, and so are gathered together.
    packed_heads: int

    @property
    def gathers(self) -> bool:
        return True

    def note_bytes(self, tile: Tile) -> int:
        """A streamed query brings five words and its id. The rest holds the runs."""
        return 4 * (5 + self.masks.has_ids) * tile.columns * self.is_key_stationary + 128

    def constants(self) -> Constants:
        return super().constants() | {"gathers": True, "loads_in_all_warps": True}


def _fields(operands: Operands) -> dict[str, Any]:
    """A run brings its own band, so of the masks only the ids change the kernel."""
    selection = selection_of(operands)
    return {
        "masks": MaskSpec.with_only(has_ids=operands.segment_ids is not None),
        "block_size": selection.block_size,
        "chosen": selection.count,
        "packed_heads": packed_heads(operands),
    }


@dataclasses.dataclass(frozen=True)
class SparseForwardSpec(SparseSpec, ForwardSpec):
    @classmethod
    def of(cls, config: Config, operands: Operands) -> Self:
        # A task's sums run over one block.
        within_a_block = config.replace(left=selection_of(operands).block_size - 1, right=0)
        return cls(**vars(ForwardSpec.of(within_a_block, operands)) | _fields(operands))


@dataclasses.dataclass(frozen=True)
class SparseBackwardSpec(SparseSpec, BackwardSpec):
    @classmethod
    def of(cls, config: Config, operands: Operands, gives: Gives) -> Self:
        # The loader leaves dead rows out, and a task is too short to need parking.
        spec = cls(**vars(BackwardSpec.of(config, operands, gives)) | _fields(operands))
        return dataclasses.replace(spec, has_dead_rows=False, park_tokens=0)

    @property
    def has_keyless_warpgroup(self) -> bool:
        return self.sums_dq and self.block_size <= WARPGROUP_ROWS

    def constants(self) -> Constants:
        return super().constants() | {"has_keyless_warpgroup": self.has_keyless_warpgroup}
