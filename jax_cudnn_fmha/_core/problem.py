"""The values that pass between the layers.

Above the lowering, arrays share any number of leading batch dimensions. Below it, in adapters and
backends, they have exactly one.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._core.sharing import Sharing

Implementation = Literal["flash", "cudnn", "xla"] | None
PassName = Literal["forward", "backward", "tangent"]

# A bound that leaves its side open. Positions can be added to it within int32.
UNBOUNDED = 2**30
# Given to the backward pass as a row's logsumexp, this makes all its probabilities zero.
UNREACHABLE_LSE = 1e30
# From here on, float32 rounds a score away when it is added to a bias.
ABSORBING_BIAS = 2.0**28
# The largest head size that the backends are built and tested for.
LARGEST_HEAD = 1024
# Below this, a float32 logsumexp is too coarse to recover the probabilities from.
COARSE_LSE = -(2.0**18)
# So many entries of an output's row share the unit of their remainders.
REMAINDER_RUN = 64
# Where a modifier's jaxpr takes its scalars. The arrays that it closes over follow.
SCORE, BATCH, HEAD, ROW, KEY, FIRST_CAPTURE = range(6)


@dataclasses.dataclass(frozen=True)
class Modifier:
    """A traced `score_mod`, or a `mask_mod`, which ignores the score and gives a boolean."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    # Of the jaxpr's meaning.
    digest: str
    # The captured arrays that are tracers, and so might be differentiated.
    traced: tuple[int, ...] = ()

    def replace(self, **changes: Any) -> "Modifier":
        return dataclasses.replace(self, **changes)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    """Everything about a call that is fixed at trace time."""

    # It is 1 beside `Operands.scale`.
    scale: float
    # The row at position p sees keys p - left to p + right. None leaves that side open.
    left: int | None = None
    right: int | None = None
    bottom_right: bool = False
    soft_cap: float | None = None
    score_mod: Modifier | None = None
    mask_mod: Modifier | None = None
    dropout_rate: float = 0.0
    # False when the mask is known to have no structure.
    examine_mask: bool = True
    deterministic: bool = False
    bias_grad: bool = False
    scale_grad: bool = False
    # The captured arrays that get a gradient.
    capture_grads: tuple[int, ...] = ()
    # Whether the logsumexp that the backward pass gets also counts keys that it lacks.
    part_of_softmax: bool = False
    fp8: bool = False
    # Whether a forward pass may round its scores otherwise than the passes of a derivative do.
    stands_alone: bool = False
    # Whether products of float32 may round their operands to 11 bits.
    tf32: bool = False
    # For `accurate_grad` in 16 bits.
    accurate: bool = False
    # For derivatives in 16 bits: whether the outputs have a remainder, and whether that and P
    # get twice the bits. See precision.py.
    keeps_remainder: bool = False
    fine_delta: bool = False
    # Whether only the derivatives read the logsumexp, so that it may sum P as that was rounded.
    rounds_lse: bool = False
    # Whether `Outputs.offset` must be each row's largest logit.
    max_logits: bool = False
    checkpoint_name: str = ""
    implementation: Implementation = None
    # Programs written for 0.1.0 export what cuDNN refuses without allowing custom calls. The first
    # is for the refusals that are known at trace time, and the second is set at lowering.
    exports_in_plain_jax: bool = False
    is_exported: bool = False

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def unbanded(self) -> Self:
        return self.replace(left=None, right=None, bottom_right=False)

    def for_lowering(self, is_exported: bool) -> Self:
        is_plain = is_exported and self.exports_in_plain_jax
        return (
            self.replace(implementation="xla")
            if is_plain
            else self.replace(is_exported=is_exported)
        )

    def for_forward(self) -> Self:
        """Without the options of the backward pass, so that equal forward passes are the same.

        To draw the same dropout mask, both passes must cut the problem up alike.
        """
        return self.replace(
            deterministic=self.deterministic and self.dropout_rate > 0,
            bias_grad=False,
            scale_grad=False,
            capture_grads=(),
            part_of_softmax=False,
            checkpoint_name="",
        )


