"""One unbroken time for which a target served the wrong model. It is stored, and served by the API."""

import bisect
import math
from enum import StrEnum

from msgspec import Struct

from servedby.config.schema import Price
from servedby.detectors.alert import Severity

# A spell's basis is what tells its good observations from its bad ones. Any other is a detector's kind.
IDENTITY = "identity"
DRIFT = "drift"  # It judges a window of answers at once, so its dates are less exact.
FOLLOW_UPS = "follow_ups"

CHANCE_OF_A_MISS = 0.01  # For each end of a range, if the observations and the requests are drawn alike.

# A spell with fewer bad observations than this, and no good one, may be the dense part of a longer mix.
FEWEST_FOR_A_CLEAN_END = 10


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

    def least_share(self, requests: int) -> float:
        """A lower bound on the bad share of this many requests.

        It is the fewest bad requests that Fisher's exact test can't tell from the observations. So a few bad
        observations with no good one prove little, since a mix would often give the same.
        """
        bad = max(self.bad - 2, 0)  # The first and the last were chosen for being bad.
        if not (bad and requests):
            return 0.0

        def is_plausible(wrong: int) -> bool:
            return _fisher(bad, self.good, wrong, requests - wrong) > CHANCE_OF_A_MISS

        estimate = requests * bad // (bad + self.good)
        return bisect.bisect(range(estimate), False, key=is_plausible) / requests

    def longest_good_run(self, limit: int) -> int:
        """How many good observations in a row it takes to show that there is no such mix, or ``limit``.

        The chance of each is by Laplace's rule of succession.
        """
        chance, bad = 1.0, max(self.bad - 2, 0)
        for run in range(1, limit):
            chance *= (self.good + run) / (self.good + bad + run + 1)
            if chance <= CHANCE_OF_A_MISS:
                return run
        return limit


def _fisher(bad: int, good: int, other_bad: int, other_good: int) -> float:
    """The chance that the first sample has this many bad members or more, if the two are alike."""
    all_bad, all_good = bad + other_bad, good + other_good
    ways = _log_choose(all_bad + all_good, bad + good)
    chance = term = math.exp(_log_choose(all_bad, bad) + _log_choose(all_good, good) - ways)
    for more in range(min(good, other_bad)):
        term *= (other_bad - more) * (good - more) / ((bad + more + 1) * (other_good + more + 1))
        chance += term
        if term <= chance * 1e-6:
            break
    return chance


def _log_choose(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)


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

    @property
    def may_have_gone_on(self) -> bool:
        """Whether it recovered after so few answers that the first good one may have been part of a mix."""
        is_short = self.tested is not None and self.tested.bad < FEWEST_FOR_A_CLEAN_END
        return self.ending is Ending.RECOVERED and is_short and not self.is_mix

    def wrong_until(self, now: float) -> float:
        return self.first_good_at or self.ended_at or now

    def not_after(self, now: float) -> float:
        """The latest that it can have ended.

        One good answer may be part of a mix. It is the end only if the spell then recovered with no bad one.
        """
        is_clean_end = self.ending is Ending.RECOVERED and not self.is_mix
        return self.wrong_until(now) if is_clean_end else self.ended_at or now
