"""A time axis that fits its data, from a few seconds of it to years. Places are percentages of the width."""

import math

import msgspec

from servedby.units import DAY, HOUR, MINUTE
from servedby.web.markup import moment

SHORTEST_SPAN = 10.0
MOST_TICKS = 7
MARGIN = 4.0  # A label nearer to an end than this would hang over it.

_STEPS = (
    *(2, 5, 10, 15, 30),
    *(minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR for hours in (1, 2, 3, 6, 12)),
    *(days * DAY for days in (1, 2, 7, 14, 30, 61, 122, 365)),
)


class Tick(msgspec.Struct, frozen=True):
    place: float
    label: str
    is_minor: bool = False  # A phone has room for every other label, and those include the dates.


class TimeAxis(msgspec.Struct, frozen=True):
    start: float
    end: float

    @classmethod
    def covering(cls, start: float, end: float) -> "TimeAxis":
        return cls(start, max(end, start + SHORTEST_SPAN))

    def place(self, at: float) -> float:
        return round(100 * min(max((at - self.start) / (self.end - self.start), 0), 1), 2)

    @property
    def ticks(self) -> list[Tick]:
        least = (self.end - self.start) / MOST_TICKS
        step = next((step for step in _STEPS if step >= least), math.ceil(least / _STEPS[-1]) * _STEPS[-1])

        times = range(math.ceil(self.start / step) * step, math.ceil(self.end), step)
        ticks = (Tick(self.place(at), moment(at, _form(at, step)), at // step % 2 == 1) for at in times)
        return [tick for tick in ticks if MARGIN <= tick.place <= 100 - MARGIN]


def _form(at: int, step: int) -> str:
    if step < MINUTE:
        return "%H:%M:%S"
    if at % DAY:
        return "%H:%M"
    return "%b %d" if step < 100 * DAY else "%b %Y"
