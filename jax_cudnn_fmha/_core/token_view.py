"""Where a kernel finds the tokens of Q, K, V or a result. Only this knows the order of the axes."""

from typing import NamedTuple, Self

import jax


class TokenView(NamedTuple):
    """Rows of `size` neighbouring entries in a buffer. In a pool, the batch counts the pages."""

    buffer: str
    itemsize: int
    batch: int
    tokens: int
    heads: int
    size: int
    # These count entries.
    batch_stride: int
    token_stride: int
    head_stride: int
    offset: int = 0

    @classmethod
    def of(cls, buffer: str, array: jax.Array | jax.ShapeDtypeStruct) -> Self:
        """The view of a whole array [batch, tokens, heads, size]."""
        b, t, n, d = array.shape
        return cls(buffer, array.dtype.itemsize, b, t, n, d, t * n * d, n * d, d)

    def columns(self, first: int, count: int) -> Self:
        """The same rows with up to `count` entries from `first` on."""
        return self._replace(offset=self.offset + first, size=min(count, self.size - first))
