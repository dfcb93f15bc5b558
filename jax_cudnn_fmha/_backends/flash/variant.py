"""What a kernel is compiled for. Batch, heads, lengths and the band are run-time arguments."""

import dataclasses
from pathlib import Path
from typing import Literal, NamedTuple

from jax_cudnn_fmha._core.problem import Config, Operands, PassName
from jax_cudnn_fmha._runtime.launches import TensorMap
from jax_cudnn_fmha._runtime.nvrtc import Program

HEAD_SIZE = 128
# By dtype, PTX's name.
ELEMENTS = {"bfloat16": "bf16", "float16": "f16"}

# As in kernels/pipeline.cuh and kernels/tile.cuh.
THREADS, CONSUMER_THREADS = 384, 256
WARP_ROWS, _PANEL_COLUMNS = 16, 64
# All that Hopper gives a block. The registers allow only one block on an SM anyway.
SHARED_BYTES = 227 * 1024

# Queries and keys of a tile. Each of two warpgroups owns 64 rows, which are queries in the forward
# pass and keys in the backward pass. The other side is as long as the registers allow.
_TILES = {"forward": (128, 128), "backward": (64, 128)}


class Hook(NamedTuple):
    """A struct of kernels/hooks.cuh, and the values of its members."""

    name: Literal["Scaled", "SoftCapped"]
    members: dict[str, float]


def score_hook(config: Config) -> Hook:
    if config.soft_cap is None:
        return Hook("Scaled", {"unit": config.scale})
    cap = config.soft_cap
    return Hook("SoftCapped", {"unit": cap, "scale_over_cap": config.scale / cap})


@dataclasses.dataclass(frozen=True)
class Variant:
    pass_name: PassName
    dtype: str
    head_size: int
    queries: int
    keys: int
    hook: str
    # A third would not fit beside the tile in which results wait for their store.
    stages: int = 2

    @property
    def program(self) -> Program:
        constants = {
            "kHeadSize": self.head_size,
            "kQueries": self.queries,
            "kKeys": self.keys,
            "kStages": self.stages,
            "kSharedBytes": SHARED_BYTES,
        }
        lines = [
            f'#define FMHA_ELEMENT "{ELEMENTS[self.dtype]}"',
            '#include "hooks.cuh"',
            "struct Variant {",
            *(f"  static constexpr int {name} = {value};" for name, value in constants.items()),
            f"  using ScoreHook = {self.hook};",
            "};",
            f'#include "{self.pass_name}.cuh"',
        ]
        return Program("\n".join(lines), Path(__file__).parent / "kernels")


def choose_variant(pass_name: PassName, config: Config, operands: Operands) -> Variant:
    dtype, hook = operands.query.dtype.name, score_hook(config).name
    return Variant(pass_name, dtype, operands.sizes.d, *_TILES[pass_name], hook)


def panels_of(buffer: str, tokens: int) -> TensorMap:
    """Moves that many tokens of one head of [B, tokens, heads, size] to or from a Tile."""
    return TensorMap(buffer, (1, tokens, 1, _PANEL_COLUMNS), swizzle_bytes=2 * _PANEL_COLUMNS)
