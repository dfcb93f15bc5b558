"""The values that pass between the layers.

Above the lowering, arrays share any number of leading batch dimensions. Below it, in adapters and
backends, they have exactly one.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Implementation = Literal["cudnn", "xla"] | None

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


@dataclasses.dataclass(frozen=True)
class ScoreMod:
    """A jaxpr from (score, batch, head, row, key, *captured arrays) to a score."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    # Of the jaxpr's meaning.
    digest: str
    # The captured arrays that are tracers, and so might be differentiated.
    traced: tuple[int, ...]

    def replace(self, **changes: Any) -> "ScoreMod":
        return dataclasses.replace(self, **changes)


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
    # Whether it may set a whole row to a huge finite number.
    may_fill: bool

    def reads(self, with_gradient: bool = True) -> set[str]:
        """The names of its arguments, and of the indices that it takes."""
        steps = self.steps + self.gradient_steps * with_gradient
        return {name for step in steps for name in (*step.args, step.op)}


class Pieces(NamedTuple):
    """How the extension cuts up the keys of each example."""

    number: int
    # For a dense cache, the size of the pages that it counts as.
    page_size: int | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    """Everything about a call that is fixed at trace time."""

    scale: float
    # The row at position p sees keys p - left to p + right. None leaves that side open.
    left: int | None = None
    right: int | None = None
    bottom_right: bool = False
    soft_cap: float | None = None
    score_mod: ScoreMod | None = None
    # Set by an adapter.
    program: Program | None = None
    # Likewise. When false, the backward pass stops at the modified scores.
    modifier_grad: bool = True
    # Likewise. It multiplies the scores after the scale, and the backward pass stops short of it.
    score_factor: float = 1.0
    dropout_rate: float = 0.0
    # False when the mask is known to have no structure.
    examine_mask: bool = True
    deterministic: bool = False
    bias_grad: bool = False
    # The captured arrays that get a gradient.
    capture_grads: tuple[int, ...] = ()
    # Whether the logsumexp that the backward pass gets also counts a sink, or other keys.
    part_of_softmax: bool = False
    fp8: bool = False
    implementation: Implementation = None
    # Set by the route: how many tiles the GPU works on at once.
    processors: int = 0
    # Set by an adapter.
    pieces: Pieces | None = None
    # Likewise: the backward pass gives only the bias gradient, as this many partial sums over the
    # examples and over the heads.
    bias_parts: tuple[int, int] | None = None
    # Likewise: arrays of tokens lie in memory as [heads, tokens, B, size].
    heads_outermost: bool = False

    def replace(self, **changes: Any) -> "Config":
        return dataclasses.replace(self, **changes)

    def unbanded(self) -> "Config":
        return self.replace(left=None, right=None, bottom_right=False)

    def for_forward(self) -> "Config":
        """Without the options of the backward pass, so that equal forward passes are the same.

        To draw the same dropout mask, both passes must cut the problem up alike.
        """
        return self.replace(
            deterministic=self.deterministic and self.dropout_rate > 0,
            bias_grad=False,
            capture_grads=(),
            part_of_softmax=False,
        )


class Sizes(NamedTuple):
    """The extent of each axis, under the letter that `_AXES` uses for it."""

    b: int  # the last batch dimension
    t: int  # queries
    s: int  # keys
    n: int  # query heads
    k: int  # key/value heads
    d: int  # head size of query and key
    e: int  # head size of value


class Spans(NamedTuple):
    """Documents, each a run of queries and a run of keys. Starts count tokens through the batch.

    No run starts before the end of the one before. Tokens outside them count as padding.
    """

    q_starts: Array
    q_lengths: Array
    kv_starts: Array
    kv_lengths: Array


class Operands(NamedTuple):
    query: Array
    key: Array
    value: Array
    bias: Array | None = None
    mask: Array | None = None
    # Both or neither; int32 and within range.
    q_lengths: Array | None = None
    kv_lengths: Array | None = None
    # Both or neither.
    q_segments: Array | None = None
    kv_segments: Array | None = None
    # At most one. There is one seed for each example that vmap maps, not for each of a batch.
    dropout_mask: Array | None = None
    dropout_seed: Array | None = None
    # With a score modifier. The indices are arrays, so that they stay global however a call is cut.
    example_index: Array | None = None
    head_index: Array | None = None
    # The arrays that it closes over, behind an axis for vmap's copies, and each example's copy.
    captures: tuple[Array, ...] | None = None
    capture_index: Array | None = None
    # Within range. Key and value are then pools of pages, [pages, page size, K, D or Dv], behind
    # batch dimensions that broadcast.
    page_table: Array | None = None

    # The rest is set by adapters.
    # Subtracted from each row of scores after the bias. See `Outputs.offset`.
    row_offset: Array | None = None
    # In place of the batch. The band then counts from each document's corner.
    spans: Spans | None = None
    # What the config's program reads, by name.
    score_inputs: dict[str, Array] | None = None
    # With the config's pieces: the keys before these are hidden.
    first_keys: Array | None = None

    def without_score_mod(self) -> "Operands":
        return self._replace(example_index=None, head_index=None, captures=None, capture_index=None)

    @property
    def needs_offset(self) -> bool:
        """Whether the outputs have one."""
        return self.bias is not None or self.example_index is not None

    @property
    def sizes(self) -> Sizes:
        *_, b, t, n, d = (1, *self.query.shape)
        s, k, e = self.value.shape[-3:]
        pages = 1 if self.page_table is None else self.page_table.shape[-1]
        return Sizes(b, t, pages * s, n, k, d, e)