class Sizes(NamedTuple):
    """The extent of each axis, under the letter that the arrays' `axes` use for it."""

    b: int  # the last batch dimension
    t: int  # queries
    s: int  # keys
    n: int  # query heads
    k: int  # key/value heads
    d: int  # head size of query and key
    e: int  # head size of value


# The axes of each array, in the letters of `Sizes`. A capital may also have size 1 and broadcast.
# "g" counts seeds, each of which serves an equal part of the batch.
_OPERAND_AXES = {
    "query": "btnd",
    "key": "Bskd",
    "value": "Bske",
    **dict.fromkeys(("bias", "mask", "dropout_mask"), "BNTS"),
    **dict.fromkeys(("q_lengths", "kv_lengths", "batch_index", "capture_index"), "b"),
    "scale": "bn",
    "window": "B.",
    "q_segments": "bt",
    "kv_segments": "bs",
    "dropout_seed": "g.",
    "dropout_keys": "bn.",
    "head_index": "Bn",
    "page_table": "b.",
    **dict.fromkeys(("key_scale", "value_scale"), "BK"),
    "draft_mask": "b..",
    "draft_depths": "bt",
    "cell_kinds": "BN..",
    **dict.fromkeys(("query_bits", "key_bits"), "BN..."),
}


class MaskSource(NamedTuple):
    """A mask array, or what a `mask_mod` reads. The fields are those of `Operands`."""

    mask: Array | None = None
    batch_index: Array | None = None
    head_index: Array | None = None
    captures: tuple[Array, ...] | None = None
    capture_index: Array | None = None

    def axes(self) -> dict[str, str]:
        return {name: _OPERAND_AXES[name] for name in self._fields if name != "captures"}

    def along_heads(self, of: Callable[[Any], Any]) -> tuple[Any, ...]:
        """For [..., N], from what `of` gives for each dimension of an array."""
        if self.mask is not None:
            return tuple(of(self.mask))[:-2]
        return *of(self.batch_index), of(self.head_index)[-1]


