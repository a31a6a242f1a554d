"""How long to wait before trying again."""

_MOST_DOUBLINGS = 64  # Past any limit in use, and far from overflowing a float.


def backoff(failures: int, first: float, longest: float) -> float:
    """The wait after so many failures in a row: 0 for none, then ``first``, doubling up to ``longest``."""
    return min(first * 2.0 ** min(failures - 1, _MOST_DOUBLINGS), longest) if failures else 0.0
