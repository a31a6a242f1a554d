"""Reading the list of numbers out of a model's reply."""

import itertools
import math
import re
from typing import NamedTuple

from servedby.fingerprint.numbers.layout import Run, find_runs, has_words
from servedby.fingerprint.numbers.reasoning import without_reasoning

Numbers = tuple[int, ...]

LARGEST = 355

# The published method's floor: below this share of the request, or this many numbers, habits don't show.
MINIMUM_SHARE = 0.55
MINIMUM_NUMBERS = 80

# No model avoids the lower half of the range by habit. A hidden prompt or a misread one does that.
SKEWED_MINIMUM = 200

# More than the longest list that a challenge may ask for takes, with indices. It bounds the work.
MOST_CHARACTERS = 32 * 1024

_STARTS_AGAIN = re.compile(
    r"final ?(answer|list|version|output|result|\W*:)|start(ing)? (over|again)|最终|重新", re.IGNORECASE
)
_STRAY_WORD = re.compile(r", ?[a-zA-Z]+, ?")


class ListReading(NamedTuple):
    text: str  # The answer without its reasoning. Reading it again gives the same numbers.
    numbers: Numbers  # Not yet cut to the requested count.
    is_ambiguous: bool  # The list can't be told from a draft.
    is_bare: bool  # No words or open tags stand around the list, as they do around a draft.
    follows_reasoning: bool


def read_list(reply: str, expected_count: int) -> ListReading:
    """Find the list in a reply. A plain one reads as in the published method: its values from 1 to 355."""
    answer = without_reasoning(reply)
    text = _shortened(answer.text)
    runs = find_runs(text)
    fewest = minimum_count(expected_count)
    numbers, is_ambiguous = _choose(runs, expected_count)

    # An unknown tag may have held the only list, and one that seems to open may have closed a draft.
    if dropped := answer.unknown if len(numbers) < fewest else answer.unclosed:
        is_ambiguous |= sum(len(run.values) for run in find_runs(_shortened(dropped))) >= fewest
    is_bare = not answer.in_unknown_tag and not any(has_words(run.before) for run in runs)
    return ListReading(text, numbers, is_ambiguous, is_bare, answer.follows_reasoning)


def _shortened(text: str) -> str:
    """A list that runs on counts from its start. In a long text with words, the list is at the end."""
    start = text[:MOST_CHARACTERS]
    return text[-MOST_CHARACTERS:] if len(text) > MOST_CHARACTERS and has_words(start) else start


def _choose(runs: list[Run], expected_count: int) -> tuple[Numbers, bool]:
    """Remarks cut a reply into runs. They are parts of one list, or drafts beside the list."""
    parts: list[Numbers] = []
    has_stray_word = False
    for run in runs:
        if values := tuple(value for value in run.values if 1 <= value <= LARGEST):
            parts = [values] if _STARTS_AGAIN.search(run.before) else [*parts, values]
            has_stray_word |= bool(_STRAY_WORD.fullmatch(run.before))

    joined = tuple(itertools.chain(*parts))
    whole = [part for part in parts if len(part) >= minimum_count(expected_count)]
    if not whole:
        return joined, False

    longest = max(whole, key=len)
    if any(part != longest[: len(part)] for part in whole):
        return longest, True

    # The published method ends a list at a word in a number's place, and banks were fitted that way.
    is_closer = abs(len(joined) - expected_count) < abs(len(longest) - expected_count)
    goes_on = parts[0] == longest and len(whole) == 1 and len(longest) < expected_count
    return joined if (is_closer or goes_on) and not has_stray_word else longest, False


def minimum_count(expected: int) -> int:
    """The fewest numbers that make an answer to a request for ``expected``."""
    return max(MINIMUM_NUMBERS, math.ceil(MINIMUM_SHARE * expected))


def read_answer(text: str, expected_count: int, *, cut: bool = True) -> Numbers | None:
    """Return a reply's list, cut to the requested count, or None if it is too short or may be a draft."""
    reading = read_list(text, expected_count)
    numbers = reading.numbers[:expected_count] if cut else reading.numbers
    return numbers if len(numbers) >= minimum_count(expected_count) and not reading.is_ambiguous else None


def is_skewed(numbers: Numbers) -> bool:
    return bool(numbers) and min(numbers) >= SKEWED_MINIMUM
