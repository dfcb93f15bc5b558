"""One block of the score matrix, some queries against some keys, as a call of the primitives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._context.modifiers import Captures, with_modifiers
from jax_cudnn_fmha._context.tokens import TOKENS, Run, add, placed
from jax_cudnn_fmha._core.dropout import with_dropout_keys
from jax_cudnn_fmha._core.partials import Partial, by_head, by_token, merge
from jax_cudnn_fmha._core.problem import (
    KEY,
    ROW,
    Config,
    Cotangents,
    Dropout,
    Lengths,
    Operands,
    Outputs,
    SegmentIds,
    map_arrays,
    stats_dtype,
)
from jax_cudnn_fmha._core.remainder import unrounded
from jax_cudnn_fmha._core.seeds import derive
from jax_cudnn_fmha._ops import primitives
from jax_cudnn_fmha._ops.sharding.positions import shifted_window

# A result for each run of queries, and for each run of keys. None stands for no work.
Results = tuple[Sequence[Any], Sequence[Any]]


class Shared(NamedTuple):
    """What is the same for every block. Lengths are those of the whole sequence."""

    lengths: Lengths | None
    dropout_seed: Array | None
    scale: Array | None
    captures: Captures


class Returning(NamedTuple):
    """The queries' side of the backward pass, with the results over all keys."""

    query: Array
    # Every array of these two has the tokens before the heads, as a `Run` needs.
    outputs: Outputs
    cotangents: Cotangents

    @staticmethod
    def of(query: Array, outputs: Outputs, cotangents: Cotangents) -> "Returning":
        return Returning(query, *(_turned(x, by_token) for x in (outputs, cotangents)))

    @property
    def arguments(self) -> tuple[Outputs, Cotangents]:
        """The outputs and cotangents in the layout that the backward pass takes."""
        return _turned(self.outputs, by_head), _turned(self.cotangents, by_head)


def _turned(group: Any, of_statistic: Callable[[Array], Array]) -> Any:
    by_axes = {"btne": lambda x: x, "bnt": of_statistic, "bnt.": lambda x: x.swapaxes(-2, -3)}
    return map_arrays(lambda x, axes: by_axes[axes](x), group)


def _in_float32(
    config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> tuple[Config, Operands, Outputs, Cotangents]:
    """The backward pass that `accurate_grad` needs for some of a row's keys.

    Their dS has a large sum, so their dQ holds a large multiple of the keys' mean, which cancels
    only against the other blocks'. No correction could restore what 16 bits round off beside it.
    """
    tokens = operands.query, operands.key, operands.value, cotangents.out
    query, key, value, d_out = jax.tree.map(lambda x: x.astype(jnp.float32), tokens)
    return (
        config.replace(accurate=False, keeps_remainder=False, fine_delta=False, tf32=False),
        operands._replace(query=query, key=key, value=value),
        Outputs(unrounded(outputs), outputs.lse, outputs.offset),
        cotangents._replace(out=d_out),
    )


class Blocks(NamedTuple):
    """Runs and combines the blocks of one pass. A block has a result for its queries and its keys.

    Forward they are a `Partial` and nothing. Backward they are the gradients, and those of the
    scale and the score_mod's arrays go with the queries'. All are float32.
    """

    config: Config
    shared: Shared
    is_backward: bool
    # Whether a run may end in filler, which lengths must then hide.
    has_filler: bool
    # For latents, whose runs of keys have no values.
    value_size: int | None
    # Whether each block holds all the keys of its rows.
    has_all_keys: bool = False
    # Whether each block gets the whole sequence's band, as a window that its rows' place shifts.
    shifts_band: bool = False

    def run(
        self, rows: Run, keys: Run, left: int | None = None, right: int | None = None
    ) -> tuple[Any, Any]:
        """Runs one block. The band's `left` and `right` count from the block's corner."""
        query = rows.arrays.query if self.is_backward else rows.arrays
        corner = {ROW: rows.start, KEY: keys.start}
        config, operands = with_modifiers(
            self.config, self._operands(query, rows, keys), self.shared.captures, corner
        )
        if self.shifts_band:
            shift = jnp.broadcast_to(rows.start - keys.start, query.shape[:TOKENS])
            operands = operands._replace(window=shifted_window(config, operands, shift))
        config = config.replace(left=left, right=right).with_band_within(rows.size, keys.size)
        if not self.is_backward:
            return Partial.of(primitives.forward(config, operands)), None
        config = config.replace(part_of_softmax=True)
        problem: Any = config, operands, *rows.arrays.arguments
        if config.accurate and config.implementation != "cudnn" and not self.has_all_keys:
            problem = _in_float32(*problem)
        gradients = primitives.backward(*problem)
        gradients = jax.tree.map(lambda x: x.astype(stats_dtype(operands)), gradients)
        of_learned = gradients.captures, gradients.scale
        return (gradients.query, of_learned), (gradients.key, gradients.value)

    def _operands(self, query: Array, rows: Run, keys: Run) -> Operands:
        lengths, seed, scale, _ = self.shared
        operands = Operands(query, *keys.arrays)._replace(
            value_size=self.value_size, scale=scale, selection=rows.selection
        )
        if seed is not None:
            seed = derive(seed, rows.start, keys.start)
            operands = with_dropout_keys(operands._replace(dropout=Dropout(seed=seed)))
        if rows.ids is not None and keys.ids is not None:
            ids = SegmentIds(rows.ids[..., 0, 0], keys.ids[..., 0, 0])
            operands = operands._replace(segment_ids=ids)
        if lengths is None and not (self.has_filler or self.shifts_band):
            return operands

        def length(run: Run, whole: Array | None) -> Array:
            stop = run.stop if whole is None else jnp.minimum(run.stop, whole)
            return jnp.broadcast_to(jnp.clip(stop - run.start, 0, run.size), query.shape[:TOKENS])

        own = map(length, (rows, keys), lengths or (None, None))
        return operands._replace(lengths=Lengths(*own))

    def combine(self, first: Any, second: Any) -> Any:
        """Combines two blocks' results for the same queries."""
        return (add if self.is_backward else merge)(first, second)

    def joined(self, first: Results, second: Results) -> Results:
        """Combines the results of two sets of blocks, of which the second may leave out runs."""

        def each(function: Any, ours: Sequence[Any], theirs: Sequence[Any]) -> tuple[Any, ...]:
            pairs = zip(ours, theirs, strict=True)
            return tuple(x if y is None else function(x, y) for x, y in pairs)

        return each(self.combine, first[0], second[0]), each(add, first[1], second[1])

    def only_if(self, condition: Array, result: Any) -> Any:
        """The queries' result if the condition holds, or else the result over no keys."""
        if self.is_backward:
            return jax.tree.map(lambda x: jnp.where(condition, x, 0), result)
        return Partial(*(jnp.where(condition, x, y) for x, y in zip(result, _NOTHING, strict=True)))

    def placed(self, result: Any, first: int, size: int) -> Any:
        """Places some queries' result at `first` among `size` queries. The rest saw no key."""
        if self.is_backward:
            return placed(result[0], first, size), result[1]
        return Partial(
            *jax.tree.map(lambda x, y: placed(x, first, size, y), tuple(result), _NOTHING)
        )


_NOTHING = 0.0, -float("inf"), 0.0
