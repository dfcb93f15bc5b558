"""The schedule of kernels/sparse/runs.cuh, which is built on the device.

A section is one chunk of queries with one set of packed heads, and they go in the order [B, N /
packed heads, chunks]. A run is a range of a section's rows that all chose one block. Runs have a
greatest length, so the work stays even however many queries choose the same block.
"""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.schedule import tables
from jax_cudnn_fmha._backends.flash.schedule.order import Schedule, after_reset, band_of
from jax_cudnn_fmha._backends.flash.specs import SparseKernel
from jax_cudnn_fmha._core import token_lists
from jax_cudnn_fmha._core.problem import Operands
from jax_cudnn_fmha._core.visibility import indices, unpadded_keys
from jax_cudnn_fmha._runtime.launches import Launch, Pointer, pointers

# The tiles of queries in the longest run. A key-stationary task ends by adding dK and dV to their
# sums, which costs about three steps. The other kernels only load a block again.
_LONGEST_BY_KEYS, _LONGEST = 64, 8
# Short of that, runs are cut so that each SM gets about so many.
_RUNS_PER_SM = 4
# As in kernels/sparse/runs.cuh: the ids of padding among the queries and the keys, and that of a
# block whose keys differ.
_NO_QUERY, _NO_KEY, _MIXED = -1, -2, -3
_RUN_WORDS = 14


def _ranks(ordered: Array, values: Array, side: str) -> Array:
    """Where the values belong in each of the ascending rows of a matrix."""
    search = functools.partial(jnp.searchsorted, side=side, method="scan_unrolled")
    return jax.vmap(search, (0, None))(ordered, values).astype(jnp.int32)


def _ids(operands: Operands, tile_keys: int) -> dict[str, Array]:
    """The keys' ids are padded, so that a tile can be read wherever it starts."""
    if operands.segment_ids is None:
        return {}
    query_ids, key_ids = tables.ids_in_32_bits(*operands.segment_ids)
    key_ids = jnp.where(unpadded_keys(operands), key_ids, _NO_KEY)
    keys = token_lists.block_count(operands) * token_lists.selection_of(operands).block_size
    edges = [(0, 0), (0, keys + tile_keys - operands.sizes.s)]
    return {
        "query_ids": jnp.maximum(query_ids, _NO_QUERY),
        "key_ids": jnp.pad(key_ids, edges, constant_values=_NO_KEY),
    }


def _block_ids(key_ids: Array, blocks: int, size: int) -> Array:
    ids = key_ids[:, : blocks * size].reshape(-1, blocks, size)
    return jnp.where((ids == ids[..., :1]).all(axis=-1), ids[..., 0], _MIXED)


