"""Chooses which of a target's exchanges are measured: all of them while traffic is light."""

import time
from collections import deque
from collections.abc import Callable

from servedby.detectors.window import MOST_SAMPLES, Labels, Measured, Window
from servedby.files import KIB, MIB

# Samples are journaled. Past a first burst, a busy target stores about a megabyte of them a day.
SAMPLES_A_SECOND = 0.2

# Measuring costs a few milliseconds a megabyte, so a busy target takes about 0.2% of a core.
BYTES_AT_ONCE = 24 * MIB
BYTES_A_SECOND = 256 * KIB
_REPLY_WEIGHT = 4  # A stream is many small events, which take longer than a request of its size.


class Sampler:
    """Two token buckets, one for samples and one for their bytes."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._filled_at = clock()
        self._samples_left = float(MOST_SAMPLES)
        self._bytes_left = float(BYTES_AT_ONCE)

        self._requests = 0
        self._samples: deque[tuple[Labels, Measured]] = deque(maxlen=MOST_SAMPLES)

    def has_room(self) -> bool:
        now = self._clock()
        elapsed, self._filled_at = now - self._filled_at, now
        self._samples_left = min(self._samples_left + elapsed * SAMPLES_A_SECOND, MOST_SAMPLES)
        self._bytes_left = min(self._bytes_left + elapsed * BYTES_A_SECOND, BYTES_AT_ONCE)
        return self._samples_left >= 1 and self._bytes_left > 0

    def choose(self, request_bytes: int) -> bool:
        """Ask as a reply begins, so that long replies are as likely to be chosen as short ones."""
        if not self.has_room():
            return False
        self._samples_left -= 1
        self._bytes_left -= request_bytes
        return True

    def count(self) -> None:
        self._requests += 1

    def add(self, labels: Labels, measured: Measured, *, inflated_by: int, reply_bytes: int) -> None:
        self._samples.append((labels, measured))
        self._bytes_left -= inflated_by + _REPLY_WEIGHT * reply_bytes

    def take_window(self) -> Window | None:
        """None while there is no sample. The requests then count toward the next window."""
        if not self._samples:
            return None
        window = Window.of(self._requests, list(self._samples))
        self._requests = 0
        self._samples.clear()
        return window
