"""Time, behind a seam that tests can move."""

import time


class Clock:
    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        return time.time()

    def steady(self) -> float:
        """The date as counted from start-up. Budgets and retention use it, so a jump frees neither."""
        return self._offset + time.monotonic()
