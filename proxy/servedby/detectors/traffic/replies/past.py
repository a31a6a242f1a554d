"""How often a target has lately shown something. What it does now and then anyway is weaker evidence."""

REMEMBERED_REPLIES = 2000

# One case fades to this in about 4,600 replies. A target with less has a clean past.
TRACE = 0.1


def faded(count: float, *, adds_one: bool) -> float:
    """A count after one more reply, with exponential forgetting. It is 0 once only a trace is left."""
    count = count * (1 - 1 / REMEMBERED_REPLIES) + adds_one
    return round(count, 6) if count >= TRACE else 0.0
