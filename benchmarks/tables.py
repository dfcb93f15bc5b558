"""The parts of docs/performance.md that follow from the results, in Markdown."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping

from benchmarks import verdicts
from benchmarks.report import kernel
from benchmarks.results import Row
from benchmarks.workloads import BF16, COPY, OURS, OURS_ON_CUDNN, WORKLOADS, Workload

Rows = Mapping[str, Row]
# A column's heading, and the first word of its contenders' names.
LIBRARIES = {"jax": "jax", "tokamax": "tokamax", "FA3": "fa3"}
COMPARED = [w for w in WORKLOADS if not w.lengths and not w.fp8]
_DECODING = [w for w in WORKLOADS if w.lengths]
_UNMEASURED = Row("", "", None, 0, {})


def _members(row: Row, library: str) -> list[str]:
    return [name for name in row.contenders if name.partition("-")[0] == LIBRARIES[library]]


def best_time(row: Row, library: str) -> float | None:
    return min((row.times[x] for x in _members(row, library) if x in row.times), default=None)


def _number(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    return f"{milliseconds:.{3 if milliseconds < 2 else 2 if milliseconds < 10 else 1}f}"


def _peer_cell(row: Row, library: str) -> str:
    declined = [row.contenders[name].lacks_option for name in _members(row, library)]
    return "-" if declined and all(declined) else _number(best_time(row, library))


def _table(header: str, rows: Iterable[list[str]]) -> str:
    lines = [f"| {header} |", "|---" * (header.count("|") + 1) + "|"]
    return "\n".join(lines + ["|" + "".join(f" {x} |" if x else " |" for x in row) for row in rows])


def _reached(workload: Workload, row: Row) -> str:
    def cell(v: verdicts.Verdict) -> str:
        if v.speed_up is None:
            return v.obstacle
        return verdicts.figure(v.speed_up, v.peer, 2) + " (missed)" * (not v.reached)

    if not row.contenders:
        return "not measured"
    wrong = [f"{name} disagrees" for name in verdicts.disagreeing(workload, row)]
    return ", ".join([*map(cell, verdicts.floors(workload, row)), *wrong])


def _compared_row(w: Workload, row: Row) -> list[str]:
    times = [row.times.get(OURS), *(best_time(row, library) for library in LIBRARIES)]
    cells = [_number(times[0]), *(_peer_cell(row, library) for library in LIBRARIES)]
    if len(measured := [x for x in times if x is not None]) > 1:
        fastest = times.index(min(measured))
        cells[fastest] = f"**{cells[fastest]}**"
    return [
        w.name,
        f"{w.batch}, {w.queries}, {w.heads}/{w.kv_heads}, {w.head_size}",
        w.summary,
        kernel(row.contenders[OURS]) if OURS in row.times else "",
        cells[0],
        _number(row.times.get(OURS_ON_CUDNN)),
        *cells[1:],
        ", ".join(verdicts.floor_text(floor, peer, 2) for peer, floor in w.floors.items()),
        _reached(w, row),
    ]


def workloads(rows: Rows) -> str:
    times = " | ".join(["Ours", "Ours on cuDNN", *LIBRARIES])
    header = f"Workload | B, T, N/K, D | Options | Runs on | {times} | Floor | Reached"
    return _table(header, (_compared_row(w, rows.get(w.name, _UNMEASURED)) for w in COMPARED))


def _decoding_row(w: Workload, row: Row) -> list[str]:
    return [
        w.name,
        f"{w.batch}, {w.kv_length}",
        f"Pages of {w.page_size}" if w.page_size else "Dense",
        *(_number(row.times.get(name)) for name in (OURS, COPY)),
        *(_peer_cell(row, library) for library in ("jax", "FA3")),
        f"{w.floors[COPY]}x copy",
        _reached(w, row),
    ]


def decoding(rows: Rows) -> str:
    header = "Workload | B, S | KV cache | Ours | Copy | jax | FA3 | Floor | Reached"
    return _table(header, (_decoding_row(w, rows.get(w.name, _UNMEASURED)) for w in _DECODING))


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False)


def fp8(rows: Rows) -> str:
    row, start = rows.get("fp8", _UNMEASURED), "The workload `fp8` is `llama`'s forward pass."
    if not {OURS, BF16} <= row.times.keys():
        return f"{start} It is not measured."
    return _wrapped(
        f"{start} It runs on {kernel(row.contenders[OURS])}, and takes "
        f"{_number(row.times[OURS])} ms against {_number(row.times[BF16])} in bfloat16."
    )


def setups(rows: Rows) -> str:
    names = defaultdict(list)
    for name, row in rows.items():
        setup = f"{row.card}, jax {row.jax}, cuDNN {row.cudnn}, {row.rounds} rounds"
        names[setup].append(f"`{name}`")
    return "\n".join(_wrapped(f"- {setup}: {', '.join(x)}.", "  ") for setup, x in names.items())
