"""Programs that release 0.1.0 exported on an H100, and the results that it gave for them."""

import json
import re

import jax
import numpy as np
import pytest

from tests.support.export_programs import ARGUMENT, PROGRAMS, TARGETS
from tests.support.processes import ROOT

FOLDER = ROOT / "tests/data/programs-v1"
NAMES = [program.__name__ for program in PROGRAMS]


def stored(name):
    return (FOLDER / f"{name}.jax").read_bytes()


def descriptions(program):
    """They stand in a serialised program as plain text."""
    text, decoder = program.decode("latin-1"), json.JSONDecoder()
    return [decoder.raw_decode(text, x.start())[0] for x in re.finditer(r'\{"version":1,', text)]


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_stored_program_gives_its_results(name):
    results = jax.export.deserialize(bytearray(stored(name))).call(ARGUMENT)
    for actual, expected in zip(np.asarray(results), np.load(FOLDER / f"{name}.npy"), strict=True):
        assert np.linalg.norm(actual - expected) < 2e-3 * np.linalg.norm(expected)


def test_they_hold_every_field_and_call_every_handler():
    manual = (ROOT / "docs/description.md").read_text()
    rows = re.search(r"^### Fields$(.*?)^#", manual, re.MULTILINE | re.DOTALL)[1]
    fields = set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|[^|]*", rows, re.MULTILINE))))
    programs = b"".join(map(stored, NAMES))
    assert {field for description in descriptions(programs) for field in description} == fields
    assert all(target.encode() in programs for target in TARGETS)


@pytest.mark.parametrize("name", NAMES)
def test_they_name_no_source_file(name):
    assert b".py" not in stored(name)
