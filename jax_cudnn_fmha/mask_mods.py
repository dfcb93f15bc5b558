"""Ready-made functions for `mask_mod`. docs/masks.md has a picture of each."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cudnn_fmha._api.arrays import clamped, integer_array
from jax_cudnn_fmha._api.options import static_integers
from jax_cudnn_fmha._core.problem import UNBOUNDED
from jax_cudnn_fmha._core.sharding import replicated

__all__ = [
    "all_of",
    "any_of",
    "bidirectional_spans",
    "chunked",
    "neighbourhood",
    "prefix_lm",
    "shared_prefix",
    "sliding_tile",
]

MaskMod = Callable[[Array, Array, Array, Array], Any]
# The shape of the scores: [..., N, T, S].
Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class _Rule:
    """A mask_mod, with what is known about it."""

    keeps: MaskMod
    # Checks the call's shape, since indexing a short array would not fail.
    check_shape: Callable[[Shape], None] = lambda _: None
    # No key that it keeps lies further from its query than this.
    reach: int = UNBOUNDED

    def __call__(self, batch: Array, head: Array, q_index: Array, kv_index: Array) -> Any:
        return self.keeps(batch, head, q_index, kv_index)


def _by_example(name: str, value: ArrayLike, rank: int) -> Array:
    """Checks an integer array, and gives it one batch dimension in front of `rank` others."""
    array = replicated(integer_array(name, value))
    if array.ndim < rank or array.size == 0:
        shapes = "[T] or [B, T]" if rank else "[] or [B]"
        raise ValueError(f"{name} must have shape {shapes}, and not be empty; got {array.shape}.")
    return array.reshape(-1, *array.shape[array.ndim - rank :])


def _of(array: Array, batch: Array, *index: Array) -> Array:
    """An example's entry. A shared array ignores `batch`, so its block mask is computed once."""
    return array[batch if len(array) > 1 else 0, *index]


def _fits(name: str, array: Array) -> Callable[[Shape], None]:
    def check(shape: Shape) -> None:
        examples, (t, s) = math.prod(shape[:-3]), shape[-2:]
        if len(array) not in (1, examples):
            raise ValueError(f"{name} is for {len(array)} examples, and the call has {examples}.")
        if array.ndim == 2 and array.shape[1] != max(t, s):
            raise ValueError(
                f"{name} is for {array.shape[1]} tokens, and the call has {t} queries and {s} keys."
            )

    return check


def prefix_lm(prefix_lengths: ArrayLike) -> MaskMod:
    """Every query sees the prefix, and after it the keys up to its own. Leave `is_causal` off.

    `prefix_lengths` is a scalar or `[B]`.
    """
    lengths = clamped(_by_example("prefix_lengths", prefix_lengths, 0), UNBOUNDED)

    def keeps(batch: Array, head: Array, q: Array, kv: Array) -> Array:
        return (kv <= q) | (kv < _of(lengths, batch))

    return _Rule(keeps, _fits("prefix_lengths", lengths))


