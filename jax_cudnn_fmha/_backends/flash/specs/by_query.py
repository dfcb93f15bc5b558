"""The specs of the kernels that go by queries, which gather the keys that one query chose."""

import dataclasses
from typing import Any, Self

import jax

from jax_cudnn_fmha._backends.flash.specs import features
from jax_cudnn_fmha._backends.flash.specs.backward import BackwardSpec, Gives
from jax_cudnn_fmha._backends.flash.specs.features import Constants, MaskSpec, Spec, TokenSpec
from jax_cudnn_fmha._backends.flash.specs.forward import ForwardSpec
from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._core.token_lists import packed_heads, selection_of


class _PanelTokens(TokenSpec):
    """These kernels treat heads of any size as wide ones: in whole panels, and two warpgroups."""

    @property
    def is_wide(self) -> bool:
        return True


def listed_keys(operands: Operands) -> int:
    """The most keys that a query can have chosen."""
    selection = selection_of(operands)
    return min(selection.count * selection.block_size, operands.sizes.s)


@dataclasses.dataclass(frozen=True)
class ByQuerySpec(Spec):
    # The query heads that share their keys and their choice, which are a tile's rows.
    packed_heads: int
    # It is 0 for a dense array.
    page_size: int
    # The dtypes of the keys and of a cache's scales.
    stored: str
    key_scale: str
    value_scale: str
    # Whether the keys' tile also serves as the values.
    is_latent: bool

    @property
    def gathers(self) -> bool:
        return True

    @property
    def goes_by_queries(self) -> bool:
        return True

    @property
    def is_on_grid(self) -> bool:
        return False

    def constants(self) -> Constants:
        own = {"gathers": True, "loads_in_all_warps": True, "has_follower": True}
        return super().constants() | own | {"keeps_keys": self.is_latent}


def _fields(config: Config, operands: Operands, value_size: int) -> dict[str, Any]:
    """The lists hold only keys that are seen, so each task just has a length of its own."""
    head_size = aligned(operands.sizes.d, PANEL_COLUMNS)
    tokens = TokenSpec.of(config, operands)._replace(head_size=head_size, value_size=value_size)
    scales = [x.dtype.name for x in jax.tree.leaves(operands.kv_scales)] or ["float32"]
    return {
        "tokens": _PanelTokens(*tokens),
        "masks": MaskSpec.with_only(has_bands=True),
        "packed_heads": packed_heads(operands),
        "page_size": 0 if operands.paging is None else operands.key.shape[-3],
        "stored": operands.key.dtype.name,
        "key_scale": scales[0],
        "value_scale": scales[-1],
        "is_latent": operands.is_latent and value_size <= head_size,
    }


@dataclasses.dataclass(frozen=True)
class ByQueryForwardSpec(ByQuerySpec, ForwardSpec):
    @classmethod
    def of(cls, config: Config, operands: Operands) -> Self:
        own = _fields(config, operands, aligned(operands.sizes.e, 2 * PANEL_COLUMNS))
        within_a_list = config.replace(left=listed_keys(operands) - 1, right=0)
        return cls(**vars(ForwardSpec.of(within_a_list, operands)) | own)


@dataclasses.dataclass(frozen=True)
class ByQueryWeightsSpec(ByQuerySpec):
    @classmethod
    def of(cls, config: Config, operands: Operands) -> Self:
        scores = features.ScoreSpec.of(config, operands, None)
        return cls(scores=scores, **_fields(config, operands, PANEL_COLUMNS))


@dataclasses.dataclass(frozen=True)
class ByQueryBackwardSpec(ByQuerySpec, BackwardSpec):
    @classmethod
    def of(cls, config: Config, operands: Operands, gives: Gives = Gives.DQ) -> Self:
        """Queries are stationary, as in a dense launch for dQ."""
        d, e = (aligned(x, PANEL_COLUMNS) for x in operands.sizes[-2:])
        # Both warpgroups run the same code, so latent values fill all pairs of the keys' panels.
        e = max(e, d - d % (2 * PANEL_COLUMNS)) if operands.is_latent else e
        return cls(**vars(BackwardSpec.of(config, operands, gives)) | _fields(config, operands, e))
