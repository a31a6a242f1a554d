"""Do the counts of different requests keep ending at one value, with hardly any above it?

That is the mark of a limit. Honest lengths scatter, so that a long one is seldom met twice.
"""

from collections import Counter
from typing import Self

from msgspec import Struct

from servedby.replies.result import COUNTING_STEP

KEPT = 24
REQUESTS_TO_RAISE = 6
REQUESTS_TO_STAND = 2
STRAYS = 1  # Counts above the limit. They may be from before it was set.

# Short texts of a fixed form do have one length, and a limit this low would be plain to every user.
LOWEST_LIMIT = 200

# Short reasoning that is counted in steps has few values to take.
LOWEST_LIMIT_IN_STEPS = 12 * COUNTING_STEP


class Pile(Struct, frozen=True, omit_defaults=True):
    latest: tuple[tuple[int, int], ...] = ()  # Each is a count, and the number that marks its request.
    limit: int = 0  # The count at which they pile up, or 0.

    def note(self, count: int, request: int, *, may_be_in_steps: bool = True) -> Self:
        """Leave out a count that the request's own limit explains."""
        if count < LOWEST_LIMIT:
            return self

        # The same request may well get the same reply every time, so it counts once.
        new = (count, request)
        others = [each for each in self.latest if each != new] if new in self.latest else self.latest
        latest = (*others, new)[-KEPT:]
        counts = [each for each, _ in latest]
        if counts.count(self.limit) >= REQUESTS_TO_STAND:
            return type(self)(latest, self.limit)
        if len(counts) - len(set(counts)) < REQUESTS_TO_RAISE - 1:  # Too few repeat, as nearly always.
            return type(self)(latest)

        value, requests = Counter(counts).most_common(1)[0]
        above = sum(each > value for each in counts[counts.index(value) :])
        is_coarse = value < LOWEST_LIMIT_IN_STEPS and not any(each % COUNTING_STEP for each in counts)
        is_limit = requests >= REQUESTS_TO_RAISE and above <= STRAYS and not (may_be_in_steps and is_coarse)
        return type(self)(latest, value if is_limit else 0)

    @property
    def requests(self) -> int:
        """How many of the latest ended at the limit."""
        return sum(count == self.limit for count, _ in self.latest)
