"""The group of operands for keys that each query chooses."""

import dataclasses
from typing import Any, Self

import jax
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """Entry e names the keys from `e * block_size` up to the next block.

    Query head h follows group `h // (N // G)`.
    """

    # int32 [..., T, G, count]. An entry is -1, or else names a block that starts before the last
    # key. A query's entries may repeat, and count once: _core/repeats.py removes the later ones.
    indices: Array
    block_size: int = dataclasses.field(metadata={"static": True})
    # The same choice, sorted by block. _core/token_lists.py describes it. It holds only for all of
    # the queries and keys, and is None where that is not so or where no kernel would read it.
    lists: Array | None = None

    def _replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def axes(self) -> dict[str, str]:
        return {"indices": "btj.", "lists": "bj.."}

    @property
    def groups(self) -> int:
        return self.indices.shape[-2]

    @property
    def count(self) -> int:
        return self.indices.shape[-1]
