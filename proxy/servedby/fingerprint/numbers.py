"""Reading the list of numbers out of a model's reply."""

import math
import re

Numbers = tuple[int, ...]

LARGEST = 355

# The published method's floor: below this share of the request, or this many numbers, habits don't show.
MINIMUM_SHARE = 0.55
MINIMUM_NUMBERS = 80

# No model avoids the lower half of the range by habit. A hidden prompt or a misread one does that.
SKEWED_MINIMUM = 200

_SEPARATOR_AND_DIGITS = re.compile(r"([^0-9]*)([0-9]*)")


def parse_numbers(text: str) -> Numbers:
    """Return the longest list of values from 1 to 355, the first on a tie. Any letter ends a list."""
    lists: list[list[int]] = [[]]

    for match in _SEPARATOR_AND_DIGITS.finditer(text):
        separator, digits = match.groups()
        if lists[-1] and any(map(str.isalpha, separator)):
            lists.append([])

        # The length is checked first because `int` refuses a run of thousands of digits.
        digits = digits.lstrip("0")
        if 0 < len(digits) <= len(str(LARGEST)) and int(digits) <= LARGEST:
            lists[-1].append(int(digits))

    longest = max(lists, key=len)
    return tuple(longest)


def minimum_count(expected: int) -> int:
    """The fewest numbers that make an answer to a request for ``expected``."""
    return max(MINIMUM_NUMBERS, math.ceil(MINIMUM_SHARE * expected))


def read_answer(text: str, expected_count: int, *, cut: bool = True) -> Numbers | None:
    """Return a reply's list, cut to the requested count, or None if it is too short to score."""
    numbers = parse_numbers(text)
    if cut:
        numbers = numbers[:expected_count]
    return numbers if len(numbers) >= minimum_count(expected_count) else None


def is_skewed(numbers: Numbers) -> bool:
    return bool(numbers) and min(numbers) >= SKEWED_MINIMUM
