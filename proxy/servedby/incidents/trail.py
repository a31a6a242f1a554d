"""One detector's good and bad observations of one kind of request. A spell takes its dates from these."""

from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.base import Grade
from servedby.incidents.spell import Tested

# A mix with a foreign share of a quarter gives this many good answers in a row once in a hundred times.
GOOD_TIMES_KEPT = 16


class Trail(Struct, frozen=True, omit_defaults=True):
    basis: str
    good_at: tuple[float, ...] = ()  # The latest good observations before the first bad one.

    first_bad_at: float | None = None
    last_bad_at: float = 0.0
    first_good_at: float | None = None  # After the last bad one.

    counted_from: float = 0.0  # The first bad one's time, which `set_back` leaves alone.
    bad: int = 0
    good: int = 0  # Between the first bad one and the last.
    good_since: int = 0  # After the last bad one.

    def after(self, grade: Grade, at: float) -> Self:
        """Add an observation that was made between ``grade.at`` and ``at``.

        Each date takes whichever of the two makes the spell's range of traffic wider.
        """
        good, bad = grade.good_and_bad
        if not grade.is_good:
            return replace(
                self,
                first_bad_at=self.first_bad_at or at,
                last_bad_at=max(self.last_bad_at, self.first_bad_at or at, grade.at),
                first_good_at=None,
                counted_from=self.counted_from or at,
                bad=self.bad + bad,
                good=self.good + self.good_since + good,
                good_since=0,
            )
        if self.first_bad_at is not None:
            return replace(self, first_good_at=self.first_good_at or at, good_since=self.good_since + good)
        return replace(self, good_at=(*self.good_at, grade.at)[-GOOD_TIMES_KEPT:]) if grade.at else self

    def cleared(self) -> Self:
        """Forget the bad observations, because the detector no longer suspects anything."""
        return type(self)(self.basis, self.good_at)

    def set_back(self, now: float) -> Self:
        """The clock has gone back. Each change here can only widen a spell's range."""
        good_at = tuple(at for at in self.good_at if at <= now)
        if self.first_bad_at is None:
            return replace(self, good_at=good_at)
        first, last = min(self.first_bad_at, now), min(self.last_bad_at, now)
        return replace(self, good_at=good_at, first_bad_at=first, last_bad_at=last, first_good_at=None)

    @property
    def last_good_at(self) -> float | None:
        return max(self.good_at, default=None)

    @property
    def tested(self) -> Tested:
        return Tested(self.counted_from, self.last_bad_at, self.good, self.bad)

    @property
    def earliest_start(self) -> tuple[float, bool]:
        """A time before the bad observations began, and whether they may have begun even earlier.

        A mix gives good answers too. So it may have begun before several of those.
        """
        needed = self.tested.longest_good_run(GOOD_TIMES_KEPT + 1) if self.good else 1
        if needed > len(self.good_at):
            return min(self.good_at, default=0.0), True
        return sorted(self.good_at)[-needed], False
