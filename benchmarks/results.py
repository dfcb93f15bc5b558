"""The raw results, and the file that keeps them."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

CHECKED_IN = Path(__file__).with_name("results.json")


@dataclasses.dataclass(frozen=True)
class Result:
    """One contender on one workload: its time, or why it has none."""

    milliseconds: float | None = None
    refusal: str | None = None
    # The library works and declined the call, as opposed to being absent or crashing.
    lacks_option: bool = False
    temporary_bytes: int | None = None
    # From our outputs and gradients: the largest relative norm.
    difference: float | None = None
    # Of our own calls: what ran, and the adapters around it.
    implementation: str | None = None
    adapters: list[str] = dataclasses.field(default_factory=list)
    kernels: dict[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Row:
    """One interleaved run of one workload. Times from different rows do not compare."""

    card: str
    jax: str
    cudnn: str | None
    rounds: int
    contenders: Mapping[str, Result]

    @property
    def times(self) -> dict[str, float]:
        results = self.contenders.items()
        return {name: r.milliseconds for name, r in results if r.milliseconds is not None}


def load(path: Path) -> dict[str, Row]:
    """Raises ValueError if the file holds something else."""

    def row(contenders: dict[str, Any], **setup: Any) -> Row:
        return Row(contenders={name: Result(**x) for name, x in contenders.items()}, **setup)

    text = path.read_text() if path.exists() else ""
    try:
        return {name: row(**fields) for name, fields in json.loads(text or "{}").items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} holds no benchmark results: {error}") from error


def save(path: Path, rows: Mapping[str, Row]) -> None:
    def filled(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        blank = dataclasses.asdict(Result())
        return {name: x for name, x in fields if name not in blank or x != blank[name]}

    record = {name: dataclasses.asdict(row, dict_factory=filled) for name, row in rows.items()}
    path.write_text(json.dumps(record, indent=1) + "\n")
