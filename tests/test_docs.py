"""The manual's code runs, its links lead somewhere, and its pictures are current."""

import re

import pytest

from tests.support.processes import ROOT, python

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def code(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(code, PAGES)], ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page):
    python("-W", "error::UserWarning", "-c", code(page), JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=8)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.M)
        anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
        assert not anchor or anchor in anchors, f"{path}#{anchor}"


@pytest.mark.parametrize("name", ["masks", "speed"])
def test_the_pictures_are_what_their_scripts_draw(name, tmp_path):
    python(ROOT / f"docs/draw_{name}.py", tmp_path / "picture", JAX_PLATFORMS="cpu")
    assert (tmp_path / "picture").read_text() == (ROOT / f"docs/{name}.svg").read_text()
