"""Generates C++ for a `score_mod` and its derivatives.

JAX differentiates the modifier by the score and by each loaded value. The backward kernel adds the
latter derivatives, times dS, to float32 sums, which XLA carries back through the terms to the
closed-over arrays. The code spells out each rounding, so that all kernels get the same logits.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jax_cudnn_fmha._backends.flash.codegen import costs
from jax_cudnn_fmha._backends.flash.codegen.distances import worth_a_vector
from jax_cudnn_fmha._backends.flash.codegen.scalars import NotCompiled
from jax_cudnn_fmha._backends.flash.codegen.splitting import Split
from jax_cudnn_fmha._backends.flash.codegen.terms import Side, Term
from jax_cudnn_fmha._backends.flash.codegen.values import View
from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.problem import FIRST_CAPTURE, KEY, ROW, SCORE, Modifier

# Each partial derivative takes registers, and a sum over the warp in every step.
_MOST_PARTIALS = 16


class Partial(NamedTuple):
    """The derivative by one value that the code loads from a term."""

    term: int
    # Which of each token's entries, or None for a look-up.
    entry: int | None
    # The axis of its sums. What is the same for all scores of a head is summed by key.
    along: Side


class Function(NamedTuple):
    """A generated score_mod: the body of the function that `lines` declares, and its terms."""

    body: str
    terms: tuple[Term, ...]
    # Whether the kernels inline it or call it.
    qualifier: str = "DEVICE"
    partials: tuple[Partial, ...] = ()
    # Whether the derivative by the score is known to be 1.
    adds_only: bool = False


def _shortcut(split: Split, equation: JaxprEqn) -> str | None:
    """Cheaper code for key - query, and for adding to the score, which one FMA also scales."""
    inputs, name = split.jaxpr.invars, equation.primitive.name
    if name not in ("add", "sub") or jaxprs.type_of(equation.outvars[0]).shape:
        return None
    (left, right), sign = equation.invars, "-" * (name == "sub")
    if name == "sub" and left is inputs[KEY] and right is inputs[ROW]:
        return "indices.distance"
    if name == "sub" and left is inputs[ROW] and right is inputs[KEY]:
        return "-indices.distance"
    if name == "add" and right is inputs[SCORE]:
        left, right = right, left
    if left is not inputs[SCORE] or SCORE in split.sources(right):
        return None
    addend = split.writer.entries(split.read(right), np.dtype("f4")).item()
    return f"fmaf(score, unit, {sign}{addend})"


def _written(modifier: Modifier) -> Split:
    split = Split(modifier.jaxpr, worth_a_vector(modifier.jaxpr), "indices")

    def define(var: Any, code: str) -> None:
        name = split.writer.define(var.aval.dtype, code)
        split.values[var] = np.array(name, object)
        split.writer.of_scores.update([name] * jaxprs.is_float(var.aval.dtype))

    define(modifier.jaxpr.invars[SCORE], "product(score, unit)")
    for equation in split.equations:
        if code := _shortcut(split, equation):
            define(equation.outvars[0], code)
        else:
            split.write(equation)
    return split


def _derivatives(split: Split, wanted: Sequence[Var]) -> list[np.ndarray]:
    """Writes the derivatives by `wanted`: the score and loaded values. Look-ups count as inputs."""
    given = [var for var, x in split.values.items() if isinstance(x, View)]
    given += [split.jaxpr.invars[place] for place in (SCORE, ROW, KEY)]
    places = {var: place for place, var in enumerate(given)}
    arithmetic = jaxprs.needed_for(
        split.jaxpr, split.jaxpr.outvars, lambda x: x.outvars[0] not in places
    )

    def value(*inputs: Any) -> Any:
        values = dict(zip(given, inputs, strict=True))
        return jax.numpy.asarray(jaxprs.evaluate(arithmetic, values, split.jaxpr.outvars)[0])

    gradient = jax.grad(value, [places[var] for var in wanted])
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jaxprs.type_of, given)]
    with jaxprs.without_mesh():
        traced = jax.make_jaxpr(gradient)(*types)
    results = split.writer.inline(traced, [split.values[var] for var in given])
    return [
        split.writer.entries(x, jaxprs.type_of(var).dtype)
        for x, var in zip(results, wanted, strict=True)
    ]


def _learned_loads(split: Split, captures: Sequence[int]) -> list[Var]:
    """The values that go from memory into the arithmetic, and whose gradient reaches a capture."""
    reaching = jaxprs.sources(split.jaxpr, jaxprs.carries_gradients)
    positions = {FIRST_CAPTURE + i for i in captures}

    def is_loaded(atom: Any) -> bool:
        return isinstance(atom, Var) and isinstance(split.values[atom], View)

    arithmetic = (x for x in split.equations if not is_loaded(x.outvars[0]))
    used: list[Any] = [*(atom for x in arithmetic for atom in x.invars), *split.jaxpr.outvars]
    return [x for x in dict.fromkeys(filter(is_loaded, used)) if reaching(x) & positions]


def _partials(split: Split, var: Var, names: np.ndarray) -> Iterator[tuple[Partial, str, str]]:
    """The Partial of each entry of `var`, with the code of its derivative and of its offset."""
    view = split.values[var]
    assert isinstance(view, View)
    for entry, (name, offset) in enumerate(zip(names.flat, view.offsets, strict=True)):
        if (first := split.first_entries.get(var)) is not None:
            yield Partial(view.term, first + entry, split.terms[view.term].side or "key"), name, "0"
        else:
            yield Partial(view.term, None, None), f"{view.is_inside} ? {name} : 0", offset


def _body(split: Split, value: str, slope: str, partials: Sequence[tuple[Any, str, str]]) -> str:
    lists = (", ".join(x[field] for x in partials) for field in (1, 2))
    end = "return {{{}, {}, {{{}}}, {{{}}}}};".format(value, slope, *lists)
    return "\n".join([*split.writer.lines, end])


@functools.lru_cache(256)
def generate(modifier: Modifier, capture_grads: tuple[int, ...] | None = None) -> Function:
    """The score_mod's code, with derivatives unless `capture_grads` is None. Raises NotCompiled."""
    split = _written(modifier)
    value, terms = split.result(), (*split.terms,)
    if capture_grads is None:
        qualifier = costs.qualifier(split.writer.instructions, costs.MOST_INLINED_FOR_SCORES)
        return Function(_body(split, value, "0", ()), terms, qualifier)
    loads = _learned_loads(split, capture_grads)
    if (count := sum(jaxprs.type_of(x).size for x in loads)) > _MOST_PARTIALS:
        raise NotCompiled(f"the gradients of {count} loaded values")
    slope, *rest = _derivatives(split, [modifier.jaxpr.invars[SCORE], *loads])
    partials = [x for pair in zip(loads, rest, strict=True) for x in _partials(split, *pair)]
    adds_only = slope.item() == split.writer.constant(1, np.dtype("f4")).item()
    body = _body(split, value, slope.item(), partials)
    qualifier = costs.qualifier(split.writer.instructions, costs.MOST_INLINED_WITH_DERIVATIVES)
    return Function(body, terms, qualifier, (*(x[0] for x in partials),), adds_only)


