"""The parts of a spec that all attention kernels have: tokens, masks, and work on the scores."""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

from jax_cudnn_fmha._backends.flash.codegen import score_mod
from jax_cudnn_fmha._backends.flash.codegen.score_mod import Function, Partial
from jax_cudnn_fmha._backends.flash.codegen.terms import Term
from jax_cudnn_fmha._backends.flash.specs.bias import BiasForm, form_of
from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS, ROW_BYTES, Tile, panels
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._backends.shared.long_sums import LONGEST_SUM
from jax_cudnn_fmha._core.block_mask import MASK_BLOCK, MASK_BLOCK_WORDS
from jax_cudnn_fmha._core.dropout import kept_of_65536
from jax_cudnn_fmha._core.modifiers.grid import inputs_read
from jax_cudnn_fmha._core.problem import ROW, Config, Modifier, Operands
from jax_cudnn_fmha._core.problem.outputs import remainder_dtype

# Members of the generated `struct Spec`. A string names a C++ type.
Constants = dict[str, int | str]

# Larger head sizes take the kernels for wide heads.
WIDEST_NARROW = 256
# float32's head sizes are padded to a multiple of this, at which each float16 part starts.
SPLIT_COLUMNS = 32
# Beyond this, which 262,144 tokens have, sorting segment ids costs less than a bit for each tile.
MANY_SCORES = 2**36


def is_wide(operands: Operands) -> bool:
    return max(operands.sizes[-2:]) > WIDEST_NARROW


def float16_parts(config: Config, operands: Operands) -> int:
    """How many float16s stand for each float32 on the tensor cores. It is 0 for 16-bit inputs."""
    return 0 if operands.query.dtype.itemsize == 2 else 1 if config.tf32 else 2


def remainder_bytes(config: Config) -> int:
    """For each entry of the output. See _core/remainder.py."""
    return remainder_dtype(config).itemsize if config.keeps_remainder else 0


def has_bands(operands: Operands) -> bool:
    """Whether each batch entry has a band of its own, from lengths or a traced window."""
    return operands.lengths is not None or operands.window is not None


def has_spans(operands: Operands) -> bool:
    if operands.block_mask:
        return operands.block_mask.diagonals is not None
    return operands.segment_ids is not None and operands.sizes.t * operands.sizes.s > MANY_SCORES


def ignores_queries(mask_mod: Modifier | None) -> bool:
    return mask_mod is not None and ROW not in inputs_read(mask_mod)


def park_interval(terms: int) -> int:
    """After how many of a sum's terms a kernel parks its accumulator, or 0 for never."""
    return 0 if terms <= LONGEST_SUM else LONGEST_SUM // 8


class TokenSpec(NamedTuple):
    """Q, K and V as the tensor cores take them."""

    dtype: str
    # Rounded up to whole MMA steps. The loads fill the rest with zeros.
    head_size: int
    value_size: int
    parts: int
    # Whether a table names the K and V that each batch entry reads.
    shares_keys: bool

    @classmethod
    def of(cls, config: Config, operands: Operands) -> Self:
        parts, (d, e) = float16_parts(config, operands), operands.sizes[-2:]
        multiple = PANEL_COLUMNS if is_wide(operands) else SPLIT_COLUMNS if parts else 16
        sizes = aligned(d, 32 if config.fp8 else multiple), aligned(e, multiple)
        return cls(operands.query.dtype.name, *sizes, parts, operands.key_sharing is not None)

    @property
    def widest(self) -> int:
        return max(self.head_size, self.value_size)

    @property
    def is_wide(self) -> bool:
        return self.widest > WIDEST_NARROW

    @property
    def element(self) -> str:
        return "float16" if self.parts else self.dtype

    @property
    def lifts(self) -> bool:
        """Whether P is scaled up to use float16's range."""
        return self.dtype == "float16"

    @property
    def row_bytes(self) -> tuple[int, int]:
        """The shared memory that one token takes in Q or K, and in V or dO."""
        copies = max(self.parts, 1)
        qk, vo = (panels(x * copies) * ROW_BYTES for x in (self.head_size, self.value_size))
        return qk, vo

    def constants(self) -> Constants:
        names = "element", "head_size", "value_size", "parts", "lifts", "shares_keys"
        return {name: getattr(self, name) for name in names}


class MaskSpec(NamedTuple):
    has_bands: bool
    has_ids: bool
    # Whether there is a mask array, which the kernels read as bits.
    has_bits: bool
    mask_mod: Modifier | None
    # Whether the array or the mask_mod differs among the heads.
    masks_by_head: bool
    # Whether a table names the keys that some query sees. The others are padding.
    has_real_keys: bool
    # Whether each row of tiles has a span, outside which it is empty. See schedule/spans.py.
    has_spans: bool

    @classmethod
    def of(cls, config: Config, operands: Operands) -> Self:
        return cls(
            has_bands=has_bands(operands),
            has_ids=operands.segment_ids is not None,
            has_bits=operands.has_mask_bits,
            mask_mod=config.mask_mod,
            masks_by_head=operands.block_mask is not None
            and operands.block_mask.kinds.shape[1] > 1,
            has_real_keys=operands.mask is not None or ignores_queries(config.mask_mod),
            has_spans=has_spans(operands),
        )

    @classmethod
    def with_only(cls, **flags: bool) -> Self:
        others: dict[str, Any] = dict.fromkeys(cls._fields, False)
        others |= {"mask_mod": None, **flags}
        return cls(**others)

    @property
    def has_block_mask(self) -> bool:
        return self.has_bits or self.mask_mod is not None

    @property
    def has_tables(self) -> bool:
        """Whether a part of the schedule is built on the device."""
        return self.has_bands or self.has_ids or self.has_block_mask

    def note_bytes(self, tile: Tile) -> int:
        """The shared memory that each stage takes for its part of the mask, a `MaskNote`."""
        mask_blocks = tile.rows // MASK_BLOCK * (1 if MASK_BLOCK % tile.columns == 0 else 2)
        words = mask_blocks * MASK_BLOCK_WORDS * self.has_bits + sum(tile) * self.has_ids
        return 4 * words + 16 * self.has_block_mask

    def constants(self) -> Constants:
        flags = self._asdict()
        return flags | {"has_mask_mod": flags.pop("mask_mod") is not None}


