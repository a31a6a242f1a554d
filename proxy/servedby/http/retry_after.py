"""How long a reply asks its client to wait."""

import math
from collections.abc import Callable, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

# No header may pause an audit for longer than this.
LONGEST_RETRY_AFTER = 24 * 3600


def retry_after(headers: Mapping[str, str], now: float) -> float | None:
    """Seconds to wait, read as the official SDKs do: milliseconds first, then seconds or a date."""
    header = headers.get("retry-after", "")
    readings: tuple[Callable[[], float], ...] = (
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(header),
        lambda: _timestamp(header) - now,
    )

    for reading in readings:
        try:
            seconds = reading()
        except (ValueError, OverflowError):
            continue
        if not math.isnan(seconds):
            return min(seconds, LONGEST_RETRY_AFTER) if seconds > 0 else None
    return None


def _timestamp(date: str) -> float:
    moment = parsedate_to_datetime(date)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