def chunked(chunk_size: int) -> MaskMod:
    """Each token sees its own chunk of so many tokens. Add `is_causal=True` for a decoder."""
    (size,) = static_integers("chunk_size", chunk_size, "an int", least=1, counts=(1,))
    return _Rule(lambda batch, head, q, kv: q // size == kv // size, reach=size - 1)


def shared_prefix(answer_ids: ArrayLike) -> MaskMod:
    """Causal, and each answer sees only the prompt and itself.

    `answer_ids` is `[T]` or `[B, T]`: 0 in the prompt, and each answer's own positive number. A
    token with a negative one sees nothing and is not seen. For several prompts in a row, add
    `segment_ids`.
    """
    ids = _by_example("answer_ids", answer_ids, 1)

    def keeps(batch: Array, head: Array, q: Array, kv: Array) -> Array:
        own, other = _of(ids, batch, q), _of(ids, batch, kv)
        # Each side's terms are computed ahead, so the kernels are left with three comparisons.
        return (kv <= jnp.where(own < 0, -1, q)) & ((other == own) | (other == 0))

    return _Rule(keeps, _fits("answer_ids", ids))


@jax.jit
def _span_ends(ids: Array) -> Array:
    """For each token, the last of its span, or itself."""
    tokens = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    goes_on = (ids > 0) & (ids == jnp.pad(ids[:, 1:], [(0, 0), (0, 1)]))
    return lax.cummin(jnp.where(goes_on, ids.shape[1], tokens), axis=1, reverse=True)


def bidirectional_spans(span_ids: ArrayLike) -> MaskMod:
    """Causal, but each span, such as an image, sees all of itself. Leave `is_causal` off.

    `span_ids` is `[T]` or `[B, T]`. A span is a run of one positive number or of True, so spans
    that do not touch may share a number.
    """
    ends = _span_ends(_by_example("span_ids", span_ids, 1))
    return _Rule(lambda batch, head, q, kv: kv <= _of(ends, batch, q), _fits("span_ids", ends))


def _nearby(name: str, grid: Any, window: Any, tokens_each: int) -> MaskMod:
    sizes = static_integers(name, grid, "1 to 3 ints", least=1, counts=(1, 2, 3))
    form = f"an int, or one for each axis of {name}"
    widths = static_integers("window", window, form, least=1, counts=(1, len(sizes)))
    total = math.prod(sizes) * tokens_each

    def along(axis: int, q: Array, kv: Array) -> Array:
        size, stride = sizes[axis], math.prod(sizes[axis + 1 :]) * tokens_each
        width = min(widths[axis % len(widths)], size)
        first = jnp.clip(q // stride % size - width // 2, 0, size - width)
        # Below `first`, the unsigned difference wraps around. So one comparison checks both ends.
        return (kv // stride % size - first).astype(jnp.uint32) < width

    def keeps(batch: Array, head: Array, q: Array, kv: Array) -> Array:
        return functools.reduce(operator.and_, (along(i, q, kv) for i in range(len(sizes))))

    def check(shape: Shape) -> None:
        if max(shape[-2:]) != total:
            raise ValueError(
                f"{name} {sizes} holds {total} tokens, and the call has {shape[-2]} queries and "
                f"{shape[-1]} keys."
            )

    # At a border, the window lies on one side of its query.
    return _Rule(keeps, check, min(widths[0], sizes[0]) * total // sizes[0] - 1)


def neighbourhood(shape: int | Sequence[int], window: int | Sequence[int]) -> MaskMod:
    """The tokens fill a grid of 1 to 3 dimensions row by row, and each sees the nearest `window`.

    At a border the window moves inwards, so all see equally many. An even one reaches further back.
    """
    return _nearby("shape", shape, window, 1)


def sliding_tile(grid: int | Sequence[int], window: int | Sequence[int], tile_size: int) -> MaskMod:
    """As `neighbourhood`, on a grid of tiles that each hold `tile_size` consecutive tokens.

    `grid` and `window` count tiles. With a multiple of 128 tokens, no hidden score is computed.
    """
    (size,) = static_integers("tile_size", tile_size, "an int", least=1, counts=(1,))
    return _nearby("grid", grid, window, size)


def _joined(name: str, join: Callable[..., Any], empty: bool, mods: Sequence[MaskMod]) -> MaskMod:
    if others := [x for x in mods if not callable(x)]:
        raise TypeError(f"{name} takes mask_mods, each as an argument; got {others[0]!r}.")

    def check(shape: Shape) -> None:
        for mod in mods:
            if isinstance(mod, _Rule):
                mod.check_shape(shape)

    def keeps(*place: Array) -> Any:
        return functools.reduce(join, (x(*place) for x in mods), empty)

    reaches = (x.reach if isinstance(x, _Rule) else UNBOUNDED for x in mods)
    return _Rule(keeps, check, (min if empty else max)(reaches, default=UNBOUNDED))


def all_of(*mask_mods: MaskMod) -> MaskMod:
    """Keeps what all of them keep."""
    return _joined("all_of", operator.and_, True, mask_mods)


def any_of(*mask_mods: MaskMod) -> MaskMod:
    """Keeps what any of them keeps."""
    return _joined("any_of", operator.or_, False, mask_mods)
