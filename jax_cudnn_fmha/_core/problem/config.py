"""The options of a call that are fixed at trace time."""

import dataclasses
from typing import Any, Literal, Self

import jax

from jax_cudnn_fmha._core.token_view import BATCH_MAJOR, Order

Implementation = Literal["flash", "cudnn", "xla"] | None

# The positions of a modifier's scalar inputs in its jaxpr. The arrays that it closes over, its
# captures, follow them.
SCORE, BATCH, HEAD, ROW, KEY, FIRST_CAPTURE = range(6)


@dataclasses.dataclass(frozen=True)
class Modifier:
    """A traced `score_mod`, or a `mask_mod`, which ignores the score and gives a boolean."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    # A hash of what the jaxpr computes, so that equal modifiers share their compiled programs.
    digest: str
    # The indices of the captures that are tracers, and so might be differentiated.
    traced: tuple[int, ...] = ()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    """Everything about a call that is fixed at trace time."""

    # The softmax scale. It is 1 when the scale is run-time data, in `Operands.scale`.
    scale: float
    # The band: the row at position p sees keys p - left to p + right. None leaves that side open.
    left: int | None = None
    right: int | None = None
    bottom_right: bool = False
    soft_cap: float | None = None
    score_mod: Modifier | None = None
    mask_mod: Modifier | None = None
    dropout_rate: float = 0.0
    deterministic: bool = False
    bias_grad: bool = False
    scale_grad: bool = False
    # The indices of the score_mod's captures that get a gradient.
    capture_grads: tuple[int, ...] = ()
    # Whether the backward pass sees only some of the keys that its logsumexp counts, as under
    # context parallelism.
    part_of_softmax: bool = False
    fp8: bool = False
    # Whether no derivative reads this forward pass, which may then round its scores as it likes.
    stands_alone: bool = False
    # Whether float32 GEMMs may round their operands to TF32's 11 bits.
    tf32: bool = False
    # Whether `accurate_grad` was asked for, on 16-bit inputs.
    accurate: bool = False
    # For derivatives in 16 bits: whether the forward pass saves the output's remainder, and whether
    # that and P get twice the bits. _core/precision.py sets both.
    keeps_remainder: bool = False
    fine_delta: bool = False
    # Whether only the derivatives read the logsumexp, which may then sum P after its rounding.
    rounds_lse: bool = False
    # Whether `Outputs.offset` must be each row's largest logit.
    max_logits: bool = False
    # With `return_weights`: how many entries the caller's selection has, which may be none.
    weight_count: int | None = None
    # How keys, values, their scales and their gradients lie in memory. It changes no result.
    kv_order: Order = BATCH_MAJOR
    checkpoint_name: str = ""
    implementation: Implementation = None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def gives_weights(self) -> bool:
        return self.weight_count is not None

    def unbanded(self) -> Self:
        return self.replace(left=None, right=None, bottom_right=False)

    def with_band_within(self, queries: int, keys: int) -> Self:
        """Opens each side of a top-left band that hides nothing among so many tokens."""
        return self.replace(
            left=self.left if self.left is not None and self.left < queries - 1 else None,
            right=self.right if self.right is not None and self.right < keys - 1 else None,
        )

    def for_forward(self) -> Self:
        """Drops the options of the backward pass, so that equal forward passes compare equal.

        Under dropout `deterministic` stays: cuDNN draws the same mask only if both passes slice the
        problem alike.
        """
        return self.replace(
            deterministic=self.deterministic and self.dropout_rate > 0,
            bias_grad=False,
            scale_grad=False,
            capture_grads=(),
            part_of_softmax=False,
            weight_count=None,
            checkpoint_name="",
        )
