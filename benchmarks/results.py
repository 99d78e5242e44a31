"""Samples, filed by table, row and column. What is reported is their median."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

# The columns of a table of pairs. Its title says which way round the ratio is.
OURS, PEER, RATIO, TWIN, TWIN_RATIO = "steptally", "peer", "ratio", "twin", "twin's ratio"


@dataclass(frozen=True)
class Table:
    title: str
    higher_is_better: bool = False
    is_inverse: bool = False  # A pair's ratio is the peer's figure over ours.

    @classmethod
    def times_cheaper(cls, title: str) -> Self:
        return cls(title, higher_is_better=True, is_inverse=True)


@dataclass(frozen=True)
class Figure:
    value: float
    quartiles: tuple[float, float] | None = None

    @classmethod
    def of(cls, samples: list[float]) -> Self:
        if len(samples) == 1:
            return cls(samples[0])
        lower, median, upper = statistics.quantiles(samples, method="inclusive")
        return cls(median, (lower, upper))

    def __str__(self) -> str:
        if self.quartiles is None:
            return format_number(self.value)
        lower, upper = map(format_number, self.quartiles)
        dash = " to " if self.quartiles[0] < 0 else "\N{EN DASH}"
        return f"{format_number(self.value)} ({lower}{dash}{upper})"


class Results:
    def __init__(self) -> None:
        self.tables: dict[Table, dict[str, dict[str, list[float]]]] = {}
        self.notes: dict[Table, str] = {}
        self.omissions: list[str] = []

    def add(self, table: Table, row: str, cells: dict[str, float]) -> None:
        samples = self.tables.setdefault(table, {}).setdefault(row, {})
        for column, value in cells.items():
            samples.setdefault(column, []).append(value)

    def add_pairs(self, table: Table, row: str, pairs: Iterable[tuple[float, float]]) -> None:
        for ours, peer in pairs:
            ratio = peer / ours if table.is_inverse else ours / peer
            self.add(table, row, {OURS: ours, PEER: peer, RATIO: ratio})

    def figure(self, table: Table, row: str, column: str = RATIO) -> Figure:
        return Figure.of(self.tables[table][row][column])

    def median(self, table: Table, row: str, column: str) -> float:
        return statistics.median(self.tables[table][row][column])

    def columns(self, table: Table) -> list[str]:
        return list({column: None for cells in self.tables[table].values() for column in cells})

    def column(self, table: Table, column: str) -> dict[str, float]:
        rows = [row for row, cells in self.tables[table].items() if column in cells]
        return {row: self.median(table, row, column) for row in rows}

    def has(self, table: Table, column: str) -> bool:
        return table in self.tables and column in self.columns(table)

    def to_json(self) -> str:
        return json.dumps({table.title: rows for table, rows in self.tables.items()})


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]


def format_number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"
