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

# A run-time bound that leaves its side open. Positions can be added to it within int32.
UNBOUNDED = 2**30


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    """Everything about a call that is fixed at trace time."""

    scale: float
    # The row at position p sees keys p - left to p + right. None leaves that side open.
    left: int | None = None
    right: int | None = None
    bottom_right: bool = False
    dropout_rate: float = 0.0
    # False when the mask is known to have no structure.
    examine_mask: bool = True
    deterministic: bool = False
    bias_grad: bool = False
    implementation: Implementation = None

    def replace(self, **changes: Any) -> "Config":
        return dataclasses.replace(self, **changes)

    def for_forward(self) -> "Config":
        """Without the options of the backward pass, so that equal forward passes are the same.

        To draw the same dropout mask, both passes must cut the problem up alike.
        """
        return self.replace(
            deterministic=self.deterministic and self.dropout_rate > 0, bias_grad=False
        )


class Sizes(NamedTuple):
    """The extent of each axis, under the letter that `AXES` uses for it."""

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

    # The rest is set by adapters.
    # Subtracted from each row of scores after the bias. See `Outputs.offset`.
    row_offset: Array | None = None
    # (left, right), in place of the config's.
    bounds: Array | None = None
    # In place of the batch. The band then counts from each document's corner.
    spans: Spans | None = None

    @property
    def sizes(self) -> Sizes:
        *_, b, t, n, d = (1, *self.query.shape)
        s, k, e = self.value.shape[-3:]
        return Sizes(b, t, s, n, k, d, e)


class Outputs(NamedTuple):
    out: Array
    # The logsumexp is lse + offset. In one float a large bias such as -1e9 would swallow the small
    # part, from which the backward pass recovers the probabilities. None without a bias.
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


class Backend(NamedTuple):
    forward: Callable[[Config, Operands], Outputs]
    backward: Callable[[Config, Operands, Outputs, Cotangents], Gradients]


# The axes of each array, in the letters of `Sizes`. A capital may also have size 1 and broadcast.
# "g" counts seeds, each of which serves an equal part of the batch. "" is left as it is.
AXES: dict[type, tuple[str, ...]] = {
    Operands: (
        "btnd",
        "bskd",
        "bske",
        "BNTS",
        "BNTS",
        "b",
        "b",
        "bt",
        "bs",
        "BNTS",
        "g.",
        "BNT",
        "",
        "",
    ),
    Outputs: ("btne", "bnt", "bnt", "bn"),
    Cotangents: ("btne", "bnt"),
    Gradients: ("btnd", "bskd", "bske", "BNTS"),
}

Arrays = TypeVar("Arrays", Operands, Outputs, Cotangents, Gradients)


def map_arrays(function: Callable[..., Any], arrays: Arrays, *others: Any) -> Arrays:
    """Applies `function(array, axes, *matching fields of others)` to each array present."""
    fields = zip(arrays, AXES[type(arrays)], *others, strict=True)
    mapped: list[Any] = [
        field[0] if field[0] is None or not field[1] else function(*field) for field in fields
    ]
    return type(arrays)(*mapped)


def differentiated(config: Config, operands: Operands) -> Gradients:
    """The operands that get a gradient."""
    bias = operands.bias if config.bias_grad else None
    return Gradients(operands.query, operands.key, operands.value, bias)


def stats_dtype(operands: Operands) -> jnp.dtype:
    """The dtype of scores, sums and the logsumexp."""
    return jnp.dtype(jnp.float64 if operands.query.dtype == jnp.float64 else jnp.float32)


def blank_outputs(operands: Operands) -> Outputs:
    """The outputs of a problem in which no row sees a key."""
    *batch, t, n, _ = operands.query.shape
    out = jnp.zeros((*batch, t, n, operands.sizes.e), operands.query.dtype)
    lse = jnp.full((*batch, n, t), -jnp.inf, stats_dtype(operands))
    return Outputs(out, lse, None if operands.bias is None else jnp.zeros_like(lse))
