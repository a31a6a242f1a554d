"""One unbroken time for which a target served the wrong model. It is stored, and served by the API."""

import math
from enum import StrEnum

from msgspec import Struct

from servedby.config.schema import Price
from servedby.detectors.alert import Severity

# A spell's basis is what tells its good observations from its bad ones. Any other is a detector's kind.
IDENTITY = "identity"
DRIFT = "drift"  # It judges a window of answers at once, so its dates are less exact.
FOLLOW_UPS = "follow_ups"

DEVIATIONS = 2.33  # A lower bound this far below its estimate holds 99 times in 100.


class Ending(StrEnum):
    RECOVERED = "recovered"
    ACCEPTED = "accepted"
    RECONFIGURED = "reconfigured"
    REMOVED = "removed"  # The target left the configuration, or was renamed.


class Tested(Struct, frozen=True):
    """The observations from a spell's first bad one to its last. They stand for the traffic of that time."""

    since: float
    until: float
    good: int
    bad: int

    @property
    def share(self) -> float:
        """The share of bad observations. The first and the last are always bad, so one is not counted."""
        return max(self.bad - 1, 0) / (self.good + self.bad) if self.good else 1.0

    def least_share(self, requests: int) -> float:
        """A lower bound on the bad share of this many requests.

        It is the normal bound for the difference between two samples' shares, and assumes that the
        observations and the requests are drawn alike.
        """
        share = self.share
        variance = share * (1 - share) * (1 / max(self.good + self.bad, 1) + 1 / max(requests, 1))
        return max(share - DEVIATIONS * math.sqrt(variance), 0.0)


class Spell(Struct, frozen=True, kw_only=True):
    incident: int  # Counted for each target, from 1.
    number: int  # Within its incident, from 1.

    upstream: str
    model: str
    endpoint: str | None = None  # None until a probe records one.
    price: Price | None = None

    basis: str
    bases: tuple[str, ...] = ()  # Every basis that has raised an alert during the spell.
    severity: Severity
    expected: str | None = None
    served: str | None = None  # A model's name, `unknown` or `not_model`.
    foreign_share: float | None = None
    tested: Tested | None = None  # None: nothing says how much of the traffic was touched.

    not_before: float = 0.0  # No earlier traffic is counted.
    is_start_open: bool = False  # It may have begun before that.
    last_good_at: float | None  # None: it was wrong from the first observation.
    first_bad_at: float
    last_bad_at: float
    first_good_at: float | None = None
    ended_at: float | None = None
    ending: Ending | None = None

    @property
    def is_mix(self) -> bool:
        return bool(self.tested and self.tested.good)

    def wrong_until(self, now: float) -> float:
        return self.first_good_at or self.ended_at or now

    def not_after(self, now: float) -> float:
        """The latest that it can have ended. One good answer does not end a mix."""
        return (self.ended_at or now) if self.is_mix else self.wrong_until(now)
