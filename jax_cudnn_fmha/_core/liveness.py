"""Drops the parts of a straight-line program that its results do not need."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Part = TypeVar("Part")


def needed_parts(
    parts: Sequence[Part],
    results: Iterable[Hashable],
    reads: Callable[[Part], Iterable[Hashable]],
    writes: Callable[[Part], Iterable[Hashable]],
    has_effect: Callable[[Part], bool] = lambda _: False,
) -> list[Part]:
    wanted, kept = set(results), []
    for part in reversed(parts):
        if has_effect(part) or not wanted.isdisjoint(writes(part)):
            kept.append(part)
            wanted.update(reads(part))
    return kept[::-1]