class Outputs(NamedTuple):
    out: Array
    # The logsumexp is lse + offset. In one float a large bias such as -1e9 would swallow the small
    # part, from which the backward pass recovers the probabilities.
    lse: Array
    offset: Array | None = None
    # With a dropout seed: how the forward pass was split among devices. No backend sees it.
    draw_size: Array | None = None


class Cotangents(NamedTuple):
    out: Array
    lse: Array | None = None


class Gradients(NamedTuple):
    query: Array
    key: Array
    value: Array
    bias: Array | None = None
    # For `Config.capture_grads`, by position.
    captures: dict[int, Array] | None = None


class Backend(NamedTuple):
    forward: Callable[[Config, Operands], Outputs]
    backward: Callable[[Config, Operands, Outputs, Cotangents], Gradients]


# The axes of each array, in the letters of `Sizes`. A capital may also have size 1 and broadcast.
# "g" counts seeds, each of which serves an equal part of the batch. Fields that are not listed
# are left as they are.
_AXES: dict[type, dict[str, str]] = {
    Operands: {
        "query": "btnd",
        "key": "bskd",
        "value": "bske",
        **dict.fromkeys(("bias", "mask", "dropout_mask", "score_inputs"), "BNTS"),
        **dict.fromkeys(
            ("q_lengths", "kv_lengths", "first_keys", "example_index", "capture_index"), "b"
        ),
        "q_segments": "bt",
        "kv_segments": "bs",
        "dropout_seed": "g.",
        "head_index": "Bn",
        "page_table": "b.",
        "row_offset": "BNT",
    },
    Outputs: {"out": "btne", "lse": "bnt", "offset": "bnt", "draw_size": "bn"},
    Cotangents: {"out": "btne", "lse": "bnt"},
    Gradients: {"query": "btnd", "key": "bskd", "value": "bske", "bias": "BNTS"},
}
_POOL_AXES = {"key": "B..kd", "value": "B..ke"}

Arrays = TypeVar("Arrays", Operands, Outputs, Cotangents, Gradients)


def map_arrays(function: Callable[..., Any], arrays: Arrays, *others: Any) -> Arrays:
    """Applies `function(array, axes, *matching fields of others)` to each array present."""

    def apply(field: Any, axes: str, *matching: Any) -> Any:
        if field is None or not axes:
            return field
        if isinstance(field, dict):
            return {name: function(array, axes) for name, array in field.items()}
        return function(field, axes, *matching)

    is_paged = isinstance(arrays, Operands) and arrays.page_table is not None
    axes = _AXES[type(arrays)] | (_POOL_AXES if is_paged else {})
    fields = zip(arrays, (axes.get(name, "") for name in arrays._fields), *others, strict=True)
    return type(arrays)(*(apply(*field) for field in fields))


def differentiated(config: Config, operands: Operands) -> Gradients:
    """The operands that get a gradient."""
    bias = operands.bias if config.bias_grad else None
    captures = {i: x for i, x in enumerate(operands.captures or ()) if i in config.capture_grads}
    return Gradients(operands.query, operands.key, operands.value, bias, captures or None)


def with_primals(operands: Operands, primals: Gradients) -> Operands:
    """The inverse of `differentiated`."""
    given = {name: x for name, x in primals._asdict().items() if x is not None}
    if primals.captures is not None and operands.captures is not None:
        given["captures"] = tuple(primals.captures.get(*x) for x in enumerate(operands.captures))
    return operands._replace(**given)


def stats_dtype(operands: Operands) -> jnp.dtype:
    """The dtype of scores, sums and the logsumexp."""
    return jnp.dtype(jnp.float64 if operands.query.dtype == jnp.float64 else jnp.float32)


def blank_outputs(operands: Operands) -> Outputs:
    """The outputs of a problem in which no row sees a key."""
    *batch, t, n, _ = operands.query.shape
    out = jnp.zeros((*batch, t, n, operands.sizes.e), operands.query.dtype)
    lse = jnp.full((*batch, n, t), -jnp.inf, stats_dtype(operands))
    return Outputs(out, lse, jnp.zeros_like(lse) if operands.needs_offset else None)