class Cells(NamedTuple):
    """What examining a `MaskSource` gives. See cells.py. Only an array has bits."""

    cell_kinds: Array
    query_bits: Array | None = None
    key_bits: Array | None = None

    def axes(self) -> dict[str, str]:
        return {name: _OPERAND_AXES[name] for name in self._fields}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Operands:
    query: Array
    key: Array
    value: Array
    bias: Array | None = None
    mask: Array | None = None
    # A scale that is run-time data, in the dtype of the sums.
    scale: Array | None = None
    # Both or neither; int32 and within range.
    q_lengths: Array | None = None
    kv_lengths: Array | None = None
    # The left and right side as run-time data, from 0 to UNBOUNDED. The config's hold too.
    window: Array | None = None
    # Both or neither.
    q_segments: Array | None = None
    kv_segments: Array | None = None
    # At most one. There is one seed for each example that vmap maps, not for each of a batch.
    dropout_mask: Array | None = None
    dropout_seed: Array | None = None
    # With a modifier. The indices are arrays, so that they stay global however a call is cut.
    batch_index: Array | None = None
    head_index: Array | None = None
    # What score_mod and mask_mod close over, behind an axis for vmap's copies. Each example's copy.
    captures: tuple[Array, ...] | None = None
    mask_captures: tuple[Array, ...] | None = None
    capture_index: Array | None = None
    # The kinds under both the mask and mask_mod, and the bits of the mask. A mask may lack both.
    cell_kinds: Array | None = None
    query_bits: Array | None = None
    key_bits: Array | None = None
    # Within range. Key and value are then pools of pages, [pages, page size, K, D or Dv], behind
    # batch dimensions that broadcast. They may have 8 bits. See also `is_latent`.
    page_table: Array | None = None
    # Both or neither, in the dtype of the sums. A page's true entry is the stored one times this.
    key_scale: Array | None = None
    value_scale: Array | None = None
    # For ragged queries over a paged cache: each sequence's first token. Between them they own all.
    # These, the lengths and the page table then have an axis for an example's sequences.
    q_starts: Array | None = None
    # Both or neither: [..., T, T], which new tokens each sees within any window, and its position
    # counted from the first of them.
    draft_mask: Array | None = None
    draft_depths: Array | None = None
    # With the seed, which serves cuDNN. See dropout.py.
    dropout_keys: Array | None = None
    # Below the lowering: for a bias that has neither one copy nor one for each example, and for
    # keys and values that have not one for each.
    bias_sharing: Sharing | None = None
    key_sharing: Sharing | None = None

    def _replace(self, **changes: Any) -> Self:
        """As for the tuples below. This class is none, so that a backend can add fields."""
        return dataclasses.replace(self, **changes)

    def axes(self) -> dict[str, str]:
        pools = {} if self.page_table is None else {"key": "B..kd", "value": "B..ke"}
        ragged = {
            "page_table": "b..",
            **dict.fromkeys(("q_starts", "q_lengths", "kv_lengths"), "b."),
        }
        return _OPERAND_AXES | pools | ({} if self.q_starts is None else ragged)

    @property
    def qkv(self) -> tuple[Array, Array, Array]:
        return self.query, self.key, self.value

    @property
    def is_latent(self) -> bool:
        """Whether the values are the keys' first entries. `value` then only gives their size.

        It is boolean rather than empty, since XLA crashes on an empty operand of a `shard_map`.
        """
        return self.value.dtype == bool

    @property
    def has_page_format(self) -> bool:
        """Whether the pages have scales, or hold latents."""
        return self.key_scale is not None or self.is_latent

    @property
    def mask_mod_source(self) -> MaskSource:
        indices = self.batch_index, self.head_index
        return MaskSource(None, *indices, self.mask_captures, self.capture_index)

    def without_score_mod(self) -> Self:
        return self._replace(batch_index=None, head_index=None, captures=None, capture_index=None)

    @property
    def needs_offset(self) -> bool:
        """Whether the outputs have one. Only a backend's own subclass may do without."""
        return True

    @property
    def sizes(self) -> Sizes:
        *_, b, t, n, d = (1, *self.query.shape)
        s, k, e = self.value.shape[-3:]
        pages = 1 if self.page_table is None else self.page_table.shape[-1]
        return Sizes(b, t, pages * s, n, k, d, e)


class Outputs(NamedTuple):
    out: Array
    # The logsumexp is lse + offset. In one float, large logits or a bias such as -1e9 would swallow
    # the small part, from which the backward pass recovers the probabilities.
    lse: Array
    offset: Array | None = None
    # With a dropout seed: what besides it the drawn mask depends on. No backend sees it.
    draw_size: Array | None = None
    # With `Config.keeps_remainder`: what rounding took from the output. See remainder.py.
    remainder: Array | None = None
    remainder_unit: Array | None = None

    @property
    def whole_lse(self) -> Array:
        return self.lse if self.offset is None else self.lse + self.offset

    def axes(self) -> dict[str, str]:
        rows = {"out": "btne", "lse": "bnt", "offset": "bnt", "remainder": "btne"}
        return rows | {"draw_size": "bn", "remainder_unit": "bnt."}


class Cotangents(NamedTuple):
    """Or the outputs' tangents."""

    out: Array
    lse: Array | None = None
    # With sinks: the weight that they leave to the keys.
    share: Array | None = None

    def axes(self) -> dict[str, str]:
        return {"out": "btne", "lse": "bnt", "share": "bnt"}


class Gradients(NamedTuple):
    """Or the operands' tangents."""

    query: Array
    key: Array
    value: Array
    bias: Array | None = None
    # For `Config.capture_grads`, by position.
    captures: dict[int, Array] | None = None
    scale: Array | None = None

    def axes(self) -> dict[str, str]:
        return {name: _OPERAND_AXES[name] for name in self._fields if name != "captures"}


