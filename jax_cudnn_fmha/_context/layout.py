"""Which tokens each device holds, and how they move between the two orders.

In the natural order a device holds one run. In the balanced or zigzag order, device r of n holds
chunks r and 2n - 1 - r of 2n, so that all have the same causal work. One of the two chunks is even
and one odd, and so each exchange below is a permute of the even chunks and one of the odd ones.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._context.tokens import TOKENS, Run, Runs, Tree, either, placed, rotate


class Layout(NamedTuple):
    """Where the devices' runs of queries, or of keys, lie in the whole sequence."""

    axis_name: Any
    # The tokens of one device. If they are odd in number, each odd chunk ends in filler.
    shard: int
    is_balanced: bool

    @property
    def devices(self) -> int:
        return lax.axis_size(self.axis_name)

    @property
    def rank(self) -> Array:
        return lax.axis_index(self.axis_name)

    @property
    def run_size(self) -> int:
        return -(-self.shard // 2) if self.is_balanced else self.shard

    def _spans(self, rank: Array) -> list[tuple[Array, Array]]:
        """The `start` and `stop` of each of that device's runs."""
        if not self.is_balanced:
            return [(rank * self.shard, (rank + 1) * self.shard)]
        return [
            (chunk // 2 * self.shard + chunk % 2 * self.run_size, (chunk // 2 + 1) * self.shard)
            for chunk in (rank, 2 * self.devices - 1 - rank)
        ]

    def runs(self, parts: Sequence[tuple[Any, Array | None]], rank: Array) -> Runs:
        """That device's runs, from the arrays and ids of each."""
        return tuple(Run(*x, *span) for x, span in zip(parts, self._spans(rank), strict=True))

    def parts(self, tokens: Tree, exchanges: bool = False) -> Sequence[Tree]:
        """Cuts a device's tokens into its runs'. With `exchanges`, they come in natural order."""
        size = self.run_size
        parts = [placed(tokens, -i * size, size) for i in range(1 + self.is_balanced)]
        if exchanges:
            return self._swapped([self._dealt(x, half) for half, x in enumerate(parts)])
        return parts

    def joined(self, parts: Sequence[Tree], exchanges: bool = False) -> Tree:
        """The inverse of `parts`."""
        if exchanges:
            parts = [self._dealt(x, half, back=True) for half, x in enumerate(self._swapped(parts))]
        return placed(jax.tree.map(lambda *xs: jnp.concatenate(xs, TOKENS), *parts), 0, self.shard)

    def shifted(self, parts: Sequence[Tree], steps: int) -> Sequence[Tree]:
        """Hands each run's tree to the run so many further on in the sequence, round its end."""
        if not self.is_balanced:
            return [rotate(parts[0], self.axis_name, steps)]
        chunks, moved = 2 * self.devices, []
        for half, part in enumerate(self._swapped(parts)):
            pairs = [(c, (c + steps) % chunks) for c in range(half, chunks, 2)]
            routes = [(self._holder(source), self._holder(target)) for source, target in pairs]
            moved.append(lax.ppermute(part, self.axis_name, routes))
        return self._swapped(moved[::-1] if steps % 2 else moved)

    def in_sequence(self, array: Array, axis: int = TOKENS) -> Array:
        """Puts all devices' tokens, joined along an axis, in the sequence's order."""
        if not self.is_balanced:
            return array
        chunks = jnp.split(array, 2 * self.devices, axis)
        return jnp.concatenate([*chunks[::2], *chunks[::-2]], axis)

    def gathered(self, array: Array, axis: int = TOKENS) -> Array:
        """All devices' tokens, in the sequence's order."""
        whole = lax.all_gather(array, self.axis_name, axis=array.ndim + axis, tiled=True)
        return self.in_sequence(whole, axis)

    def by_device(self, array: Array) -> Array:
        """The inverse of `in_sequence`."""
        if not self.is_balanced:
            return array
        chunks = jnp.split(array, 2 * self.devices, TOKENS)
        return jnp.concatenate(
            [x for rank in range(self.devices) for x in (chunks[rank], chunks[-1 - rank])], TOKENS
        )

    def _holder(self, chunk: int) -> int:
        return min(chunk, 2 * self.devices - 1 - chunk)

    def _swapped(self, pair: Sequence[Tree]) -> Sequence[Tree]:
        """Turns a device's early and late chunk into its even and odd one, and back."""
        return either(self.rank % 2 == 0, [*pair], [*pair][::-1])

    def _dealt(self, tree: Tree, half: int, back: bool = False) -> Tree:
        """Sends the even or odd chunks from the natural order to the balanced one, or back."""
        routes = [(c // 2, self._holder(c)) for c in range(half, 2 * self.devices, 2)]
        return lax.ppermute(tree, self.axis_name, [x[::-1] for x in routes] if back else routes)
