"""Translates a score modifier and its derivative into cuDNN's pointwise steps.

What depends only on example and head, or what cuDNN cannot compute from the positions, is computed
ahead by XLA and becomes an input of the program.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jax_cudnn_fmha._backends.cudnn.pointwise.rules import BOOLEAN_RULES, RULES
from jax_cudnn_fmha._backends.cudnn.pointwise.steps import FLOAT, INT, Term, Writer, like, needed
from jax_cudnn_fmha._backends.cudnn.problem import Program
from jax_cudnn_fmha._core import jaxprs
from jax_cudnn_fmha._core.errors import UnsupportedError
from jax_cudnn_fmha._core.problem import KEY, ROW, SCORE

# A constant this large counts as a fill: added to a score, it leaves only a bfloat16's digits.
_HUGE = 2.0**16
# With 92 constants, cuDNN builds a plan and then fails to run it.
_MOST_ARGUMENTS = 64
# The translation recurses along a chain of operations, and must stay within Python's stack.
_LONGEST_CHAIN = 256

_IN_KERNEL = {np.dtype("float32"): FLOAT, np.dtype("bool"): FLOAT, np.dtype("int32"): INT}
_MAY_FILL = {"add", "sub", "select_n", "min", "max", "clamp"}


class Input(NamedTuple):
    """A value that is computed ahead, by a function of the modifier's arguments."""

    function: Callable[..., Array]
    sources: frozenset[int]
    # The operation that keeps the value out of the kernel, if the value depends on a position.
    cause: str | None


def _convert(w: Writer, x: Term, *, new_dtype: Any, **_: Any) -> Term:
    if new_dtype == np.bool_:
        return w.compare("ne", x, like(x, 0))
    return w.cast(x, _IN_KERNEL[np.dtype(new_dtype)])


def _rule(equation: JaxprEqn) -> Callable[..., Term] | None:
    name = equation.primitive.name
    types = [jaxprs.type_of(x) for x in (*equation.invars, *equation.outvars)]
    if any(aval.shape or aval.dtype not in _IN_KERNEL for aval in types):
        return None
    if name == "convert_element_type":
        return _convert
    if name in BOOLEAN_RULES:
        return BOOLEAN_RULES[name] if types[0].dtype == np.bool_ else None
    return RULES.get(name)


def _described(equation: JaxprEqn) -> str:
    name = equation.primitive.name
    if name in ("gather", "dynamic_slice", "squeeze"):
        return "a gather"
    dtypes = (jaxprs.type_of(x).dtype for x in equation.invars)
    foreign = {dtype.name for dtype in dtypes if dtype not in _IN_KERNEL}
    return f"{name} on {min(foreign)}" if foreign else name


