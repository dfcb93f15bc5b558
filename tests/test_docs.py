"""The manual's code runs, its links lead somewhere, and its figures and pictures are current."""

import re

import pytest

from benchmarks import publish, results
from tests.support.processes import QUICK_ON_CPU, ROOT, python

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def code(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(code, PAGES)], ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page):
    python("-W", "error::UserWarning", "-c", code(page), JAX_NUM_CPU_DEVICES=8, **QUICK_ON_CPU)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.M)
        anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
        assert not anchor or anchor in anchors, f"{path}#{anchor}"


@pytest.mark.slow
def test_the_pictures_of_masks_are_what_their_script_draws(tmp_path):
    python(ROOT / "docs/draw_masks.py", tmp_path, **QUICK_ON_CPU)
    for name in "masks.svg", "mask_mods.svg":
        assert (tmp_path / name).read_text() == (ROOT / "docs" / name).read_text()


def test_the_tables_and_the_chart_show_the_benchmarks_results():
    for path, text in publish.files(results.load(results.CHECKED_IN)).items():
        assert path.read_text() == text, "run python -m benchmarks.publish"
