"""One row of the accuracy table."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    measured: str
    goal: str = ""
    is_met: bool = True

    @classmethod
    def count(cls, name: str, count: int, total: int) -> "Figure":
        return cls(name, _share(count, total))

    @classmethod
    def at_least(cls, name: str, count: int, total: int, share: float) -> "Figure":
        goal = math.ceil(round(share * total, 6))
        return cls(name, _share(count, total), f"at least {goal:,}", count >= goal)

    @classmethod
    def at_most(cls, name: str, count: int, total: int, share: float) -> "Figure":
        goal = math.floor(round(share * total, 6))
        return cls(name, _share(count, total), f"at most {goal:,}" if goal else "none", count <= goal)


def _share(count: int, total: int) -> str:
    return f"{count:,} of {total:,} ({count / total:.1%})"