class _Translator:
    def __init__(self, jaxpr: Jaxpr, constants: Sequence[Any], arguments: int, length: int) -> None:
        """The jaxpr takes the modifier's arguments, the cotangent, and then the constants."""
        self.jaxpr, self.constants, self.arguments = jaxpr, constants, arguments
        self.length = length
        self.sources = jaxprs.sources(jaxpr)
        self.producers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
        self.writer, self.inputs = Writer(), dict[str, Input]()
        self.terms = {jaxpr.invars[SCORE]: Term(FLOAT, "score")}
        self.terms[jaxpr.invars[arguments]] = Term(FLOAT, "d_score")
        self.may_fill, self.loaded_floats = False, set[Term]()
        self._depth = 0

    def term(self, atom: Any) -> Term:
        if isinstance(atom, Literal):
            return self._constant(atom)
        if atom not in self.terms:
            if self._depth > _LONGEST_CHAIN:
                raise UnsupportedError(f"score_mod chains over {_LONGEST_CHAIN} operations")
            self._depth += 1
            self.terms[atom] = self._translate(atom)
            self._depth -= 1
        return self.terms[atom]

    def _function(self, atom: Any) -> Callable[..., Array]:
        function = jaxprs.function_for(self.jaxpr, atom)
        return lambda *arguments: function(*arguments, None, *self.constants)

    def _constant(self, atom: Any) -> Term:
        # This runs once, while compiling, so a guard against transfers in each step has no say.
        with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
            value = self._function(atom)(*[None] * self.arguments).item()
        self.may_fill |= jaxprs.is_float(atom.aval.dtype) and _HUGE <= abs(value) < math.inf
        return Term(_IN_KERNEL[atom.aval.dtype], constant=value + 0)

    def _is_ahead(self, atom: Any) -> bool:
        """Whether the atom can be computed ahead: it depends on no score and no cotangent."""
        return self.sources(atom).isdisjoint({SCORE, self.arguments})

    def _translate(self, atom: Any) -> Term:
        sources, equation = self.sources(atom), self.producers.get(atom)
        if all(source > self.arguments for source in sources):
            return self._constant(atom)
        if self._is_ahead(atom) and sources.isdisjoint({ROW, KEY}):
            return self._input(atom, None)
        if equation is None:
            op = "q_index" if atom is self.jaxpr.invars[ROW] else "kv_index"
            return self.writer.index(op, self.length)
        if (rule := _rule(equation)) is None:
            if self._is_ahead(atom):
                return self._input(atom, _described(equation))
            raise UnsupportedError(
                f"score_mod applies {_described(equation)} to the score, which cuDNN cannot"
            )
        terms = [self.term(x) for x in equation.invars]
        if equation.primitive.name in _MAY_FILL:
            self.may_fill |= not self.loaded_floats.isdisjoint(terms)
        return rule(self.writer, *terms, **equation.params)

    def _input(self, atom: Any, cause: str | None) -> Term:
        name = f"input{len(self.inputs)}"
        self.inputs[name] = Input(self._function(atom), self.sources(atom), cause)
        term = self.writer.load(name, _IN_KERNEL[atom.aval.dtype])
        if jaxprs.is_float(atom.aval.dtype):
            self.loaded_floats.add(term)
        return term


def translate(
    function: Callable[..., Array], types: Sequence[Any], length: int
) -> tuple[Program, dict[str, Input]]:
    """A modifier's program and its inputs, for positions below `length`.

    Raises UnsupportedError if cuDNN cannot do what the function does to the score.
    """

    def with_gradient(*inputs: Array) -> tuple[Array, Array]:
        score, *rest, cotangent = inputs
        value, pull_back = jax.vjp(lambda x: function(x, *rest), score)
        return value, pull_back(cotangent)[0]

    inputs = *types, types[SCORE]
    nested = jax.make_jaxpr(with_gradient)(*inputs)
    jaxpr, constants = jaxprs.trace_without_constants(
        lambda *xs: jaxprs.simplified(nested, xs, jaxprs.ALL_CALLS, jnp.float32), *inputs
    )
    translator = _Translator(jaxpr, constants, len(types), length)
    w, (value, gradient) = translator.writer, jaxpr.outvars
    ends = [w.end(translator.term(value))]
    may_fill, d_score = translator.may_fill, Term(FLOAT, "d_score")
    if (derivative := translator.term(gradient)) != d_score:
        # Hidden scores have no cotangent, but there the derivative need not be finite.
        zero = like(d_score, 0)
        ends.append(w.end(w.select(w.compare("ne", d_score, zero), derivative, zero)))
    steps = needed(w.steps, ends[:1])
    gradient_steps = [step for step in needed(w.steps, ends) if step not in steps]
    program = Program(tuple(steps), tuple(gradient_steps), may_fill)
    constant_count = sum(step.op == "constant" for step in (*steps, *gradient_steps))
    if constant_count + len(translator.inputs) > _MOST_ARGUMENTS:
        raise UnsupportedError(f"score_mod has over {_MOST_ARGUMENTS} constants and arrays")
    return program, {name: x for name, x in translator.inputs.items() if name in program.reads()}
