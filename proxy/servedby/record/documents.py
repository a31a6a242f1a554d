"""The shapes of `servedby report --json` and of its route. Times are epoch seconds."""

from typing import Generic, TypeVar

from msgspec import Struct

from servedby.audit.incidents import Ending, Spell
from servedby.detectors.alert import Severity

N = TypeVar("N", int, float)


class Range(Struct, Generic[N], frozen=True):
    """What passed between the first bad answer and the last, and between the good ones on either side."""

    least: N
    most: N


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
    spells: list[Spell]

    @property
    def started_at(self) -> float:
        return self.last_good_at or self.first_bad_at


class TimeSplit(Struct, frozen=True):
    verified: float
    doubted: float  # Watched, and neither verified nor wrong.
    wrong: float
    unwatched: float  # The verdict was stale, or no replica was running.


class TargetReport(Struct, frozen=True, kw_only=True):
    name: str
    upstream: str
    model: str
    expected: str | None  # None if the bank lacks the model, whose time is then never verified.
    is_removed: bool

    since: float  # Later than the report's own if the audit began later.
    seconds: TimeSplit
    shares: TimeSplit
    incidents: list[Incident]
    wrong_seconds_by_hour: list[float]  # For each hour of the day, in UTC.

    @property
    def has_data(self) -> bool:
        return self.shares.unwatched < 1 or bool(self.incidents)


class Offer(Struct, frozen=True):
    """One upstream's record for a model, since the target has pointed at it."""

    target: str
    upstream: str
    shares: TimeSplit
    incidents: int


class ModelOffers(Struct, frozen=True):
    model: str
    offers: list[Offer]  # The least often wrong first.


class PeriodReport(Struct, frozen=True):
    since: float
    until: float
    targets: list[TargetReport]
    models: list[ModelOffers]  # Those that several upstreams sell.
