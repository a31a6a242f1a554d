"""An incident as the report and the evidence give it. Times are epoch seconds."""

from enum import StrEnum
from typing import Generic, TypeVar

from msgspec import Struct

from servedby.detectors.alert import Severity
from servedby.incidents.spell import Ending, Spell

N = TypeVar("N", int, float)


class Range(Struct, Generic[N], frozen=True, omit_defaults=True):
    least: N
    most: N
    is_open: bool = False  # The truth may be above `most`.


class Caveat(StrEnum):
    """Why a range is open."""

    START = "start"  # No good observation shows when it began.
    UNFINISHED = "unfinished"  # The counting stopped while the other model still answered.
    SHORT = "short"  # Too few answers to rule out a mix that went on after the first good one.
    CRASH = "crash"
    ESTIMATED = "estimated"  # Replies had no usage, and an estimate can't see hidden reasoning.
    UNCOUNTED = "uncounted"  # Replies had no usage, and no estimate either.


class IncidentDay(Struct, frozen=True):
    day: int  # Since the epoch, in UTC.
    requests: Range[int]
    cost: Range[float] | None


class Incident(Struct, frozen=True, kw_only=True):
    """Spells of the wrong model, each less than a day after the one before."""

    id: int
    upstream: str
    model: str
    endpoint: str | None
    severity: Severity
    expected: str | None
    served: list[str]

    last_good_at: float | None
    first_bad_at: float
    last_bad_at: float
    ended_at: float | None
    ending: Ending | None

    requests: Range[int]
    input_tokens: Range[int]
    output_tokens: Range[int]
    cost: Range[float] | None  # None without a price.
    caveats: list[Caveat] = []
    days: list[IncidentDay] = []
    spells: list[Spell]
