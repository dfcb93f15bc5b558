"""Shapes beside each workload's, which show whether a lead rests on one shape."""

import dataclasses
import itertools
from collections.abc import Iterable

from benchmarks.workloads import Workload


def _five_eighths(length: int) -> int:
    return length * 5 // 8


def _shorter_documents(lengths: tuple[int, ...]) -> tuple[int, ...]:
    ends = map(_five_eighths, itertools.accumulate(lengths, initial=0))
    return tuple(end - start for start, end in itertools.pairwise(ends))


def shorter(w: Workload) -> Workload:
    """5/8 of the length and twice the batch. Over a KV cache, the queries stay as they are."""
    return dataclasses.replace(
        w,
        name=f"{w.name}/shorter",
        batch=2 * w.batch,
        queries=w.queries if w.keys else _five_eighths(w.queries),
        keys=w.keys and _five_eighths(w.keys),
        documents=w.documents and 2 * tuple(map(_shorter_documents, w.documents)),
        is_neighbour=True,
    )


def half_the_heads(w: Workload) -> Workload:
    return dataclasses.replace(
        w,
        name=f"{w.name}/half-heads",
        heads=w.heads // 2,
        kv_heads=max(w.kv_heads // 2, 1),
        is_neighbour=True,
    )


def neighbours(workload: Workload) -> list[Workload]:
    return [] if workload.is_neighbour else [shorter(workload), half_the_heads(workload)]


def with_neighbours(workloads: Iterable[Workload]) -> list[Workload]:
    return [x for workload in workloads for x in (workload, *neighbours(workload))]
