"""One row of a table of measurements."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    measured: str
    value: float | None = None  # The one number in `measured` that a test may hold to a threshold.

    @classmethod
    def count(cls, name: str, count: int, total: int) -> "Figure":
        return cls(name, f"{count:,} of {total:,} ({count / total:.1%})", count)

    @classmethod
    def share(cls, name: str, trials: Iterable[bool]) -> "Figure":
        outcomes = list(trials)
        return cls(
            name, cls.count(name, sum(outcomes), len(outcomes)).measured, sum(outcomes) / len(outcomes)
        )

    @classmethod
    def number(cls, name: str, value: float) -> "Figure":
        return cls(name, f"{round(value, 3):,g}", value)

    @classmethod
    def wait(cls, name: str, waits: Iterable[float]) -> "Figure":
        ordered = sorted(waits)
        median, most = ordered[len(ordered) // 2], ordered[len(ordered) * 9 // 10]
        return cls(name, f"median {median:.0f}, nine in ten within {most:.0f}", median)


def print_table(figures: Iterable[Figure]) -> None:
    print("| Figure | Measured |\n| --- | --- |")
    for figure in figures:
        print(f"| {figure.name} | {figure.measured} |", flush=True)
