"""`python -m benchmarks.publish` writes the results into docs/performance.md and docs/speed.svg."""

import re
from pathlib import Path

from benchmarks import results, tables
from benchmarks.chart import chart

_DOCS = Path(__file__).parents[1] / "docs"
_PARTS = tables.setups, tables.workloads, tables.decoding, tables.fp8


def with_part(page: str, name: str, text: str) -> str:
    start, end = f"<!-- results: {name} -->", "<!-- end of results -->"
    page, count = re.subn(
        f"{start}.*?{end}", lambda _: f"{start}\n\n{text}\n\n{end}", page, flags=re.S
    )
    if count != 1:
        raise ValueError(f"The page must hold {start} and then {end} once; found {count}.")
    return page


def files(rows: tables.Rows) -> dict[Path, str]:
    """What each file should hold."""
    page = (_DOCS / "performance.md").read_text()
    for part in _PARTS:
        page = with_part(page, part.__name__, part(rows))
    return {_DOCS / "performance.md": page, _DOCS / "speed.svg": chart(rows)}


if __name__ == "__main__":
    for path, text in files(results.load(results.CHECKED_IN)).items():
        path.write_text(text)
