"""Functions for `mask_mod`, written and drawn."""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import lax


def _table(*shape, high=2, dtype=np.int32):
    return jnp.asarray(np.random.default_rng(shape).integers(high, size=shape).astype(dtype))


def _in_one_span(b, h, q, kv):
    starts, ends = _table(2, 5, high=200)[b], _table(2, 5, high=200)[b] + 40
    return ((starts <= q) & (q < ends) & (starts <= kv) & (kv < ends)).any()


def _near_in_space(b, h, q, kv):
    points = _table(100, 3, high=8, dtype=np.float32)
    x, y, z = offset = points[q % 100] - points[kv % 100]
    return ((offset**2).sum() < 20.5) & (x + y > z)


def _negated_maxima(b, h, q, kv):
    """ptxas gets these wrong if it sees them."""
    across, down = q % 20 ^ kv % 20, q // 20 - kv // 20
    reach = jnp.maximum(jnp.maximum(-across, down), jnp.where(down > -down, down, -down))
    return (reach <= 2) & (abs(across) <= 9) & (abs(down) <= 9) & (abs(q - kv) <= 99)


def _by_searching(b, h, q, kv):
    ends = jnp.array([30, 64, 129, 131])
    return jnp.searchsorted(ends, q) == jnp.searchsorted(ends, kv)


def _by_branches(b, h, q, kv):
    def far():
        return lax.fori_loop(0, 3, lambda i, x: x * 3 + i + kv, q) % 5 > 1

    near = functools.partial(lax.cond, q > kv, lambda: (q - kv) % 3 == 0, lambda: kv < 9)
    return lax.switch(abs(q - kv) // 40 - h, [near, lambda: _table(90, dtype=bool)[q + kv], far])


def _halvings(b, h, q, kv):
    return lax.while_loop(lambda x: x > 9, lambda x: x // 2, q + kv) % 2 == 0


def behind_no_edge(count):
    """A block-causal mask, with two terms for each edge between blocks."""
    edges = jnp.arange(count) * 2 + 2
    return lambda b, h, q, kv: (
        sum(((q < edges[n]) & (kv >= edges[n])).astype(jnp.int32) for n in range(count)) == 0
    )


def _of_many_kinds(b, h, q, kv):
    """Its terms differ in their side, dtype, shape, and in whether they vary with the head."""
    rows, sizes = _table(50, 3, high=9), _table(50, high=9, dtype=np.float16)
    return (
        sum(
            (rows[(q + n) % 50] == rows[(kv + h) % 50]).sum()
            + jnp.int32(sizes[q // (n + 1) % 50] > sizes[(kv + b + n) % 50])
            + _table(4 + n, high=3)[(q + kv) % 4]
            for n in range(5)
        )
        > 8
    )


# Their arrays are smaller than most calls, so indices also run out of range.
COMPILED = {
    "causal": lambda b, h, q, kv: q >= kv,
    "all": lambda b, h, q, kv: True,
    "keys alone": lambda b, h, q, kv: kv < 70 + 60 * b,
    "queries alone": lambda b, h, q, kv: q % 100 > 70,
    "dilated by head": lambda b, h, q, kv: (q - kv) % (h + 2) == 1,
    "floor division": lambda b, h, q, kv: (kv - q) // 50 % -3 == -1,
    "near a clipped place": lambda b, h, q, kv: abs(jnp.clip(q - kv // 3, 1, 60) - kv % 128) <= 9,
    "neighbours": lambda b, h, q, kv: abs(jnp.clip(q // 16 % 8, 1, 6) - kv // 16 % 8) <= 1,
    "negated maxima": _negated_maxima,
    "by distance": lambda b, h, q, kv: _table(90, dtype=bool)[q - kv],
    "a table": lambda b, h, q, kv: _table(2, 3, 5, 4, dtype=bool)[b, h, q // 40, kv // 64 - 1],
    "large blocks": lambda b, h, q, kv: _table(3, 9, dtype=bool)[q // 96, kv // 48],
    "signs of zero": lambda b, h, q, kv: jnp.float32(kv + 1) / jnp.where(q % 9 > 0, 0.0, -0.0) > 0,
    "chained indices": lambda b, h, q, kv: _table(2, 70, 80, dtype=np.int8)[b][q][kv] > 0,
    "filled": lambda b, h, q, kv: _table(90).at[q - kv].get(mode="fill", fill_value=1) == 1,
    "take": lambda b, h, q, kv: jnp.isnan(jnp.take(_table(90, dtype=np.float16), q + kv)),
    "clipped": lambda b, h, q, kv: jnp.take(_table(90), kv - q, mode="clip") == 0,
    "chosen blocks": lambda b, h, q, kv: (_table(4, 9, 3, high=6)[h, q // 32] == kv // 64).any(),
    "spans": _in_one_span,
    "points": _near_in_space,
    "a search on each side": _by_searching,
    "branches and a loop": _by_branches,
    "many terms": lambda *place: behind_no_edge(40)(*place),
    "terms of many kinds": _of_many_kinds,
}

# By the operation that keeps each from being compiled.
NOT_COMPILED = {
    "while": _halvings,
    "cumsum": lambda b, h, q, kv: jnp.cumsum(jnp.array([q, -kv]))[1] >= 0,
    "work on an array of shape (40,)": lambda b, h, q, kv: (jnp.arange(40) * 3 == q - kv).any(),
    "rounding to bfloat16": lambda b, h, q, kv: (q + kv).astype(jnp.bfloat16) < 99,
}

_ARITHMETIC = (
    operator.add,
    operator.sub,
    operator.mul,
    # XLA in jax 0.10 crashes as it folds a division by zero.
    lambda x, y: x // (y | 1),
    lambda x, y: x % (y | 1),
    operator.xor,
)
_COMPARISONS = operator.lt, operator.le, operator.eq, operator.ne, operator.ge


def _number(dice, depth):
    """A function of (b, h, q, kv)."""
    if depth == 0:
        place, constant = dice.pick(0, 1, 2, 2, 3, 3, None), dice.pick(-7, 0, 3, 16, 64, 100)
        return lambda *x: jnp.int32(constant) if place is None else x[place]
    first, second = _number(dice, depth - 1), _number(dice, dice.integer(0, depth - 1))
    size = dice.pick(5, 64, 300)
    function = dice.pick(
        *_ARITHMETIC,
        operator.sub,
        jnp.minimum,
        lambda x, _: abs(x) // size,
        lambda x, y: _table(size, high=size)[x] - y,
        lambda x, y: _table(7, size, high=size)[x // 32, y],
    )
    return lambda *x: function(first(*x), second(*x))


def drawn_predicate(dice, depth=2):
    if depth == 0:
        sides, compare = (
            [_number(dice, dice.integer(0, 2)) for _ in range(2)],
            dice.pick(*_COMPARISONS),
        )
        return lambda *x: compare(*(side(*x) for side in sides))
    first, second = (drawn_predicate(dice, dice.integer(0, depth - 1)) for _ in range(2))
    join = dice.pick(operator.and_, operator.or_, operator.xor, lambda x, y: x & ~y)
    # Most of these are noise, so this one adds empty and full tiles.
    reach = dice.pick(0, 70, 200, 1000)
    return lambda b, h, q, kv: (
        (join(first(b, h, q, kv), second(b, h, q, kv)) | (kv < q - reach)) & (kv <= q + reach)
    )
