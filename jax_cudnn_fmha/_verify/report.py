"""Runs all cases on all routes, and prints a table that is fit for a bug report."""

import functools
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

import jax

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._verify import checks, devices
from jax_cudnn_fmha._verify.cases import Case

_BAR = 30
_LEGEND = """\
Each figure is the worst relative error in the outputs and gradients, against the blockwise backend
in float32 (for fp8, in 16 bits). A dash means that the implementation does not take the call."""


class Cell(NamedTuple):
    text: str
    # What went wrong, if anything did.
    failure: str | None = None


Row = Mapping[str, Cell]


def _judged(measure: Callable[[], float], tolerance: float, prefix: str = "") -> Cell:
    try:
        error = measure()
    except Exception as failure:  # Whatever a driver or a library raises belongs in the report.
        first_line = str(failure).strip().partition("\n")[0]
        return Cell(f"{prefix}ERROR", f"{type(failure).__name__}: {first_line}")
    if error < tolerance:
        return Cell(f"{prefix}{error:.1e}")
    return Cell(
        f"{prefix}{error:.1e} WRONG", f"the error is {error:.2g}; right is below {tolerance}"
    )


def _row(case: Case, ways: Sequence[checks.Way]) -> Row:
    expected = functools.cache(functools.partial(checks.reference, case))

    def cell(way: checks.Way) -> Cell:
        running = checks.what_runs(case, way)
        if way.implementation is not None and running != [way.implementation]:
            return Cell("-")
        # If the default runs one backend alone, another column or the reference covers it.
        if way.implementation is None and len(running) == 1:
            return Cell(running[0])
        prefix = f"{' + '.join(running)} " * (way.implementation is None)
        return _judged(
            lambda: checks.error_of(case, way, expected()), checks.tolerance(case), prefix
        )

    return {way.name: cell(way) for way in ways}


def _rows(cases: Sequence[Case], ways: Sequence[checks.Way]) -> dict[str, Row]:
    """Runs the cases in threads, since most of the time goes to compiling."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        rows = {case.name: pool.submit(_row, case, ways) for case in cases}
        for done, _ in enumerate(as_completed(rows.values()), 1):
            bar = "#" * (_BAR * done // len(rows))
            print(f"\r[{bar:<{_BAR}}] {done}/{len(rows)}", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
    return {name: row.result() for name, row in rows.items()}


def _across(found: Sequence[jax.Device]) -> dict[str, Row]:
    """Runs the sharded cases one at a time, since two programs' collectives could deadlock."""
    tolerance = checks.tolerance(devices.plain_case(found))
    return {
        f"{name} on {len(found)} devices": {
            "default": _judged(functools.partial(devices.error_of, name, found), tolerance)
        }
        for name in devices.STEPS
    }


def _table(rows: Mapping[str, Row], columns: Sequence[str]) -> str:
    """The rows as a Markdown table."""
    lines = [["case", *columns], ["---"] * (len(columns) + 1)]
    lines += [[name, *(row.get(x, Cell("")).text for x in columns)] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def verify(cases: Sequence[Case]) -> bool:
    ways = checks.ways()
    with warnings.catch_warnings():
        # The table shows each fallback.
        warnings.simplefilter("ignore", fmha.FallbackWarning)
        rows = _rows(cases, ways)
        rows |= _across(jax.local_devices()) if jax.local_device_count() > 1 else {}
    print(f"\n{_table(rows, [way.name for way in ways])}\n\n{_LEGEND}\n")
    failures = [
        f"{name}, {column}: {cell.failure}"
        for name, row in rows.items()
        for column, cell in row.items()
        if cell.failure
    ]
    verdict = (
        f"FAILED in {len(failures)} place{'s' * (len(failures) > 1)}." if failures else "All agree."
    )
    print(*failures, verdict, sep="\n")
    return not failures