class Runs(NamedTuple):
    """The runs of one kernel, in rounds of equally many sections. A round is one launch."""

    kernel: SparseKernel
    lists: Array
    round_sections: int

    @classmethod
    def of(cls, kernel: SparseKernel, most_entries: float = math.inf) -> Self:
        """A round has no more entries of the lists than given, unless it has one section."""
        lists = token_lists.selection_of(kernel.operands).lists
        lists = token_lists.token_lists(kernel.operands) if lists is None else lists
        sections = cls(kernel, lists, 1).sections
        rounds = math.ceil(sections / max(min(most_entries / lists.shape[-1], sections) // 1, 1))
        return cls(kernel, lists, math.ceil(sections / rounds))

    @property
    def units(self) -> int:
        """The sets of packed heads in a batch entry."""
        return self.kernel.sizes.n // self.kernel.spec.packed_heads

    @property
    def chunks(self) -> int:
        return self.lists.shape[2]

    @property
    def chunk_tokens(self) -> int:
        return self.lists.shape[3] // self.kernel.spec.chosen

    @property
    def sections(self) -> int:
        return self.kernel.sizes.b * self.units * self.chunks

    @property
    def rounds(self) -> int:
        return math.ceil(self.sections / self.round_sections)

    @property
    def round_rows(self) -> int:
        return self.round_sections * self.lists.shape[3] * self.kernel.spec.packed_heads

    @property
    def pieces(self) -> int:
        """The pieces of work in each run."""
        spec, keys = self.kernel.spec, self.kernel.tile_tokens[1]
        return math.ceil(spec.block_size / keys) if spec.is_key_stationary else 1

    @property
    def longest(self) -> int:
        """The most rows of a run."""
        tile, sms = self.kernel.tile_tokens[0], self.kernel.gpu.sms
        most = _LONGEST_BY_KEYS if self.kernel.spec.is_key_stationary else _LONGEST
        return tile * min(
            math.ceil(self.round_rows * self.pieces / tile / sms / _RUNS_PER_SM), most
        )

    @property
    def most_runs(self) -> int:
        """In a round. Only the last run of each block is short."""
        blocks = min(token_lists.block_count(self.kernel.operands), self.lists.shape[3])
        return self.round_sections * blocks + self.round_rows // self.longest

    def _list_of(self, section: Array) -> Array:
        unit, chunk = jnp.divmod(section, self.chunks)
        return unit // (self.units // self.lists.shape[1]) * self.chunks + chunk

    def _rows_by_block(self) -> tuple[Array, Array]:
        """Where each block's rows start and end in its section: [rounds, sections * blocks]."""
        blocks = jnp.arange(token_lists.block_count(self.kernel.operands) + 1, dtype=jnp.uint32)
        lists = self.lists.reshape(-1, self.lists.shape[3])
        starts = _ranks(lists, blocks << token_lists.place_bits(lists), "left")
        sections = indices(self.rounds * self.round_sections)
        starts = jnp.take(starts, self._list_of(sections), axis=0, fill_value=0)
        starts *= self.kernel.spec.packed_heads
        return starts[:, :-1].reshape(self.rounds, -1), starts[:, 1:].reshape(self.rounds, -1)

    def _cut(self) -> tuple[Array, Array, Array]:
        """Each run's place in `_rows_by_block`, its first row and its end: [rounds, most runs]."""
        starts, ends = self._rows_by_block()
        counts = (ends - starts + self.longest - 1) // self.longest
        totals, runs = counts.cumsum(axis=1), indices(self.most_runs)
        places = jnp.minimum(_ranks(totals, runs, "right"), totals.shape[1] - 1)
        start, end, earlier = (
            jnp.take_along_axis(x, places, axis=1, mode="clip")
            for x in (starts, ends, totals - counts)
        )
        first = jnp.minimum(start + (runs[None] - earlier) * self.longest, end)
        return places, first, jnp.minimum(first + self.longest, end)

    def arrays(self) -> dict[str, Array]:
        """The buffers of a RunSchedule. "runs" has the members of each Run."""
        (_, config, operands, spec, _), (b, _, _, n, k, *_) = self.kernel, self.kernel.sizes
        blocks, ids = token_lists.block_count(operands), _ids(operands, self.kernel.tile_tokens[1])
        places, first_row, end_row = self._cut()
        in_round, block = jnp.divmod(places, blocks)
        section = indices(self.rounds)[:, None] * self.round_sections + in_round
        batch, head = jnp.divmod(section // self.chunks * spec.packed_heads, n)
        band = tables.bands(config, operands, b)
        rows, columns, low, high = (jnp.take(x[:, 0], batch, mode="clip") for x in band)
        first_key = block * spec.block_size
        block_id = _block_ids(ids["key_ids"], blocks, spec.block_size)[batch, block] if ids else 0
        members = (
            *(rows, jnp.minimum(columns, first_key + spec.block_size), low, high),
            *(batch, head // (n // k), first_key, block_id),
            *(self._list_of(section), section % self.chunks * self.chunk_tokens, head),
            *(first_row, end_row, in_round * self.lists.shape[3]),
        )
        runs = jnp.stack(jnp.broadcast_arrays(*members), axis=-1, dtype=jnp.int32)
        return {"runs": runs, "lists": self.lists, **ids}

    def _dense(self) -> Schedule:
        """Of the dense schedule's members, the sparse kernels read only the counter."""
        band = band_of(self.kernel.config, self.kernel.sizes)
        return Schedule(band, self.kernel.tiling.tile, 1, 1)

    def arguments(self, arrays: dict[str, Array], round_index: int = 0) -> dict[str, Any]:
        """The members of a RunSchedule."""
        return self._dense().arguments({}) | {
            "runs": Pointer("runs", 4 * _RUN_WORDS * self.most_runs * round_index),
            **pointers(arrays, "lists", "query_ids", "key_ids"),
            "pieces_in_all": self.most_runs * self.pieces,
            "list_length": self.lists.shape[3],
            "place_mask": 2 ** token_lists.place_bits(self.lists) - 1,
            "query_heads": self.kernel.sizes.n,
            "queries": self.kernel.sizes.t,
            "keys": arrays["key_ids"].shape[1] if "key_ids" in arrays else 0,
        }

    def launches(self, kernel: Launch) -> list[Launch]:
        return after_reset(kernel, self.most_runs * self.pieces)
