"""The parts of the README and of docs/performance.md that follow from the results, in Markdown."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping

from benchmarks import verdicts
from benchmarks.neighbours import neighbours as neighbours_of
from benchmarks.report import kernel
from benchmarks.results import Row
from benchmarks.workloads import BF16, COPY, OURS, OURS_ON_CUDNN, WORKLOADS, Workload

Rows = Mapping[str, Row]
# A column's heading, and the first word of its contenders' names.
LIBRARIES = {"jax": "jax", "tokamax": "tokamax", "FA3": "fa3"}
LABELS = {"jax": "jax.nn", "tokamax": "tokamax", "FA3": "FlashAttention-3"}
_HEADLINES = {
    "llama": "Training Llama's attention",
    "shared-prefix": "A mask for eight answers to one prompt",
}
_COMPARED = [w for w in WORKLOADS if not w.lengths and not w.fp8]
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


def _ratio(v: verdicts.Verdict) -> str:
    if v.speed_up is None:
        return v.obstacle
    return verdicts.figure(v.speed_up, v.peer, 2) + " (missed)" * (not v.reached)


def _wrong(workload: Workload, row: Row) -> list[str]:
    return [f"{name} disagrees" for name in verdicts.disagreeing(workload, row)]


def _reached(workload: Workload, row: Row) -> str:
    if not row.contenders:
        return "not measured"
    behind = [f"{_ratio(x)} over {x.peer}" for x in verdicts.leads(row) if not x.reached]
    return ", ".join(
        [*map(_ratio, verdicts.floors(workload, row)), *behind, *_wrong(workload, row)]
    )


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
    return _table(header, (_compared_row(w, rows.get(w.name, _UNMEASURED)) for w in _COMPARED))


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


def _lead_cells(workload: Workload, row: Row) -> list[str]:
    found = {x.peer: x for x in verdicts.leads(row)}
    cells = [
        _ratio(found[peer]) if peer in found else ""
        for peer in (verdicts.EVERY_PEER, OURS_ON_CUDNN)
    ]
    return [_number(row.times.get(OURS)), ", ".join([cells[0], *_wrong(workload, row)]), cells[1]]


def _setups(rows: Iterable[tuple[str, Row]]) -> str:
    """Which workloads ran where. The usual setup needs no names."""
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for name, row in rows:
        setup = f"{row.card}, jax {row.jax}, cuDNN {row.cudnn}, {row.rounds} rounds"
        names[setup][f"`{name}`"] = None
    most = max(names, key=lambda setup: len(names[setup]), default=None)
    lines = [f"- {setup}: {', '.join(x)}." for setup, x in names.items() if setup != most]
    lines += [f"- {most}: all{' the others' * bool(lines)}."] * bool(most)
    return "\n".join(_wrapped(line, "  ") for line in lines)


def neighbours(rows: Rows) -> str:
    """Those that have been measured."""
    lines = [
        [w.name, *(x for near in neighbours_of(w) for x in _lead_cells(near, rows[near.name]))]
        for w in WORKLOADS
        if all(near.name in rows for near in neighbours_of(w))
    ]
    leads = "Over the best peer | Over cuDNN"
    header = f"Workload | Shorter | {leads} | Half the heads | {leads}"
    if not lines:
        return "They are not measured."
    found = [(w.name, rows[x.name]) for w in WORKLOADS for x in neighbours_of(w) if x.name in rows]
    return f"{_setups(found)}\n\n{_table(header, lines)}"


def speed_ups(rows: Rows) -> dict[str, dict[str, float]]:
    """Over each library, in the workloads with a time for ours and for one of them."""
    timed = {w.name: rows[w.name] for w in WORKLOADS if OURS in rows.get(w.name, _UNMEASURED).times}
    ratios = {
        name: {x: time / row.times[OURS] for x in LIBRARIES if (time := best_time(row, x))}
        for name, row in timed.items()
    }
    return {name: by_library for name, by_library in ratios.items() if by_library}


def standing(rows: Rows) -> str:
    ratios = speed_ups(rows)
    least = {name: min(x.values()) for name, x in ratios.items()}
    losses = {name: ratio for name, ratio in least.items() if ratio < 1}
    text = f"Ours is the fastest in {len(least) - len(losses)} of these {len(least)} workloads."
    for name, subject in _HEADLINES.items():
        if name in ratios:
            peers = (f"{x:.2f}x over {LABELS[peer]}" for peer, x in ratios[name].items())
            text += f" {subject} gains {', '.join(peers)}."
    if losses:
        names, worst = ", ".join(f"`{name}`" for name in losses), 1 / min(losses.values()) - 1
        text += f" Ours takes up to {worst:.1%} longer than the best peer in {names}."
    return _wrapped(text)


def setups(rows: Rows) -> str:
    return _setups((w.name, rows[w.name]) for w in WORKLOADS if w.name in rows)