@functools.lru_cache(256)
def has_look_up(modifier: Modifier) -> bool:
    """Whether the score_mod computes an address for each score."""
    split = _written(modifier)
    return any(isinstance(split.values[x.outvars[0]], View) for x in split.equations)


@functools.lru_cache(256)
def obstacle(modifier: Modifier, capture_grads: tuple[int, ...] | None = None) -> str | None:
    """What keeps the score_mod from being compiled, or None."""
    try:
        generate(modifier, capture_grads)
    except NotCompiled as cause:
        return str(cause)
    return None


def lines(function: Function | None) -> list[str]:
    """The generated prefix's definitions for kernels/score/: score_mod and its sizes."""
    body, terms, qualifier, partials, _ = function or Function("return {};", ())
    kinds = "".join(f"n == {n} ? k{x.along.title()} : " for n, x in enumerate(partials) if x.along)
    return [
        f"constexpr int kScoreTerms = {max(len(terms), 1)}, kPartials = {len(partials)};",
        '#include "score/modified.cuh"',
        f"DEVICE Along along_of(int n) {{ return {kinds}kLookUp; }}",
        f"{qualifier} Modified score_mod(const Term* terms, float score, float unit, Position at,",
        f"                          Indices indices) {{\n{body}\n}}",
    ]
