"""Programs that releases 0.1.0 and 0.2.0 exported on Hopper, and the results that they gave."""

import json
import re

import jax
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from tests.conftest import REAL_FIND, finding
from tests.support.compare import draw
from tests.support.export_programs import ARGUMENT, PROGRAMS, TARGETS
from tests.support.processes import ROOT

NAMES = {x: [f"programs-v{x}/{y.__name__}" for y in programs] for x, programs in PROGRAMS.items()}
EACH = pytest.mark.parametrize("name", [*NAMES[1], *NAMES[2]])


def stored(name):
    return (ROOT / f"tests/data/{name}.jax").read_bytes()


def descriptions(version):
    """They stand in a serialised program as plain text."""
    text, decoder = b"".join(map(stored, NAMES[version])).decode("latin-1"), json.JSONDecoder()
    starts = re.finditer(rf'\{{"version":{version},', text)
    return [decoder.raw_decode(text, x.start())[0] for x in starts]


def documented(heading):
    """The names in the first column of that section's tables."""
    manual = (ROOT / "docs/description.md").read_text()
    rows = re.search(rf"^#+ {heading}$(.*?)^#", manual, re.MULTILINE | re.DOTALL)[1]
    cells = re.findall(r"^\| (`[^|]*`) (?=\|)", rows, re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


@pytest.mark.gpu
@EACH
def test_a_stored_program_gives_its_results(name):
    results = np.asarray(jax.export.deserialize(bytearray(stored(name))).call(ARGUMENT))
    for actual, expected in zip(results, np.load(ROOT / f"tests/data/{name}.npy"), strict=True):
        assert np.linalg.norm(actual - expected) < 2e-3 * np.linalg.norm(expected)


def test_those_of_version_1_hold_every_field_and_call_every_handler():
    assert {field for x in descriptions(1) for field in x} == documented("Fields")
    assert all(target.encode() in b"".join(map(stored, NAMES[1])) for target in TARGETS)


def test_those_of_version_2_hold_every_field_and_type():
    launches = [x for description in descriptions(2) for x in description["launches"]]
    arguments = [x for launch in launches for x in launch["arguments"]]
    fields = {field for x in (*descriptions(2), *launches) for field in x}
    assert fields | {x["type"] for x in arguments} == documented("Version 2")
    assert {x["pass"] for x in descriptions(2)} == {"forward", "backward"}
    assert any(x.get("offset") for x in arguments)


def test_an_export_for_the_cpu_needs_no_checks():
    arrays, mask = draw(t=40, d=8), np.tri(40, dtype=bool)
    with finding(REAL_FIND), jax.default_device(jax.devices("cpu")[0]):
        attention = jax.jit(fmha.dot_product_attention)
        program = jax.export.export(attention, platforms=["cpu"])(*arrays, mask=mask)
        loaded = jax.export.deserialize(program.serialize())
        np.testing.assert_array_equal(
            loaded.call(*arrays, mask=mask), attention(*arrays, mask=mask)
        )
    assert "@jax_cudnn_fmha_" not in program.mlir_module()


@EACH
def test_they_name_no_source_file(name):
    assert b".py" not in stored(name)