class Backend(NamedTuple):
    """All take a Config and Operands first. Inside a backend, those may be its subclasses."""

    forward: Callable[[Any, Any], Outputs]
    backward: Callable[[Any, Any, Outputs, Cotangents], Gradients]
    # Forward mode. cuDNN has none.
    tangent: Any = None


# Turns a problem that a backend refuses, gets wrong or runs slowly into one that it runs well.
Adapter = Callable[[Backend], Backend]

Arrays = TypeVar("Arrays", bound=Operands | Outputs | Cotangents | Gradients | MaskSource | Cells)


def map_arrays(function: Callable[..., Any], arrays: Arrays, *others: Any) -> Arrays:
    """Applies `function(array, axes, *matching fields of others)` to each array that has axes."""

    def apply(name: str, axes: str) -> Any:
        if (field := getattr(arrays, name)) is None:
            return None
        if isinstance(field, dict):
            return {key: function(array, axes) for key, array in field.items()}
        return function(field, axes, *(getattr(other, name) for other in others))

    changes = {name: apply(name, axes) for name, axes in arrays.axes().items()}
    return cast(Arrays, arrays._replace(**changes))


def differentiated(config: Config, operands: Operands) -> Gradients:
    """The operands that get a gradient."""
    bias = operands.bias if config.bias_grad else None
    captures = {i: x for i, x in enumerate(operands.captures or ()) if i in config.capture_grads}
    scale = operands.scale if config.scale_grad else None
    return Gradients(*operands.qkv, bias, captures or None, scale)


def for_gradients(
    config: Config, operands: Operands, of_bias: bool, of_captures: Iterable[int], of_scale: bool
) -> Config:
    """For a pass that differentiates. A bias that is constant along the keys needs none."""
    captures = operands.captures or ()
    return config.replace(
        bias_grad=of_bias and operands.bias is not None and operands.bias.shape[-1] != 1,
        scale_grad=of_scale and operands.scale is not None,
        capture_grads=tuple(
            i for i in of_captures if jnp.issubdtype(captures[i].dtype, jnp.floating)
        ),
    )


def with_primals(operands: Operands, primals: Gradients) -> Operands:
    """The inverse of `differentiated`."""
    given = {name: x for name, x in primals._asdict().items() if x is not None}
    if primals.captures is not None and operands.captures is not None:
        given["captures"] = tuple(primals.captures.get(*x) for x in enumerate(operands.captures))
    return operands._replace(**given)


def wide_dtype(dtype: Any) -> jnp.dtype:
    """The one in which floats of this dtype are summed."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def stats_dtype(operands: Operands) -> jnp.dtype:
    """The dtype of scores, sums and the logsumexp."""
    return wide_dtype(operands.query.dtype)


def remainder_runs(value_size: int) -> int:
    return -(-value_size // REMAINDER_RUN)


def remainder_dtype(config: Config) -> jnp.dtype:
    return jnp.dtype(jnp.int16 if config.fine_delta else jnp.int8)


def blank_outputs(operands: Operands, config: Config | None = None) -> Outputs:
    """The outputs of a problem in which no row sees a key, with any remainder that `config` has."""
    *batch, t, n, _ = operands.query.shape
    out = jnp.zeros((*batch, t, n, operands.sizes.e), operands.query.dtype)
    lse = jnp.full((*batch, n, t), -jnp.inf, stats_dtype(operands))
    offset = jnp.zeros_like(lse) if operands.needs_offset else None
    if config is None or not config.keeps_remainder:
        return Outputs(out, lse, offset)
    unit = jnp.zeros((*lse.shape, remainder_runs(operands.sizes.e)), lse.dtype)
    return Outputs(out, lse, offset, None, jnp.zeros(out.shape, remainder_dtype(config)), unit)
