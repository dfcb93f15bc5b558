"""Generates C++ for a `mask_mod`.

XLA computes its terms, the values that do not depend on both the query and the key. The generated
code loads those and does the rest.
"""

import functools
from typing import NamedTuple

from jax import Array

from jax_cudnn_fmha._backends.flash.codegen import costs, terms
from jax_cudnn_fmha._backends.flash.codegen.scalars import NotCompiled
from jax_cudnn_fmha._backends.flash.codegen.splitting import Split
from jax_cudnn_fmha._backends.flash.codegen.values import View
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._core.block_mask import MASK_BLOCK, Pair
from jax_cudnn_fmha._core.problem import ROW, Modifier, ModifierInputs
from jax_cudnn_fmha._runtime.launches import indexed


class Function(NamedTuple):
    """A generated mask_mod. Its body reads `Position at` and `const Term* terms`, and returns."""

    body: str
    terms: tuple[terms.Term, ...]
    # An expression: whether the query `int other` is sure to give the same as `at.query`.
    same_query: str
    instructions: int = 0


def _same_query(split: Split) -> str:
    if any(x is split.jaxpr.invars[ROW] for equation in split.equations for x in equation.invars):
        return "false"
    firsts = (split.values[var] for var, entry in split.first_entries.items() if entry == 0)
    checks = [
        f"same_bits<{term.entries}>({view.pointer}, at.query, other)"
        for term, view in zip(split.terms, firsts, strict=True)
        if term.side == "query" and isinstance(view, View)
    ]
    return " & ".join(checks) or "true"


@functools.lru_cache(256)
def generate(modifier: Modifier) -> Function:
    """The mask_mod's code and terms. Raises NotCompiled."""
    split = Split(modifier.jaxpr)
    for equation in split.equations:
        split.write(equation)
    end = f"return {split.result()};"
    body = "\n".join([*split.writer.lines, end])
    return Function(body, (*split.terms,), _same_query(split), split.writer.instructions)


@functools.lru_cache(256)
def obstacle(modifier: Modifier) -> str | None:
    """What keeps the mask_mod from being compiled, or None."""
    try:
        generate(modifier)
    except NotCompiled as cause:
        return str(cause)
    return None


def lines(modifier: Modifier | None) -> list[str]:
    """The generated prefix's definitions for kernels/mask/: kMaskTerms, mask_mod and same_query."""
    function = Function("return true;", (), "true") if modifier is None else generate(modifier)
    body, own, same_query, instructions = function
    qualifier = costs.qualifier(instructions, costs.MOST_INLINED_FOR_MASKS)
    return [
        '#include "ptx/basics.cuh"',
        '#include "common/special.cuh"',
        f"constexpr int kMaskTerms = {max(len(own), 1)};",
        f"{qualifier} bool mask_mod(const Term* terms, Position at) {{\n{body}\n}}",
        "DEVICE bool same_query(const Term* terms, Position at, int other)",
        f"{{ return {same_query}; }}",
    ]


def term_arrays(modifier: Modifier, inputs: ModifierInputs, size: Pair) -> dict[str, Array]:
    """The mask_mod's terms, padded to whole mask blocks."""
    reach = aligned(size[0], MASK_BLOCK), aligned(size[1], MASK_BLOCK)
    return indexed(
        "terms", [terms.computed(x, inputs, size, reach) for x in generate(modifier).terms]
    )
