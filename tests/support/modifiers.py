"""Score modifiers for the tests: one for each operation, and drawn ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.settings import lenient

SLOPES = jnp.float32([0.5, 0.02, -0.01, 0.11, 0.3, 0.004, 0.07, 0.2])
LIMITS = jnp.int32([40, 7, 130, 0])

# Each takes the score and the signed distance, and stays finite, as does its derivative.
OPERATIONS = {
    "arithmetic": lambda s, d: (3 - s) * 0.7 / 2 + 5 / (s * s + 2) - (-s) ** 3 / 90,
    "min, max, clip, abs": lambda s, d: jnp.clip(s, -1, 2) + jnp.minimum(abs(s), 0.01 * abs(d)),
    "tanh, sigmoid": lambda s, d: 3 * jnp.tanh(s / 2) + jax.nn.sigmoid(s + d / 50),
    "exp, log": lambda s, d: jnp.exp(s / 4) + jnp.log(s * s + 1) - jnp.log1p(abs(d) / 9.0),
    "roots": lambda s, d: jnp.sqrt(s * s + 1) + jax.lax.rsqrt(abs(d) + 1.0),
    "powers": lambda s, d: (s * s + 1) ** 0.3 + 1.3**s + s**2.0 / 9 + (abs(s) + 1) ** -2,
    "comparisons": lambda s, d: s + (d < 3) - 2 * (d >= 70) + (d == 1) * s - (d != -2) + (s > 0.3),
    "logic": lambda s, d: jnp.where((d > -9) & ~(d > 60) | (d < -90) ^ (s <= 0), s, s / 2 - 1),
    "integer division": lambda s, d: (
        s + (d // 7 % 3) - jax.lax.div(d, -5) % 2 + (d * 7919 % 101) / 50
    ),
    "large integers": lambda s, d: s + jnp.maximum(abs(d * 5000011), 2**25 + 1) // 3 % 5 / 2,
    "float remainder": lambda s, d: s + (d * 0.75) % 2.5 + jnp.floor(d / 64) - jnp.ceil(d / 128),
    "casts": lambda s, d: s + (d * 0.125).astype(jnp.int32) % 3 + (d % 4).astype(bool) * 1.5,
    "custom derivatives": lambda s, d: (
        jax.nn.relu(s) + jax.nn.softplus(-s) + jax.lax.stop_gradient(s)
    ),
    "no index": lambda s, d: 2 - jnp.tanh(s) + jnp.where(s > 0, 0.5, s),
    "index only in the derivative": lambda s, d: s * s / 4 + d % 3 * (s - jax.lax.stop_gradient(s)),
    "no score": lambda s, d: -0.05 * abs(d),
    # cuDNN must not take these for its own masks, whose tiles it skips.
    "a finite causal fill": lambda s, d: jnp.where(d <= 0, s, -1.0),
    "a finite window fill": lambda s, d: jnp.where(d > -20, s, 0.0),
}


def of_distance(name):
    return lenient()(lambda score, b, h, q, kv: OPERATIONS[name](score, kv - q))


@lenient()
def all_indices(score, b, h, q, kv):
    return score * (1 + b / 4) - SLOPES[h] * abs(q - kv) / 4 + (kv < LIMITS[b]) + (q % 5 == kv % 3)


def with_branches(w, s, b, h, q, kv):
    """Each branch, or its derivative, is NaN somewhere that it is not taken."""
    distance = jnp.float32(q - kv)
    root = jax.lax.cond(s > 0, lambda: s * jnp.sqrt(s) * w[h], lambda: s * jnp.log(1 - s) / 2)
    options = [
        lambda: jnp.log(-distance) * w[(q + kv) % 20] / 4,
        lambda: jax.lax.fori_loop(0, 2, lambda i, x: jnp.tanh(x * w[6 + i]), s),
        lambda: jnp.sqrt(distance * w[9] ** 2) / 8,
    ]
    return root / 2 + jax.lax.switch(jnp.sign(q - kv) + 1, options)


def _filled(w, *index):
    return w.at[index].get(mode="fill", fill_value=0.5)


# The shape of a learned array, and a modifier that takes it first. There is one for each way in
# which flash sums a gradient. They serve up to 4 examples, 6 heads and 700 tokens.
_LEARNED = {
    "slopes": ((6,), lambda w, s, b, h, q, kv: s - w[h] / 256 * abs(q - kv)),
    "a temperature": ((4, 6), lambda w, s, b, h, q, kv: jax.nn.softplus(s * w[b, h])),
    "a gate by key": ((4, 700), lambda w, s, b, h, q, kv: s * jax.nn.sigmoid(w[b, kv])),
    "a gate by query": ((6, 700), lambda w, s, b, h, q, kv: s * jnp.tanh(w[h, q])),
    "a vector by token": ((700, 2), lambda w, s, b, h, q, kv: s + (w[q] * w[kv]).sum(-1) / 2),
    "a table by distance": ((40, 6), lambda w, s, b, h, q, kv: s + w[(q + b - kv) // 3 % 40, h]),
    "a factor by distance": (
        (99,),
        lambda w, s, b, h, q, kv: s * jnp.tanh(w[jnp.clip(kv - q + 50, 0, 98)]),
    ),
    "a table by both": ((6, 13, 7), lambda w, s, b, h, q, kv: s + w[h, q % 13, (kv + q) % 7]),
    "indices out of range": ((16,), lambda w, s, b, h, q, kv: s + _filled(w, q * kv % 23 - 3)),
}
LEARNED = {
    name: {
        "learned": np.random.default_rng(0).standard_normal(shape, np.float32),
        "score_mod": lambda w, f=function: lenient()(functools.partial(f, w)),
    }
    for name, (shape, function) in _LEARNED.items()
}


def drawn(seed, depth=3):
    """A random expression whose value and derivative stay moderate."""
    generator = np.random.default_rng(seed)

    def pick(*choices):
        return choices[generator.integers(len(choices))]

    def integer(depth):
        if depth == 0:
            return pick(*[f"x[{i}]" for i in (1, 2, 3, 3, 4, 4)], "LIMITS[x[1]]", "(x[4] - x[3])")
        a, b, c = integer(depth - 1), integer(generator.integers(depth)), generator.integers(2, 40)
        forms = f"({a} + {b})", f"({a} - {b})", f"({c} - {a})", f"({a} * {c} % 97)", f"({a} // {c})"
        return pick(*forms, f"({a} % {c})", f"abs({a})", f"jnp.maximum({a}, {b})")

    def boolean(depth):
        if depth == 0:
            return f"({integer(1)} {pick('<', '<=', '>', '>=', '==', '!=')} {integer(1)})"
        a, b = boolean(depth - 1), boolean(0)
        return pick(a, f"~{a}", f"({a} & {b})", f"({a} | {b})", f"({a} ^ {b})")

    def real(depth):
        if depth == 0:
            return pick("x[0]", "x[0]", "x[0]", "SLOPES[x[2]]", f"({integer(2)} % 7 / 4)")
        a, b, c = real(depth - 1), real(generator.integers(depth)), generator.uniform(0.5, 2)
        return pick(
            f"({a} + {b})",
            f"({c} - {a})",
            f"({a} * jnp.tanh({b}))",
            f"({a} / (1 + {b} ** 2))",
            f"jnp.where({boolean(1)}, {a}, {b})",
            f"jnp.where({boolean(1)}, {c}, {a})",
            f"jnp.{pick('minimum', 'maximum')}({a}, {b} + {c})",
            f"jnp.clip({a}, -{c}, 3)",
            f"(3 * jax.nn.sigmoid({a}))",
            f"jnp.exp(-abs({a}))",
            f"jnp.{pick('log', 'sqrt')}({a} ** 2 + {c})",
            f"(abs({a}) + 1) ** {c / 2}",
            f"({a} + {boolean(0)})",
        )

    text = f"x[0] / 2 + {real(depth)}"
    if generator.random() < 0.3:
        text = f"jnp.where({boolean(1)} | (x[4] % 5 == 0), {text}, -jnp.inf)"
    print(text)
    return lenient()(eval(f"lambda *x: {text}"))
