"""Pins the public names and signatures in `tests/data/public-api.txt`, so none changes by accident.

Programs that follow the docs keep working, and any break has an upgrade step in the changelog.
"""

import dataclasses
import inspect
import re

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha import flax, mask_mods, score_mods
from jax_cudnn_fmha._runtime.extension import CALL_TARGETS
from tests.support.processes import ROOT


def facts(name, value):
    """One line for each thing that a caller could depend on."""
    yield name
    if not callable(value):
        return
    if isinstance(value, type):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-1])
        yield from (f"{name}.{x}" for x, y in vars(value).items() if isinstance(y, property))
        if not dataclasses.is_dataclass(value):
            return
    for place, parameter in enumerate(inspect.signature(value).parameters.values()):
        positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        bare = re.sub(r" at 0x\w+", "", str(parameter.replace(annotation=parameter.empty)))
        yield f"{name}({bare}) {parameter.kind.description}" + f" {place}" * positional


def public_api():
    for module in fmha, flax, mask_mods, score_mods:
        for name in module.__all__:
            yield from facts(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"custom call {target}" for target in CALL_TARGETS.values())


def test_the_names_and_signatures_are_the_pinned_ones():
    pinned = set((ROOT / "tests/data/public-api.txt").read_text().splitlines())
    current = set(public_api())
    assert not pinned - current, "a break needs an upgrade step in the changelog first"
    assert not current - pinned, "add these lines to the file, and give new parameters a default"
