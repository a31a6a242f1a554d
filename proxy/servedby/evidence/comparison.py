"""Compares a recorded result with a recomputed one, allowing for another machine's arithmetic."""

from typing import Any

import msgspec

# The fit sums single-precision numbers in whatever order the processor prefers, which moves a score by up
# to 0.0001. One changed number in an answer moves it by some tenths. Names, states and counts must be equal.
TOLERANCE = 0.002

_WORDING = "summary"  # Sentences only restate the other fields, and any release may reword them.
_LONGEST_QUOTE = 60


def first_difference(recorded: object, recomputed: object) -> str | None:
    """Name the first field in which two values differ, and give both versions of it."""
    if recorded == recomputed:  # On the machine that recorded it, nearly everything is.
        return None
    return _difference(msgspec.to_builtins(recorded), msgspec.to_builtins(recomputed), "")


def _difference(recorded: Any, recomputed: Any, path: str) -> str | None:
    if isinstance(recorded, dict) and isinstance(recomputed, dict):
        keys = (key for key in recorded | recomputed if key != _WORDING)
        parts = ((recorded.get(key), recomputed.get(key), f"{path}.{key}") for key in keys)
    elif isinstance(recorded, list | tuple) and isinstance(recomputed, list | tuple):
        if len(recorded) != len(recomputed):
            return _describe(path, f"{len(recorded)} long", f"{len(recomputed)} long")
        parts = ((each, recomputed[index], f"{path}[{index}]") for index, each in enumerate(recorded))
    elif _is_same(recorded, recomputed):
        return None
    else:
        return _describe(path, repr(recorded), repr(recomputed))

    return next(filter(None, (_difference(*part) for part in parts)), None)


def _is_same(recorded: object, recomputed: object) -> bool:
    if isinstance(recorded, float) and isinstance(recomputed, float):
        return abs(recorded - recomputed) <= TOLERANCE
    return recorded == recomputed


def _describe(path: str, recorded: str, recomputed: str) -> str:
    recorded, recomputed = recorded[:_LONGEST_QUOTE], recomputed[:_LONGEST_QUOTE]
    return f"{path.lstrip('.')} is recorded as {recorded}, but comes out as {recomputed}"
