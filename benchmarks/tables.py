"""The parts of the README and of docs/performance.md that follow from the results, in Markdown."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from benchmarks import verdicts
from benchmarks.neighbours import neighbours as neighbours_of
from benchmarks.report import kernel
from benchmarks.results import Row
from benchmarks.workloads import (
    BF16,
    COPY,
    DENSE,
    EINSUMS,
    MASK_ARRAY,
    MASK_MOD,
    OURS,
    OURS_ON_CUDNN,
    PLAIN,
    TWO_CALLS,
    WORKLOADS,
    Workload,
)

Rows = Mapping[str, Row]
# A column's heading, and the first word of its contenders' names.
LIBRARIES = {"jax": "jax", "tokamax": "tokamax", "FA3": "fa3"}
LABELS = {"jax": "jax.nn", "tokamax": "tokamax", "FA3": "FlashAttention-3", EINSUMS: "einsums"}
# How the table's last column names each contender that is no library. The page explains them.
_BASELINES = {
    PLAIN: "plain",
    MASK_MOD: "`mask_mod`",
    MASK_ARRAY: "mask array",
    DENSE: "dense",
    BF16: "bfloat16",
    TWO_CALLS: "two calls",
    EINSUMS: "einsums",
    COPY: "copy",
}
_HEADLINES = {
    "llama": "Training Llama's attention",
    "shared-prefix": "A mask for eight answers to one prompt",
}
_UNMEASURED = Row("", "", None, 0, {})


def _members(row: Row, library: str) -> list[str]:
    return [name for name in row.contenders if name.partition("-")[0] == LIBRARIES[library]]


def _fastest(row: Row, library: str) -> str | None:
    """The name of the library's fastest contender, if one has a time."""
    timed = [name for name in _members(row, library) if name in row.times]
    return min(timed, key=row.times.__getitem__, default=None)


def _number(milliseconds: float) -> str:
    return f"{milliseconds:.{3 if milliseconds < 2 else 2 if milliseconds < 10 else 1}f}"


def _time_cell(workload: Workload, row: Row, name: str | None) -> str:
    if name is None or name not in row.times:
        return ""
    return _number(row.times[name]) + " (differs)" * (name in verdicts.disagreeing(workload, row))


def _our_cell(workload: Workload, row: Row) -> str:
    """Names what ran unless it was plain flash, so that no other backend passes for it."""
    if OURS not in row.times:
        return "not measured"
    ran = kernel(row.contenders[OURS])
    return _time_cell(workload, row, OURS) + f" on {ran}" * (ran != "flash")


def _peer_cell(workload: Workload, row: Row, library: str) -> str:
    declined = [row.contenders[name].lacks_option for name in _members(row, library)]
    if declined and all(declined):
        return "-"
    return _time_cell(workload, row, _fastest(row, library))


def _workload_cells(w: Workload, row: Row) -> list[str]:
    cells = [_our_cell(w, row), *(_peer_cell(w, row, library) for library in LIBRARIES)]
    names = [OURS, *(_fastest(row, library) for library in LIBRARIES)]
    times = {place: row.times[x] for place, x in enumerate(names) if x and x in row.times}
    if len(times) > 1:
        best = min(times, key=times.__getitem__)
        cells[best] = f"**{cells[best]}**"
    baselines = (
        f"{label} {_time_cell(w, row, name)}"
        for name, label in _BASELINES.items()
        if name in row.times
    )
    return [
        w.name,
        f"{w.batch}, {w.queries}, {w.heads}/{w.kv_heads}, {w.head_size}",
        "`fp8_attention`, " * w.fp8 + w.summary,
        cells[0],
        _time_cell(w, row, OURS_ON_CUDNN),
        *cells[1:],
        ", ".join(baselines),
    ]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "|" + "".join(f" {x} |" if x else " |" for x in cells)

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def workloads(rows: Rows) -> str:
    times = "Ours", "Ours on cuDNN", *LIBRARIES, "Baseline"
    cells = (_workload_cells(w, rows.get(w.name, _UNMEASURED)) for w in WORKLOADS)
    return _table(["Workload", "B, T, N/K, D", "Options", *times], cells)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False)


def setups(rows: Rows) -> str:
    """Which workloads ran on which card and versions. The most common setup needs no names."""
    names: dict[str, list[str]] = defaultdict(list)
    for name, row in ((w.name, rows[w.name]) for w in WORKLOADS if w.name in rows):
        setup = f"{row.card}, jax {row.jax}, cuDNN {row.cudnn}, {row.rounds} rounds"
        names[setup].append(f"`{name}`")
    most = max(names, key=lambda setup: len(names[setup]), default=None)
    lines = [f"- {setup}: {', '.join(x)}." for setup, x in names.items() if setup != most]
    lines += [f"- {most}: all {'other ' * bool(lines)}workloads."] * bool(most)
    return "\n".join(_wrapped(line, "  ") for line in lines)


def speed_ups(rows: Rows, among: Iterable[Workload] = WORKLOADS) -> dict[str, dict[str, float]]:
    """The time of each library, and of einsums, over ours, in the workloads that have both."""
    timed = {w.name: rows[w.name] for w in among if OURS in rows.get(w.name, _UNMEASURED).times}
    ratios = {
        name: {
            library: row.times[peer] / row.times[OURS]
            for library in LIBRARIES
            if (peer := _fastest(row, library))
        }
        | ({EINSUMS: row.times[EINSUMS] / row.times[OURS]} if EINSUMS in row.times else {})
        for name, row in timed.items()
    }
    return {name: by_library for name, by_library in ratios.items() if by_library}


def _wins_and_losses(ratios: Mapping[str, Mapping[str, float]], noun: str) -> str:
    least = {name: min(x.values()) for name, x in ratios.items()}
    losses = {name: ratio for name, ratio in least.items() if ratio < 1}
    text = f"Ours is the fastest in {len(least) - len(losses)} of {len(least)} {noun} with a peer."
    if losses:
        names, worst = ", ".join(f"`{name}`" for name in losses), 1 / min(losses.values()) - 1
        text += f" It takes up to {worst:.1%} longer than the best peer in {names}."
    return text


def standing(rows: Rows) -> str:
    ratios = speed_ups(rows)
    text = _wins_and_losses(ratios, "workloads")
    for name, subject in _HEADLINES.items():
        if name in ratios:
            peers = (f"{x:.2f}x over {LABELS[peer]}" for peer, x in ratios[name].items())
            text += f" {subject} gains {', '.join(peers)}."
    return _wrapped(text)


def neighbours(rows: Rows) -> str:
    """The standing at the shapes that `--neighbours` adds."""
    ratios = speed_ups(rows, (near for w in WORKLOADS for near in neighbours_of(w)))
    if not ratios:
        return "These shapes are not measured."
    cards = " and ".join(sorted({rows[name].card for name in ratios}))
    return _wrapped(f"{_wins_and_losses(ratios, 'such shapes')} Measured on {cards}.")
