"""Writes benchmarks/results.json into the README, docs/performance.md and docs/speed.svg."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks import results, tables
from benchmarks.chart import chart
from benchmarks.neighbours import with_neighbours
from benchmarks.workloads import WORKLOADS

_ROOT = Path(__file__).parents[1]
_PARTS = {
    "README.md": [tables.standing],
    "docs/performance.md": [tables.workloads, tables.setups, tables.neighbours],
}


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
    pages = {name: (_ROOT / name).read_text() for name in _PARTS}
    for name, parts in _PARTS.items():
        for part in parts:
            pages[name] = with_part(pages[name], part.__name__, part(rows))
    return {_ROOT / name: x for name, x in (pages | {"docs/speed.svg": chart(rows)}).items()}


def merged(rows: tables.Rows, runs: Sequence[Path]) -> dict[str, results.Row]:
    """Later rows replace earlier ones whole, since times from two runs do not compare."""
    latest, names = dict(rows), [workload.name for workload in with_neighbours(WORKLOADS)]
    for path in runs:
        if not (run := results.load(path)):
            raise ValueError(f"{path} is missing or empty")
        if any(row.card == "cpu" for row in run.values()):
            raise ValueError(f"{path} comes from a run without a GPU")
        if unknown := sorted(run.keys() - names):
            raise ValueError(f"{path} holds unknown workloads: {', '.join(unknown)}")
        latest |= run
    return {name: latest[name] for name in names if name in latest}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="files from --json to merge in first")
    try:
        rows = merged(results.load(results.CHECKED_IN), parser.parse_args(argv).runs)
        texts = files(rows)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    results.save(results.CHECKED_IN, rows)
    for path, text in texts.items():
        path.write_text(text)


if __name__ == "__main__":
    main()
