"""The problem as cuDNN's adapters see it: the user's, and what they add on the way down."""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array

from jax_cudnn_fmha._core import problem
from jax_cudnn_fmha._core.problem import Backend


class Step(NamedTuple):
    """A pointwise operation of docs/description.md, or "q_index" or "kv_index" in the whole row."""

    op: str
    args: tuple[str, ...]
    result: str
    dtype: str = "float32"
    compute: str | None = None
    value: float | None = None


class Program(NamedTuple):
    """A score modifier for cuDNN: steps from "score", and steps from "d_score" for its gradient."""

    steps: tuple[Step, ...]
    gradient_steps: tuple[Step, ...]
    # Whether the modifier may set a whole row to a huge finite number.
    may_fill: bool

    def reads(self, with_gradient: bool = True) -> set[str]:
        """The names of the steps' arguments, and of the indices that they take."""
        steps = self.steps + self.gradient_steps * with_gradient
        return {name for step in steps for name in (*step.args, step.op)}


class SplitKv(NamedTuple):
    """How the extension splits the keys of each example."""

    splits: int
    # For a dense KV cache, the size of the pages that it counts as.
    page_size: int | None


class Varlen(NamedTuple):
    """Segments, each a run of queries and a run of keys. Starts count tokens through the batch.

    No run starts before the end of the one before. Tokens outside them count as padding.
    """

    q_starts: Array
    q_lengths: Array
    kv_starts: Array
    kv_lengths: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config(problem.Config):
    sms: int = 0
    # The backend for segment ids that turn out at run time to fit no graph.
    fallback: Backend | None = None
    program: Program | None = None
    # When false, the backward pass stops at the modified scores.
    modifier_grad: bool = True
    # A factor on the scores after the scale. The backward pass leaves it out of dQ and dK.
    score_factor: float = 1.0
    split_kv: SplitKv | None = None
    # If set, the backward pass gives only the bias gradient, as this many partial sums over the
    # batch and over the heads.
    bias_parts: tuple[int, int] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Operands(problem.Operands):
    # cuDNN refuses latent attention, so its adapters always have values.
    value: Array
    # Subtracted from each row of scores after the bias. See `Outputs.offset`.
    row_offset: Array | None = None
    # Segments that take the place of the batch. The band then counts from each one's corner.
    varlen: Varlen | None = None
    # What the config's program reads, by name.
    score_inputs: dict[str, Array] | None = None
    # With split-KV: each example's first visible key.
    first_keys: Array | None = None

    @property
    def needs_offset(self) -> bool:
        """cuDNN gives no row offset. Finding one beforehand pays only for a bias or a score_mod."""
        return self.bias is not None or self.score_mod is not None

    def axes(self) -> dict[str, str]:
        return super().axes() | {"row_offset": "BNT", "score_inputs": "BNTS", "first_keys": "b"}
