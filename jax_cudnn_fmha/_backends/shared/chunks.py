"""The adapter that gives ragged queries to a backend which takes only a batch of equal chunks."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.shared.rewriting import replacing
from jax_cudnn_fmha._core import problem
from jax_cudnn_fmha._core.kv_cache import by_sequence
from jax_cudnn_fmha._core.offers import Call, Offer
from jax_cudnn_fmha._core.problem import (
    UNBOUNDED,
    Backend,
    Config,
    Lengths,
    Operands,
    Outputs,
    Paging,
)
from jax_cudnn_fmha._core.visibility import band_edges, indices, lengths

_REASON = "each sequence's queries are cut into chunks, and a single token is padded to one"
_CHUNK = 32


class Chunks(NamedTuple):
    config: Config
    operands: Operands
    # Each chunked query's example, [chunks, 1], and its row there, [chunks, size]. The row of
    # padding lies past the end.
    examples: Array
    tokens: Array


def _chunks_of(config: Config, operands: Operands) -> Chunks:
    flat, (b, t, *_) = by_sequence(operands), operands.sizes
    assert flat.paging and flat.query_starts is not None
    per_example = len(flat.query_starts) // b
    size, (q_lengths, kv_lengths) = min(_CHUNK, t), lengths(flat)
    if operands.selection:
        # Rows that choose their own keys share no work, so long chunks would only add padding.
        size = min(size, max(t // per_example, 1))
    counts = -(-q_lengths // size)
    ends, chunk = jnp.cumsum(counts), indices(b * min(t // size + per_example, t))
    sequence = jnp.minimum(jnp.searchsorted(ends, chunk, side="right"), len(ends) - 1)
    done = (chunk - (ends - counts)[sequence]) * size
    rows = jnp.clip(q_lengths[sequence] - done, 0, size)
    # Each chunk's first position. A causal chunk's keys end with its last row.
    is_causal = config.right == 0 or t == 1
    origin = (kv_lengths - q_lengths)[sequence] + done
    keys = jnp.maximum(origin + rows, 0) if is_causal else kv_lengths[sequence]
    first, example = flat.query_starts[sequence] + done, sequence // per_example
    tokens = jnp.where(indices(size)[None] < rows[:, None], first[:, None] + indices(size)[None], t)
    chunked = operands._replace(
        query=operands.query.at[example[:, None], tokens].get(mode="clip"),
        paging=Paging(flat.paging.table[sequence]),
        lengths=Lengths(rows, jnp.where(rows > 0, keys, 0)),
    )
    if operands.window is not None and len(operands.window) > 1:
        chunked = chunked._replace(window=operands.window[example])
    if config.bottom_right and not is_causal:
        # Later rows of the sequence follow the chunk, so a run-time window places its band.
        low, high = (x - (keys - rows) for x in band_edges(config, chunked))
        window = jnp.stack([-low - origin, high + origin], axis=1)
        config, chunked = config.unbanded(), chunked._replace(window=jnp.minimum(window, UNBOUNDED))
    if selection := operands.selection:
        entries = selection.indices.at[example[:, None], tokens].get(mode="clip")
        chunked = chunked._replace(selection=selection._replace(indices=entries))
    if operands.scale is not None:
        chunked = chunked._replace(scale=operands.scale[example])
    by_example = jax.tree.map(lambda x: x[example] if len(x) > 1 else x, operands.kv_scales)
    chunked = chunked._replace(kv_scales=by_example)
    for name in "score_mod", "mask_mod":
        if inputs := getattr(operands, name):
            # A modifier over ragged queries finds its token as the sum of these two indices.
            inputs = inputs._replace(batch_index=first, capture_index=inputs.capture_index[example])
            chunked = chunked._replace(**{name: inputs})
    return Chunks(config, chunked, example[:, None], tokens)


@replacing("forward")
def ragged_as_chunks(inner: Backend, config: Config, operands: Operands) -> Outputs:
    config, chunked, examples, tokens = _chunks_of(config, operands)
    parts, blank = inner.forward(config, chunked), problem.blank_outputs(operands)
    lse, offset = jax.tree.map(
        lambda whole, part: whole.at[examples, :, tokens].set(part.swapaxes(1, 2), mode="drop"),
        blank[1:3],
        parts[1:3],
    )
    return Outputs(blank.out.at[examples, tokens].set(parts.out, mode="drop"), lse, offset)


def offer_in_chunks(offer_for: Callable[[Call], Offer], call: Call) -> Offer:
    """Extends the `offer` of a backend that knows no ragged queries to calls that have them."""
    if call.operands.query_starts is None:
        return offer_for(call)
    config, operands, *_ = _chunks_of(call.config, call.operands)
    offer = offer_for(call._replace(config=config, operands=operands))
    return offer.wrapped(ragged_as_chunks, _REASON)._replace(drawback=_REASON)
