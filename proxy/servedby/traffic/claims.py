"""Notices when an audited model's replies start to claim something new. A claim is only a reason to look."""

import time
from collections.abc import Callable

MOST_REMEMBERED_VALUES = 64  # A large provider has a few dozen fingerprints in service for one model.
LONGEST_VALUE = 100

# A token bucket: a deployment or two is reported at once, and a value that never settles six times a day.
REPORTS_AT_ONCE = 3
SECONDS_A_REPORT = 4 * 3600


class Claims:
    """What one model at one upstream has claimed since start-up."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._seen: dict[str, dict[str, None]] = {"model": {}, "system_fingerprint": {}}
        self._reports_left = float(REPORTS_AT_ONCE)
        self._refilled_at = clock()

    def notice(self, model: str | None, system_fingerprint: str | None) -> str | None:
        """Describe a change that is worth a round. A field's first value is not a change."""
        claims = (("model", model), ("system_fingerprint", system_fingerprint))
        new = [
            (field, value[:LONGEST_VALUE])
            for field, value in claims
            if value and value[:LONGEST_VALUE] not in self._seen[field]
        ]
        if not new:
            return None

        # A change that must wait is not remembered, so it is reported later if it is still there.
        changes = [f"{field} is now {value!r}" for field, value in new if self._seen[field]]
        if changes and not self._may_report():
            return None

        for field, value in new:
            seen = self._seen[field]
            seen[value] = None
            if len(seen) > MOST_REMEMBERED_VALUES:
                del seen[next(iter(seen))]
        return " and ".join(changes) or None

    def _may_report(self) -> bool:
        now = self._clock()
        earned = (now - self._refilled_at) / SECONDS_A_REPORT
        self._reports_left, self._refilled_at = min(self._reports_left + earned, REPORTS_AT_ONCE), now

        if self._reports_left < 1:
            return False
        self._reports_left -= 1
        return True
