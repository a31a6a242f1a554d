"""The time. Tests replace this class with one that they can move."""

import time


class Clock:
    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        return time.time()

    def steady(self) -> float:
        """The date, counted from start-up.

        Budgets and retention use it, so that a jump of the clock affects neither.
        """
        return self._offset + time.monotonic()