class Hook(NamedTuple):
    """A struct of kernels/score/hooks.cuh, and the values of its members."""

    name: Literal["Scaled", "SoftCapped", "FinelyCapped"]
    members: dict[str, float]


def score_hook(config: Config, operands: Operands) -> Hook:
    if config.soft_cap is None:
        return Hook("Scaled", {"unit": config.scale})
    cap, is_narrow = config.soft_cap, operands.query.dtype.itemsize == 2
    return Hook(
        "SoftCapped" if is_narrow else "FinelyCapped",
        {"unit": cap, "scale_over_cap": config.scale / cap},
    )


class ScoreSpec(NamedTuple):
    """What happens between the QK GEMM and the PV GEMM, besides masks and the softmax."""

    hook: str
    # Whether the scale is run-time data.
    has_head_scales: bool
    score_mod: Function | None
    bias: BiasForm | None
    # Under `dropout_rng`, how many of 65536 probabilities are kept.
    kept: int | None
    # Whether a table gives each query's index for that draw.
    draws_at_positions: bool
    has_dropout_mask: bool

    @classmethod
    def of(cls, config: Config, operands: Operands, learned: tuple[int, ...] | None) -> Self:
        """Unless `learned` is None, a score_mod is differentiated by the score and those arrays."""
        return cls(
            hook=score_hook(config, operands).name,
            has_head_scales=operands.scale is not None,
            score_mod=score_mod.generate(config.score_mod, learned) if config.score_mod else None,
            bias=form_of(operands),
            kept=None if operands.dropout_seed is None else kept_of_65536(config.dropout_rate),
            draws_at_positions=bool(operands.dropout and operands.dropout.positions is not None),
            has_dropout_mask=operands.dropout_mask is not None,
        )

    @property
    def terms(self) -> tuple[Term, ...]:
        """The arrays that XLA computes ahead for the score_mod."""
        return self.score_mod.terms if self.score_mod else ()

    @property
    def partials(self) -> tuple[Partial, ...]:
        """The score_mod's derivatives by the values that it loads from learned arrays."""
        return self.score_mod.partials if self.score_mod else ()

    @property
    def adds_only(self) -> bool:
        """Whether a logit's derivative by the scaled score is 1."""
        return self.hook == "Scaled" and (self.score_mod is None or self.score_mod.adds_only)

    @property
    def is_modified(self) -> bool:
        return self.score_mod is not None or self.bias is not None

    @property
    def drops(self) -> bool:
        return self.kept is not None or self.has_dropout_mask

    def constants(self) -> Constants:
        return {
            "score_hook": self.hook,
            "has_head_scales": self.has_head_scales,
            "has_score_mod": self.score_mod is not None,
            "draws_at_positions": self.draws_at_positions,
            "has_dropout_mask": self.has_dropout_mask,
            **(self.bias.constants() if self.bias else {}),
            **({} if self.kept is None else {"draws": True, "kept": self.kept}),
        }


@dataclasses.dataclass(frozen=True)
class Spec:
    """Each kernel's spec adds to this. Its own fields become constants under their names."""

    tokens: TokenSpec
    masks: MaskSpec
    scores: ScoreSpec

    @property
    def is_key_stationary(self) -> bool:
        """Whether a thread block keeps a tile of keys and streams the queries."""
        return False

    @property
    def sums_dq(self) -> bool:
        """Whether it adds each tile's dQ to float32 sums in global memory."""
        return False

    @property
    def gathers(self) -> bool:
        """Whether it follows a selection, by gathering queries or keys."""
        return False

    @property
    def goes_by_queries(self) -> bool:
        """Whether it gathers the keys. See kernels/by_query/."""
        return False

    def note_bytes(self, tile: Tile) -> int:
        """A stage's shared memory besides its tiles. A streamed query brings two statistics."""
        return self.masks.note_bytes(tile) + 8 * tile.columns * self.is_key_stationary

    @property
    def is_on_grid(self) -> bool:
        """Whether tiles start at multiples of their width, as tables by position need."""
        has_mask = self.masks.has_ids or self.masks.has_block_mask
        has_more = self.scores.is_modified or self.scores.drops or self.tokens.parts > 0
        return self.is_key_stationary or has_mask or has_more

    def constants(self) -> Constants:
        own = dict(vars(self))
        groups = [own.pop(field.name).constants() for field in dataclasses.fields(Spec)]
        shared = {name: x for group in groups for name, x in group.items()}
        return shared | {"is_on_grid": self.is_on_grid} | own


def common_specs(
    config: Config, operands: Operands, learned: tuple[int, ...] | None = None
) -> tuple[TokenSpec, MaskSpec, ScoreSpec]:
    """The fields of `Spec`. `learned` is as for `ScoreSpec.of`."""
    scores = ScoreSpec.of(config, operands, learned)
    return TokenSpec.of(config, operands), MaskSpec.of(config, operands), scores
