"""Sets of times, for adding up how long something held."""

import math
from collections.abc import Iterable, Iterator
from typing import Self

from servedby.units import DAY, HOUR

Interval = tuple[float, float]


class Times:
    """A union of intervals, which may be given in any order and may overlap."""

    def __init__(self, intervals: Iterable[Interval]) -> None:
        self._intervals: list[Interval] = []
        for start, end in sorted(intervals):
            if self._intervals and start <= self._intervals[-1][1]:
                self._intervals[-1] = self._intervals[-1][0], max(end, self._intervals[-1][1])
            elif start < end:
                self._intervals.append((start, end))

    def __iter__(self) -> Iterator[Interval]:
        return iter(self._intervals)

    def __and__(self, other: Self) -> Self:
        ours, theirs, common = self._intervals, other._intervals, []
        i = j = 0
        while i < len(ours) and j < len(theirs):
            common.append((max(ours[i][0], theirs[j][0]), min(ours[i][1], theirs[j][1])))
            i, j = (i + 1, j) if ours[i][1] < theirs[j][1] else (i, j + 1)
        return type(self)(common)

    def __sub__(self, other: Self) -> Self:
        edges = [-math.inf, *(at for interval in other for at in interval), math.inf]
        return self & type(self)(zip(edges[::2], edges[1::2], strict=True))

    @property
    def seconds(self) -> float:
        return sum((end - start for start, end in self), 0.0)

    def by_hour(self) -> list[float]:
        """The seconds that fall in each hour of the day, in UTC."""

        def so_far(at: float, hour: int) -> float:
            return at // DAY * HOUR + min(max(at % DAY - hour * HOUR, 0), HOUR)

        return [sum(so_far(end, hour) - so_far(start, hour) for start, end in self) for hour in range(24)]
