"""The specs of the kernels that give gradients."""

import dataclasses
import enum
from typing import Self

from jax_cudnn_fmha._backends.flash.specs import features
from jax_cudnn_fmha._backends.flash.specs.features import Constants, Spec
from jax_cudnn_fmha._backends.shared.long_sums import longest_sum
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._core.visibility import may_have_empty_rows


class Gives(enum.Flag):
    """The gradients that one launch of the backward kernel computes."""

    DQ = enum.auto()
    DK = enum.auto()
    DV = enum.auto()
    DKV = DK | DV
    ALL = DQ | DK | DV


def has_dead_rows(config: Config, operands: Operands) -> bool:
    """Whether a query may see no key. It may then hold NaN, which must reach no gradient."""
    hiding = operands.segment_ids, operands.block_mask, operands.bias, config.score_mod
    return any(x is not None for x in hiding) or may_have_empty_rows(config, operands)


@dataclasses.dataclass(frozen=True)
class BackwardSpec(Spec):
    gives: Gives
    remainder_bytes: int
    has_dead_rows: bool
    park_tokens: int
    # Whether a semaphore puts the additions to dQ in a fixed order.
    uses_semaphore: bool
    # Whether this launch has a part in `accurate_grad`.
    is_accurate: bool
    # Whether it sums the gradient of a bias that is the same for all queries, and of the scale.
    sums_bias: bool
    sums_scale: bool

    @classmethod
    def of(cls, config: Config, operands: Operands, gives: Gives) -> Self:
        # The launch that gives dK also sums the gradients of the small learned arrays.
        sums, needs_ds = Gives.DK in gives, gives is not Gives.DV
        learned = config.capture_grads if sums else () if needs_ds else None
        tokens, masks, scores = features.common_specs(config, operands, learned)
        has_bias_by_key = scores.bias is not None and not scores.bias.by_query
        terms = longest_sum(config, operands.sizes, over_queries=gives is not Gives.DQ)
        return cls(
            *(tokens, masks, scores, gives),
            remainder_bytes=features.remainder_bytes(config),
            has_dead_rows=has_dead_rows(config, operands),
            park_tokens=features.park_interval(terms),
            uses_semaphore=gives is Gives.ALL and config.deterministic,
            is_accurate=needs_ds and config.accurate,
            sums_bias=sums and config.bias_grad and has_bias_by_key,
            sums_scale=sums and config.scale_grad,
        )

    @property
    def is_key_stationary(self) -> bool:
        return self.gives is not Gives.DQ

    @property
    def needs_ds(self) -> bool:
        """Whether it computes dP and dS. dV needs only P."""
        return self.gives is not Gives.DV

    @property
    def sums_dq(self) -> bool:
        return self.gives is Gives.ALL

    @property
    def has_keyless_warpgroup(self) -> bool:
        """Whether one warpgroup holds all keys, and the other only computes its share of dQ."""
        return False

    @property
    def in_one_loop(self) -> bool:
        """Whether one loop finds P and dS after both GEMMs. See kernels/passes/backward.cuh."""
        needs_more = not self.scores.adds_only or bool(self.scores.partials) or self.sums_bias
        sums_slopes = self.is_accurate and self.gives is Gives.DQ
        is_needed = (self.scores.is_modified or sums_slopes) and needs_more
        return self.needs_ds and (is_needed or self.sums_scale)

    def constants(self) -> Constants:
        constants = super().constants()
        del constants["gives"]
        return constants | {
            "is_key_stationary": self.is_key_stationary,
            "gives_qk": self.needs_ds,
            "gives_values": Gives.DV in self.gives,
            "sums_dq": self.sums_dq,
            "adds_only": self.scores.adds_only,
            "in_one_loop": self.in_one_loop,
        }


@dataclasses.dataclass(frozen=True)
class BiasGradientSpec(Spec):
    """For the gradient of a bias that varies with both the query and the key."""

    @classmethod
    def of(cls, config: Config, operands: Operands) -> Self:
        return cls(*features.common_specs(config, operands))


@dataclasses.dataclass(frozen=True)
class WideBackwardSpec(Spec):
    """For dQ, dK and dV above head size 256."""

    remainder_bytes: int
    has_dead_rows: bool

    @classmethod
    def of(cls, config: Config, operands: Operands) -> Self:
        common = features.common_specs(config, operands, learned=())
        return cls(*common, features.remainder_bytes(config), has_dead_rows(config, operands))

    @property
    def is_on_grid(self) -> bool:
        return True
