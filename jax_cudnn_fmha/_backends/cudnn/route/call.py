"""What the route's conditions may look at."""

from typing import NamedTuple

from jax_cudnn_fmha._backends.cudnn.library import Target
from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands
from jax_cudnn_fmha._core.problem import Cotangents, Sizes


class Call(NamedTuple):
    """One pass as it reaches an adapter. Only the arrays' shapes and dtypes may be read."""

    target: Target
    config: Config
    operands: Operands
    cotangents: Cotangents | None = None

    @property
    def sizes(self) -> Sizes:
        return self.operands.sizes

    @property
    def is_backward(self) -> bool:
        return self.cotangents is not None

    @property
    def has_lse_cotangent(self) -> bool:
        return self.cotangents is not None and self.cotangents.lse is not None

    @property
    def has_lengths(self) -> bool:
        return self.operands.lengths is not None

    @property
    def has_bias_or_mask(self) -> bool:
        return self.operands.bias is not None or self.operands.mask is not None

    @property
    def has_score_mod(self) -> bool:
        return self.config.score_mod is not None

    @property
    def modifies_scores(self) -> bool:
        return self.has_score_mod or self.config.soft_cap is not None

    @property
    def may_fill_rows(self) -> bool:
        return self.config.program is not None and self.config.program.may_fill

    @property
    def is_packed(self) -> bool:
        return self.operands.varlen is not None

    @property
    def is_paged(self) -> bool:
        return self.operands.paging is not None

    @property
    def draws_dropout(self) -> bool:
        """A mask that cuDNN draws follows the shapes, so both passes must pad and slice alike."""
        return self.operands.dropout_seed is not None

    @property
    def has_dropout(self) -> bool:
        return self.operands.dropout is not None
